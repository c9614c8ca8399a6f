"""The error of a given matrix: E_LR for one row, and E_MLR for all."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxmlr._backends import plan
from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.problem import Problem, check_shape, checked, read_data
from jaxmlr._jax.batching import has_moved, over_problems
from jaxmlr._jax.bits import Numbers, Packed
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.dtypes import real_dtype, result_dtype
from jaxmlr._jax.linalg import squares, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.programs import own_numerics, program
from jaxmlr._jax.seal import sealed


def e_lr(
    a: ArrayLike,
    x: ArrayLike,
    y_k: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """One row's squared error, E_LR(a) = Σ_i w_i |⟨a, x_i⟩ + b - y_ik|².

    Args:
        a: (..., n) the row.
        x: (..., d, n) inputs. Leading axes are independent problems.
        y_k: (..., d) the row's output.
        intercept: (...) b.
        weights: (..., d). A zero removes the sample, whatever it holds.
        precision: that of the matrix product. The default is the data's full precision on every device.

    Returns:
        (...), differentiable in every array. There is no status: after a bad value or weight it is not finite.

    Example:
        >>> float(jaxmlr.e_lr([2], [[1], [2]], [2, 7]))
        9.0
    """
    problem = read_data(x, y_k, weights).problem()
    if problem.x.ndim >= 2:
        check_shape("y_k", problem.y, problem.x.shape[:-1], f"for x of shape {problem.x.shape}; or use row_errors")
    return _errors(accept("a", a), accept("intercept", intercept), problem, precision=precision, name="a")


def row_errors(
    coef: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """E_LR(a_k) for each row of A: `e_lr`, vmapped over the rows.

    Args:
        coef: (..., m, n) the matrix A.
        x: (..., d, n) inputs.
        y: (..., d, m) outputs.
        intercept: (..., m) b.
        weights: (..., d), or (..., d, m) for each output.
        precision: as for `e_lr`.

    Returns:
        (..., m), differentiable in every array, and not finite for just the rows that a bad value touches.

    Example:
        >>> jaxmlr.row_errors([[2], [1]], [[1], [2]], [[2, 0], [7, 2]]).tolist()
        [9.0, 1.0]
    """
    problem = read_data(x, y, weights).problem()
    return _errors(accept("coef", coef), accept("intercept", intercept), problem, precision=precision)


def e_mlr(
    coef: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    precision: PrecisionLike = None,
) -> Array:
    """The error of the whole matrix, E_MLR(A) = Σ_k E_LR(a_k).

    Args:
        coef, x, y, intercept, weights, precision: as for `row_errors`.

    Returns:
        (...), one value for each problem; differentiable in every array, and finite if every row's error is.

    Example:
        >>> float(jaxmlr.e_mlr([[2], [1]], [[1], [2]], [[2, 0], [7, 2]]))
        10.0
    """
    problem = read_data(x, y, weights).problem()
    return _errors(accept("coef", coef), accept("intercept", intercept), problem, precision=precision, total=True)


@program
def _errors(
    coef: Numbers,
    intercept: Numbers | None,
    problem: Problem,
    *,
    precision: PrecisionLike,
    name: str = "coef",
    total: bool = False,
) -> Array:
    lead, outputs = problem.x.shape[:-2], problem.y.shape[problem.x.ndim - 1 :]
    why = f"for x of shape {problem.x.shape} and y of shape {problem.y.shape}"
    own_weights, one_output = checked(problem)[0].has_own_weights, not outputs
    check_shape(name, coef, (*lead, *outputs, problem.x.shape[-1]), why)
    check_shape("intercept", intercept, (*lead, *outputs), why)
    x, y, weights, *_ = problem
    if weights is not None and weights.ndim == x.ndim and not own_weights:
        weights = weights[..., 0]

    errors: Callable[..., Array] = functools.partial(_row_error, precision=precision)
    if not one_output:
        errors = jax.vmap(errors, (0, 0, None, 1, 1 if own_weights else None))
    each = over_problems(errors, len(lead))(coef, intercept, x, y, weights)
    return each.sum(-1) if total and not one_output else each


def _row_error(
    a: Numbers, intercept: Numbers | None, x: Numbers, y: Numbers, weights: Numbers | None, precision: PrecisionLike
) -> Array:
    dtype = result_dtype(*(values.dtype for values in (a, intercept, x, y) if values is not None))
    b = None if intercept is None else intercept.astype(dtype)
    residual = _residual(a.astype(dtype), b, x, y, precision, weights is not None)
    if weights is None:
        return squares(residual).sum()
    w = weights.astype(real_dtype(dtype))
    # A finite residual stays, even at weight zero, since it is the derivative in that weight.
    hidden = (w == 0) & ~(jnp.abs(residual) < jnp.finfo(dtype).max ** 0.5)
    return (jnp.where(w >= 0, w, jnp.nan) * squares(jnp.where(hidden, 0, residual))).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _residual(
    a: Array, intercept: Array | None, x: Numbers, y: Numbers, precision: PrecisionLike, weighted: bool
) -> Array:
    """⟨a, x_i⟩ + b - y_i for each sample."""
    if _loses_digits(x, a.dtype) or _loses_digits(y, a.dtype):
        return _wide_residual(a, intercept, x, y)
    return _plain_residual(a, intercept, x, y, precision, a.dtype)


@functools.partial(_residual.defjvp, symbolic_zeros=True)
@own_numerics()
def _residual_jvp(precision: PrecisionLike, weighted: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The product rule, except that NaN in a sample of weight zero must not reach the gradient."""
    (a, intercept, x, y), (da, d_intercept, dx, dy) = primals, (t if has_moved(t) else None for t in tangents)
    residual = _residual(a, intercept, x, y, precision, weighted)
    change = jnp.zeros_like(residual) if d_intercept is None else jnp.broadcast_to(d_intercept, residual.shape)
    if da is not None:
        x = x.astype(a.dtype)
        change += jnp.matmul(zero_if_bad(x) if weighted else x, da, precision=precision)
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
