"""The error of a given matrix: E_LR for one row, and E_MLR for all."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmlr._arrays import accept, accept_problem, check_shape, checked
from jaxmlr._batching import over_problems
from jaxmlr._bits import Packed
from jaxmlr._linalg import finite, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import real_dtype, result_dtype, working_dtype
from jaxmlr._seal import own_numerics, sealed
from jaxmlr._solve.types import Problem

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
    given = (a, intercept, x, y)
    dtype = result_dtype(*(values.dtype for values in given if values is not None))
    a, intercept, x, y = (None if values is None else values.astype(dtype) for values in given)
    if weights is not None:
        # x is cleaned by value and not by weight, so that all rows of A share one copy of it.
        x, y = finite(x), y + jnp.where(jnp.isfinite(x).all(1), 0, jnp.nan)
    residual = jnp.matmul(x, a, precision=precision) - y
    residual = residual if intercept is None else residual + intercept
    if any(_loses_digits(values, dtype) for values in given[2:]):
        exact = _exact_residual(*lax.stop_gradient(given), dtype=dtype)
        residual = exact + (residual - lax.stop_gradient(residual))
    if weights is None:
        return squares(residual).sum()
    weights = weights.astype(real_dtype(dtype))
    return (jnp.where(weights >= 0, weights, jnp.nan) * squares(jnp.where(weights == 0, 0, residual))).sum()


def _loses_digits(values: Any, dtype: Any) -> bool:
    """Whether these are host float64 or wide integers, in a program that computes in single precision."""
    is_wide_integer = jnp.issubdtype(values.dtype, jnp.integer) and values.dtype.itemsize >= 4
    return isinstance(values, Packed) or (is_wide_integer and real_dtype(dtype) == jnp.float32)


@sealed("the exact residual only corrects a value")
def _exact_residual(machine: Machine, a: Any, intercept: Any, x: Any, y: Any, *, dtype: Any) -> Array:
    wide = working_dtype(machine, dtype)
    fitted = x.astype(wide) @ a.astype(wide) + (0 if intercept is None else intercept.astype(wide))
    return (fitted - y.astype(wide)).astype(dtype)
