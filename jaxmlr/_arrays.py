"""The door: whatever users hold becomes arrays here, and their shapes are checked once."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmlr._bits import pack
from jaxmlr._precision import is_complex
from jaxmlr._solve.types import Problem

_ALIGNMENT = 64  # XLA's CPU client uses such a buffer in place; its own copy is several times slower
_LARGE = 1 << 20


def as_array(name: str, value: Any) -> Any:
    """`value` as a JAX or NumPy array of numbers, without rounding or needless copies."""
    if value is None or isinstance(value, jax.Array):
        return value
    if type(value) is not np.ndarray:
        if hasattr(value, "toarray") or hasattr(value, "todense"):
            raise TypeError(f"{name} is sparse, and jaxmlr fits dense data; pass {name}.toarray().")
        if np.ma.is_masked(value):
            value = np.where(value.mask, np.nan, value.data)
        try:
            value = np.asanyarray(value) if isinstance(value, np.memmap) else np.asarray(value)
        except jax.errors.TracerArrayConversionError:
            return jnp.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is not a rectangular array: {error}") from error
    if value.dtype == object:
        strangers = [item for item in value.flat if not isinstance(item, numbers.Number | np.bool_)]
        if strangers:
            raise TypeError(f"{name} must hold numbers, but holds {strangers[0]!r}; write missing values as NaN.")
        return value.astype(complex if any(isinstance(item, complex) for item in value.flat) else float)
    if value.dtype.kind in "mM" or not (value.dtype == bool or jnp.issubdtype(value.dtype, jnp.number)):
        raise TypeError(f"{name} must hold numbers, but has dtype {value.dtype}; convert it first.")
    return value


def accept(name: str, value: Any) -> Any:
    """`value` as an argument for a jitted function, which then sees every digit of it."""
    value = as_array(name, value)
    if not isinstance(value, np.ndarray):
        return value
    dtype = _device_dtype(value.dtype)
    if value.nbytes < _LARGE:
        value = np.asarray(value, dtype)
    elif dtype != value.dtype or not value.flags.c_contiguous or _misplaced(value):
        value = host_copy(value, len(value))
    is_double = dtype in (np.float64, np.complex128)
    return pack(np.asarray(value)) if is_double and not jax.config.jax_enable_x64 else value


def host_copy(values: np.ndarray, length: int) -> np.ndarray:
    """A private, aligned copy of `values`, padded with zeros to `length` rows."""
    shape, dtype = (length, *values.shape[1:]), _device_dtype(values.dtype)
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    copy = memory[start : start + size].view(dtype).reshape(shape)
    copy[: len(values)], copy[len(values) :] = values, 0
    return copy


def accept_ridge(ridge: Any) -> Any:
    """A literal zero becomes None, so that nothing is compiled for it."""
    return None if isinstance(ridge, int | float) and ridge == 0 else accept("ridge", ridge)


def accept_problem(x: Any, y: Any, weights: Any, ridge: Any = None, rcond: Any = None) -> Problem:
    for name, value in (("x", x), ("y", y)):
        if value is None:
            raise TypeError(f"{name} must be an array, not None.")
    return Problem(
        accept("x", x), accept("y", y), accept("weights", weights), accept_ridge(ridge), accept("rcond", rcond)
    )


def checked(problem: Problem) -> tuple[Problem, bool]:
    """The problem with an axis for the outputs everywhere, and whether y came without one."""
    x, y, weights, ridge, rcond = problem
    if x.ndim < 2:
        raise ValueError(f"x must be (..., d, n), but has shape {x.shape}; for a single input pass x[:, None].")
    samples, one_output = x.shape[:-1], y.ndim == x.ndim - 1
    if y.shape[: len(samples)] != samples or y.ndim > x.ndim:
        raise ValueError(
            f"y has shape {y.shape}, but x has shape {x.shape}; y must be {samples} for one output, "
            f"or {_with(samples, 'm')} for m outputs. Samples go along the rows, and nothing broadcasts."
        )
    if weights is not None and weights.shape not in (samples, y.shape):
        each = "" if one_output else f", or {y.shape} to weigh each output on its own"
        raise ValueError(f"weights has shape {weights.shape}; for x of shape {x.shape} it must be {samples}{each}.")
    m = 1 if one_output else y.shape[-1]
    if ridge is not None and ridge.shape not in ((), (m,)):
        raise ValueError(f"ridge has shape {ridge.shape}; it must be a scalar, or {(m,)} for y of shape {y.shape}.")
    if rcond is not None and rcond.shape != ():
        raise ValueError(f"rcond has shape {rcond.shape}; it must be a scalar.")
    for name, value in (("x", x), ("y", y[..., None] if one_output else y)):
        if value.shape[-1] == 0:
            raise ValueError(f"{name} has shape {value.shape}; it needs at least one column.")
    require_real("a fit", weights=weights, ridge=ridge, rcond=rcond)
    y, weights = (a[..., None] if a is not None and a.ndim < x.ndim else a for a in (y, weights))
    return Problem(x, y, weights, ridge[None] if ridge is not None and ridge.ndim == 0 else ridge, rcond), one_output


def drop_outputs(values: Any, axis: int, one_output: bool) -> Any:
    """Undo `checked` on a result: without its axis for the outputs, if y had none."""
    return values.squeeze(axis) if one_output else values


def shapes_only(problem: Problem) -> Problem:
    """Stand-ins that `checked` can work on outside `jit` without launching anything."""
    return Problem(*(None if a is None else np.broadcast_to(np.zeros((), a.dtype), a.shape) for a in problem))


def check_shape(name: str, value: Any, expected: tuple[int, ...], why: str) -> None:
    if value is not None and value.shape != expected:
        raise ValueError(f"{name} has shape {value.shape}, but must be {expected} {why}.")


def require_real(function: str, **arrays: Any) -> None:
    for name, value in arrays.items():
        if value is not None and is_complex(value.dtype):
            raise TypeError(f"{name} is complex ({value.dtype}), and {function} supports only real {name}.")


def require_shared_weights(function: str, problem: Problem) -> None:
    if problem.weights is not None and problem.weights.shape[-1] > 1:
        raise ValueError(
            f"weights has shape {problem.weights.shape}, but {function} does not support weights for each output; "
            f"pass weights of shape {problem.weights.shape[:-1]}, or call it once for each group of outputs."
        )


def _with(shape: tuple[int, ...], axis: str) -> str:
    return f"({', '.join(map(str, shape))}, {axis})"


def _device_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which host data goes to the device. Without x64, int64 would wrap, so it goes as float64."""
    if dtype.kind == "c":
        return np.dtype(np.complex64 if dtype.itemsize == 8 else np.complex128)
    if dtype.itemsize >= 8 and (dtype.kind == "f" or not jax.config.jax_enable_x64):
        return np.dtype(np.float64)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _misplaced(values: np.ndarray) -> bool:
    return values.ctypes.data % _ALIGNMENT != 0 and jax.default_backend() == "cpu"
