"""Which type results have."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


@functools.cache
def is_single(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a float of single precision or less. Integers are exact, so they are not."""
    return bool(jnp.issubdtype(dtype, jnp.inexact)) and jnp.finfo(dtype).bits <= 32


def is_complex(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def real_dtype(dtype: DTypeLike) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


@functools.cache
def deserved_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The type that results from these inputs deserve. Integers follow the floats beside them."""
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return complex_if_any(np.float32 if floats and all(map(is_single, floats)) else np.float64, dtypes)


def result_dtype(*dtypes: DTypeLike) -> np.dtype:
    """`deserved_dtype`, as far as the caller's x64 setting allows."""
    return jax.dtypes.canonicalize_dtype(deserved_dtype(*dtypes))


def complex_if_any(real: DTypeLike, dtypes: Sequence[DTypeLike]) -> np.dtype:
    return np.promote_types(real, np.complex64) if any(map(is_complex, dtypes)) else np.dtype(real)
