"""What a computation knows about the target that it is being compiled for."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxmlr._jax.dtypes import complex_if_any
from jaxmlr._jax.unstable import get_backend

T = TypeVar("T")


class Machine(NamedTuple):
    """The target of one compilation.

    Attributes:
        platform: "cpu", "cuda", "rocm" or "tpu".
        has_float64: whether to compute in float64.
        members: how many problems an enclosing `vmap` runs side by side.
        sample_axes: the mesh axes over which the samples are sharded.
        is_exported: whether the program must run in a process that lacks our machine code.
        devices: over how many the compiler may split the program by itself.
    """

    platform: str
    has_float64: bool = True
    members: int = 1
    sample_axes: tuple[str, ...] = ()
    is_exported: bool = False
    devices: int = 1

    @property
    def widest(self) -> np.dtype:
        """The widest real type in which the device computes."""
        return np.dtype(np.float64 if self.has_float64 else np.float32)

    def working_dtype(self, *dtypes: DTypeLike) -> np.dtype:
        """The type in which to compute on inputs of these types."""
        return complex_if_any(self.widest, dtypes)

    def times(self, members: int) -> "Machine":
        """The same machine, under one more `vmap` of this size."""
        return self._replace(members=self.members * max(members, 1))

    def add_shards(self, sums: T) -> T:
        return add_shards(sums, self.sample_axes)


def add_shards(sums: T, sample_axes: tuple[str, ...]) -> T:
    """Sums over this device's samples, completed with those of the other devices."""
    return lax.psum(sums, sample_axes) if sample_axes else sums


def default_machine(dtypes: Iterable[np.dtype] = ()) -> Machine:
    """The machine that computations go to unless their data is elsewhere."""
    backend = get_backend()
    if backend.platform != "gpu":
        return machine_for(backend.platform, dtypes)
    return machine_for("cuda" if "cuda" in backend.platform_version else "rocm", dtypes)


def machine_for(platform: str, dtypes: Iterable[np.dtype]) -> Machine:
    """A TPU only emulates float64, so there it is used only by a caller who computes in it too."""
    return Machine(platform, platform != "tpu" or any(d in ("float64", "complex128", "int64") for d in dtypes))
