"""From lists, NumPy and JAX to arrays that a compiled program can read in full."""

import numbers
from typing import cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmlr._jax.bits import Numbers, pack
from jaxmlr._jax.programs import ALIGNMENT, aligned_copy

AnyArray = Array | np.ndarray

_NULLS = ("NoneType", "NAType")  # by name, so that pandas need not be imported
_SMALL_BYTES = 1 << 20  # below this, XLA's own copy of a misplaced array costs nothing that matters


def as_array(name: str, value: object) -> AnyArray:
    """`value` as a JAX or NumPy array of numbers, without rounding or needless copies. A null becomes NaN."""
    if isinstance(value, jax.Array):
        return value
    if value is None:
        raise TypeError(f"{name} must be an array, not None.")
    if hasattr(value, "toarray") or hasattr(value, "todense"):
        raise TypeError(f"{name} is sparse, and jaxmlr fits dense data; pass {name}.toarray().")
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        value = np.where(value.mask, np.nan, value.data)
    try:
        array = value if isinstance(value, np.memmap) else np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not a rectangular array: {error}") from error
    if array.dtype == object:
        return _from_objects(name, array)
    if array.dtype.kind in "mM" or not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
        raise TypeError(f"{name} must hold numbers, but has dtype {array.dtype}; convert it first.")
    return array


@overload
def accept(name: str, value: None) -> None: ...
@overload
def accept(name: str, value: object) -> Numbers: ...
def accept(name: str, value: object) -> Numbers | None:
    """`value` as an argument for a compiled program, which then sees every digit of it."""
    if value is None or isinstance(value, jax.Array):
        return value
    array = as_array(name, value)
    if not isinstance(array, np.ndarray):
        return array
    dtype = device_dtype(array.dtype)
    if array.nbytes < _SMALL_BYTES:
        array = np.array(array, dtype, copy=None if array.ndim else True)
    elif dtype != array.dtype or not array.flags.c_contiguous or _is_misplaced(array):
        array = aligned_copy(array, dtype)
    is_double = dtype in (np.float64, np.complex128)
    return pack(np.asarray(array)) if is_double and not jax.config.jax_enable_x64 else cast(Array, array)


def device_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which host data goes to the device. Without x64, int64 would wrap, so it goes as float64."""
    if dtype.kind == "c":
        return np.dtype(np.complex64 if dtype.itemsize == 8 else np.complex128)
    if dtype.itemsize >= 8 and (dtype.kind == "f" or not jax.config.jax_enable_x64):
        return np.dtype(np.float64)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _from_objects(name: str, array: np.ndarray) -> np.ndarray:
    kinds = set(map(type, array.flat))
    nulls = {kind for kind in kinds if kind.__name__ in _NULLS}
    if others := {kind for kind in kinds - nulls if not issubclass(kind, numbers.Number | np.bool_)}:
        stranger = next(item for item in array.flat if type(item) in others)
        raise TypeError(f"{name} must hold numbers, but holds {stranger!r:.80}; write missing values as NaN.")
    if nulls:
        array = np.reshape(np.array([np.nan if type(a) in nulls else a for a in array.flat], object), array.shape)
    return array.astype(complex if any(issubclass(kind, complex | np.complexfloating) for kind in kinds) else float)


def _is_misplaced(values: np.ndarray) -> bool:
    return values.ctypes.data % ALIGNMENT != 0 and jax.default_backend() == "cpu"
