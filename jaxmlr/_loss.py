"""The error of a given matrix: E_LR for one row, and E_MLR for all."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmlr._arrays import accept, accept_problem, check_shape, checked
from jaxmlr._bits import Packed
from jaxmlr._blocks import even_size, map_blocks, take_block
from jaxmlr._linalg import finite, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import real_dtype, result_dtype, working_dtype
from jaxmlr._seal import own_numerics, sealed
from jaxmlr._solve.types import Problem
from jaxmlr._transforms import has_moved, over_problems

Precision = lax.PrecisionLike


def e_lr(
    a: ArrayLike,
    x: ArrayLike,
    y_k: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    precision: Precision = None,
) -> Array:
    """One row's squared error, E_LR(a) = Σ_i w_i |⟨a, x_i⟩ + b - y_ik|².

    Args:
        a: (..., n) the row.
        x: (..., d, n) inputs. Leading axes are independent problems.
        y_k: (..., d) the row's output.
        intercept: (...) b.
        weights: (..., d). A zero removes the sample, whatever it holds.
        precision: that of the matrix product. The default is the data's full precision on every device.
    """
    problem = accept_problem(x, y_k, weights)
    if problem.x.ndim >= 2:
        check_shape("y_k", problem.y, problem.x.shape[:-1], f"for x of shape {problem.x.shape}; or use row_errors")
    return _errors(accept("a", a), accept("intercept", intercept), problem, precision, "a", False)


def row_errors(
    coef: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    precision: Precision = None,
) -> Array:
    """`e_lr` for each row of `coef` (..., m, n), against y (..., d, m). Returns (..., m).

    `intercept` is (..., m), and `weights` is (..., d) or (..., d, m).
    """
    problem = accept_problem(x, y, weights)
    return _errors(accept("coef", coef), accept("intercept", intercept), problem, precision, "coef", False)


def e_mlr(
    coef: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    intercept: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    precision: Precision = None,
) -> Array:
    """E_MLR(A) = Σ_k E_LR(a_k), the sum of `row_errors`. Returns one value for each problem."""
    problem = accept_problem(x, y, weights)
    return _errors(accept("coef", coef), accept("intercept", intercept), problem, precision, "coef", True)


@jax.jit(static_argnums=(3, 4, 5))
@own_numerics()
def _errors(coef: Any, intercept: Any, problem: Problem, precision: Precision, name: str, total: bool) -> Array:
    lead, outputs = problem.x.shape[:-2], problem.y.shape[problem.x.ndim - 1 :]
    why = f"for x of shape {problem.x.shape} and y of shape {problem.y.shape}"
    (x, y, weights, *_), one_output = checked(problem)
    check_shape(name, coef, (*lead, *outputs, x.shape[-1]), why)
    check_shape("intercept", intercept, (*lead, *outputs), why)

    errors: Callable[..., Array] = functools.partial(_row_error, precision=precision)
    shared_weights = weights is None or weights.shape[-1] == 1
    weights = weights[..., 0] if weights is not None and shared_weights else weights
    if not one_output:
        errors = jax.vmap(errors, (0, 0, None, 1, None if shared_weights else 1))
    each = over_problems(errors, len(lead))(coef, intercept, x, y[..., 0] if one_output else y, weights)
    return each.sum(-1) if total and not one_output else each


def _row_error(a: Any, intercept: Any, x: Any, y: Any, weights: Any, precision: Precision) -> Array:
    dtype = result_dtype(*(values.dtype for values in (a, intercept, x, y) if values is not None))
    a, intercept = (None if values is None else values.astype(dtype) for values in (a, intercept))
    residual = _residual(a, intercept, x, y, precision, weights is not None)
    if weights is None:
        return squares(residual).sum()
    weights = weights.astype(real_dtype(dtype))
    return (jnp.where(weights >= 0, weights, jnp.nan) * squares(jnp.where(weights == 0, 0, residual))).sum()


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _residual(a: Array, intercept: Array | None, x: Any, y: Any, precision: Precision, hides_rows: bool) -> Array:
    """⟨a, x_i⟩ + b - y_i for each sample."""
    if _loses_digits(x, a.dtype) or _loses_digits(y, a.dtype):
        return _wide_residual(a, intercept, x, y)
    return _plain_residual(a, intercept, x, y, precision, a.dtype)


@functools.partial(_residual.defjvp, symbolic_zeros=True)
@own_numerics()
def _residual_jvp(precision: Precision, hides_rows: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The product rule, except that NaN in a row of weight zero must not reach the gradient."""
    (a, _, x, _), (da, d_intercept, dx, dy) = primals, (t if has_moved(t) else None for t in tangents)
    residual = _residual(*primals, precision, hides_rows)
    change = jnp.zeros_like(residual) if d_intercept is None else jnp.broadcast_to(d_intercept, residual.shape)
    if da is not None:
        x = x.astype(a.dtype)
        change += jnp.matmul(finite(x) if hides_rows else x, da, precision=precision)
    if dx is not None:
        change += jnp.matmul(dx.astype(a.dtype), a, precision=precision)
    return residual, change if dy is None else change - dy.astype(a.dtype)


def _plain_residual(a: Array, intercept: Array | None, x: Any, y: Any, precision: Precision, dtype: Any) -> Array:
    fitted = jnp.matmul(x.astype(dtype), a.astype(dtype), precision=precision)
    return (fitted if intercept is None else fitted + intercept) - y.astype(dtype)


def _loses_digits(values: Any, dtype: Any) -> bool:
    """Whether these are host float64 or wide integers, in a program that computes in single precision."""
    is_wide_integer = jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize >= 4
    return isinstance(values, Packed) or (is_wide_integer and real_dtype(dtype) == jnp.float32)


@sealed("the residual has its own rule")
def _wide_residual(machine: Machine, a: Array, intercept: Array | None, x: Any, y: Any) -> Array:
    (d, n), dtype = x.shape, working_dtype(machine, a.dtype)
    size = even_size(d, max(1024, machine.block_elements // (n + machine.members)))

    def block(start: Any) -> Array:
        return _plain_residual(
            a, intercept, take_block(x, start, size), take_block(y, start, size), None, dtype
        ).astype(a.dtype)

    return map_blocks(block, d, size)
