"""E_LR of one row, and its vmap over the rows of A."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike

from jaxmlr._backends import plan
from jaxmlr._jax.batching import has_moved
from jaxmlr._jax.bits import Numbers, Packed
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.dtypes import real_dtype
from jaxmlr._jax.linalg import squares, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.programs import own_numerics
from jaxmlr._jax.seal import sealed


class Loss(NamedTuple):
    """A model in the results' type, coef (m, n) and intercept (m,), and x (d, n), y (d, m) and weights (d, 1|m)."""

    coef: Array
    intercept: Array | None
    x: Numbers
    y: Numbers
    weights: Numbers | None


def errors_of_rows(loss: Loss, precision: PrecisionLike, total: bool = False, hides: bool = True) -> Array:
    """(m,) E_LR of each row, or their `total`. Only if it `hides` may a sample of weight zero hold a bad value."""
    w = None
    if loss.weights is not None:
        # Given for each output, the weights keep the residuals in y's layout; otherwise `vmap` transposes those.
        w = loss.weights.astype(real_dtype(loss.coef.dtype))
        w = jnp.broadcast_to(jnp.where(w >= 0, w, jnp.nan), loss.y.shape)
    row_error = functools.partial(_row_error, precision=precision, hides=hides)
    errors = jax.vmap(row_error, (0, 0, None, 1, 1))(loss.coef, loss.intercept, loss.x, loss.y, w)
    return errors.sum() if total else errors


def _row_error(
    a: Array, b: Array | None, x: Numbers, y: Numbers, w: Array | None, precision: PrecisionLike, hides: bool
) -> Array:
    residual = _residual(a, b, x, y, precision, hides and w is not None)
    if w is None:
        return squares(residual).sum()
    if hides:  # a finite residual stays, even at weight zero, since it is the derivative in that weight
        residual = jnp.where((w == 0) & ~(jnp.abs(residual) < jnp.finfo(a.dtype).max ** 0.5), 0, residual)
    return (w * squares(residual)).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _residual(
    a: Array, intercept: Array | None, x: Numbers, y: Numbers, precision: PrecisionLike, hides: bool
) -> Array:
    """⟨a, x_i⟩ + b - y_i for each sample."""
    if _loses_digits(x, a.dtype) or _loses_digits(y, a.dtype):
        return _wide_residual(a, intercept, x, y)
    return _plain_residual(a, intercept, x, y, precision, a.dtype)


@functools.partial(_residual.defjvp, symbolic_zeros=True)
@own_numerics()
def _residual_jvp(precision: PrecisionLike, hides: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The product rule, except that NaN in a sample of weight zero must not reach the gradient."""
    (a, intercept, x, y), (da, d_intercept, dx, dy) = primals, (t if has_moved(t) else None for t in tangents)
    residual = _residual(a, intercept, x, y, precision, hides)
    change = jnp.zeros_like(residual) if d_intercept is None else jnp.broadcast_to(d_intercept, residual.shape)
    if da is not None:
        x = x.astype(a.dtype)
        change += jnp.matmul(zero_if_bad(x) if hides else x, da, precision=precision)
    if dx is not None:
        change += jnp.matmul(dx.astype(a.dtype), a, precision=precision)
    return residual, change if dy is None else change - dy.astype(a.dtype)


def _plain_residual(
    a: Array, intercept: Array | None, x: Numbers, y: Numbers, precision: PrecisionLike, dtype: np.dtype
) -> Array:
    fitted = jnp.matmul(x.astype(dtype), a.astype(dtype), precision=precision)
    return (fitted if intercept is None else fitted + intercept) - y.astype(dtype)


def _loses_digits(values: Numbers, dtype: np.dtype) -> bool:
    """Whether these are host float64 or wide integers, in a program that computes in single precision."""
    is_wide_integer = jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize >= 4
    return isinstance(values, Packed) or (is_wide_integer and real_dtype(dtype) == jnp.float32)


@sealed("the residual has its own rule")
def _wide_residual(machine: Machine, a: Array, intercept: Array | None, x: Numbers, y: Numbers) -> Array:
    (d, n), dtype = x.shape, machine.working_dtype(a.dtype)
    size = plan.samples_per_scan(d, n + machine.members, machine)

    def block(start: Index) -> Array:
        return _plain_residual(a, intercept, *take_block((x, y), start, size), None, dtype).astype(a.dtype)

    return map_blocks(block, d, size)
