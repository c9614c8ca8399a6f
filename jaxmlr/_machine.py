"""What a computation knows about the hardware that it is being compiled for."""

from typing import NamedTuple

import numpy as np


class Machine(NamedTuple):
    """The target of one compilation.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu".
        members: how many problems an enclosing `vmap` runs side by side.
        sample_axes: the mesh axes over which the rows are sharded.
    """

    platform: str
    members: int = 1
    sample_axes: tuple[str, ...] = ()

    @property
    def widest(self) -> np.dtype:
        """The widest real type in which the device computes."""
        return np.dtype(np.float32 if self.platform == "tpu" else np.float64)

    @property
    def block_elements(self) -> int:
        """The size of a temporary: a CPU wants it in cache, an accelerator wants few, large launches."""
        return 1 << 18 if self.platform == "cpu" else 1 << 24
