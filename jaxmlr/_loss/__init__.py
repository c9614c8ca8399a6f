"""The error of a given matrix: E_LR for one row, and E_MLR for all."""

from __future__ import annotations

import math

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from jaxmlr._backends import plan
from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.problem import Problem, check_shape, checked, read_data
from jaxmlr._jax.batching import over_problems
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.dtypes import is_complex, result_dtype
from jaxmlr._jax.programs import program
from jaxmlr._loss.large import large_errors
from jaxmlr._loss.row import Loss, errors_of_rows
from jaxmlr._transforms.sharding import layout_of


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
    problem, one_output = checked(problem)
    check_shape(name, coef, (*lead, *outputs, problem.x.shape[-1]), why)
    check_shape("intercept", intercept, (*lead, *outputs), why)
    (d, n), m = problem.x.shape[-2:], problem.y.shape[-1]
    dtype = result_dtype(*(values.dtype for values in (coef, intercept, *problem[:2]) if values is not None))

    def by_row(values: Numbers) -> Array:
        return jnp.expand_dims(values.astype(dtype), len(lead)) if one_output else values.astype(dtype)

    loss = Loss(by_row(coef), None if intercept is None else by_row(intercept), *problem[:3])
    is_large = plan.repays_compiling(math.prod(lead) * d, n, m) and not is_complex(dtype) and not layout_of(problem)
    errors = large_errors if is_large else errors_of_rows
    return over_problems(lambda loss: errors(loss, precision, total or one_output), len(lead))(loss)
