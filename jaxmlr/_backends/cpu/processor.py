"""Which processor this is, and whether the kernels can run on it."""

import functools
import importlib.util
import os
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np


class Processor(NamedTuple):
    """A target for LLVM.

    Attributes:
        lanes: the float64 numbers in a vector. NEON's vectors are pairs of its registers.
        height: a tile of sums is this many inputs by three vectors, which fills three quarters of the registers.
    """

    triple: str
    name: str
    features: str
    lanes: int
    height: int

    def padded(self, count: int) -> int:
        """`count` numbers, and as many more as make whole vectors."""
        return -(-count // self.lanes) * self.lanes


@functools.cache
def current() -> Processor | None:
    """None without llvmlite, POSIX or vectors that multiply and add in one rounding."""
    if os.name != "posix" or importlib.util.find_spec("llvmlite") is None:
        return None
    import llvmlite
    import llvmlite.binding as llvm

    if tuple(map(int, llvmlite.__version__.split(".")[:2])) < (0, 45):  # another package may have brought it
        return None
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    target = triple, llvm.get_host_cpu_name(), features.flatten()
    if features.get("avx512f"):
        return Processor(*target, lanes=8, height=8)
    if triple.startswith(("aarch64", "arm64")) or all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return Processor(*target, lanes=4, height=4)
    return None


@functools.cache
def cores() -> int:
    """How many this process may use. Programs set scratch aside for each, so the first answer stands."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def can_read(dtype: np.dtype) -> bool:
    """Whether the kernels can widen numbers of this type as they lie in memory."""
    is_usual = dtype.char in "?bBhHiIlLqQefd" and dtype.isnative
    return is_usual or dtype == jnp.bfloat16
