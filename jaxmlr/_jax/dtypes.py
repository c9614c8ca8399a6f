"""Which type results have."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def is_single(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a float of single precision or less. Integers are exact, so they are not."""
    return _bits(np.dtype(dtype)) <= 32


def is_complex(dtype: DTypeLike) -> bool:
    return np.dtype(dtype).kind == "c"


def real_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


def deserved_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The type that results from these inputs deserve. Integers follow the floats beside them."""
    floats = [dtype for dtype in dtypes if _bits(np.dtype(dtype)) < math.inf]
    return complex_if_any(np.float32 if floats and all(map(is_single, floats)) else np.float64, dtypes)


def result_dtype(*dtypes: DTypeLike) -> np.dtype:
    """`deserved_dtype`, as far as the caller's x64 setting allows."""
    return jax.dtypes.canonicalize_dtype(deserved_dtype(*dtypes))


def complex_if_any(real: DTypeLike, dtypes: Sequence[DTypeLike]) -> np.dtype:
    return np.promote_types(real, np.complex64) if any(map(is_complex, dtypes)) else np.dtype(real)


@functools.cache  # asking JAX would cost a small fit a tenth of its time
def _bits(dtype: np.dtype) -> float:
    """Those of a float, or of each part of a complex one. An integer has as many as it needs."""
    return jnp.finfo(dtype).bits if jnp.issubdtype(dtype, jnp.inexact) else math.inf
