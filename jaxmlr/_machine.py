"""What a computation knows about the hardware that it is being compiled for."""

from typing import NamedTuple, TypeVar

import numpy as np
from jax import lax

T = TypeVar("T")


class Machine(NamedTuple):
    """The target of one compilation.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu".
        has_float64: whether to compute in float64.
        members: how many problems an enclosing `vmap` runs side by side.
        sample_axes: the mesh axes over which the rows are sharded.
    """

    platform: str
    has_float64: bool = True
    members: int = 1
    sample_axes: tuple[str, ...] = ()

    @property
    def widest(self) -> np.dtype:
        """The widest real type in which the device computes."""
        return np.dtype(np.float64 if self.has_float64 else np.float32)

    @property
    def block_elements(self) -> int:
        """The size of a temporary: a CPU wants it in cache, an accelerator wants few, large launches."""
        return 1 << 18 if self.platform == "cpu" else 1 << 24

    def members_per_block(self, elements: int) -> int:
        """How many problems of this many elements to work on at once."""
        # An accelerator's kernels read the rows in place, so there a block can be far larger than a temporary.
        budget = self.block_elements * (2 if self.platform == "cpu" else 8)
        return max(1, budget // (elements * self.members))

    def times(self, members: int) -> "Machine":
        """The same machine, under one more `vmap` of this size."""
        return self._replace(members=self.members * members)

    def add_shards(self, sums: T) -> T:
        """Sums over this device's rows, completed with those of the other devices."""
        return lax.psum(sums, self.sample_axes) if self.sample_axes else sums
