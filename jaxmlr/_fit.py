"""The closed form."""

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxmlr._arrays import accept_problem, as_array, checked
from jaxmlr._results import Fit
from jaxmlr._seal import own_numerics
from jaxmlr._sharding import Layout, layout_of
from jaxmlr._solve.entry import least_squares
from jaxmlr._solve.types import Problem
from jaxmlr._stream import summarize_host_rows, too_large_for_device


def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    fit_intercept: bool = False,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    rcond: ArrayLike | None = None,
) -> Fit:
    """Find the matrix A that minimises E_MLR.

    Each row a_k minimises Σ_i w_ik |⟨a_k, x_i⟩ + b_k - y_ik|² + ridge_k |a_k|², and ties go to the smallest
    |a_k|. The result is that of `fit_row` vmapped over the columns of y, with the work on x done once.

    Args:
        x: (..., d, n) inputs. Leading axes are independent problems.
        y: (..., d, m) outputs, or (..., d) for a single one.
        fit_intercept: whether to fit b, which is never penalised.
        weights: (..., d), or (..., d, m) for each output. A zero removes the row, whatever it holds.
        ridge: a scalar, or (m,) for each output.
        rcond: the relative noise in each column of x, below which a direction is dropped. The default is
            16 roundings: float32's for half and single precision, and otherwise float64's.
    """
    x, y, weights = as_array("x", x), as_array("y", y), as_array("weights", weights)
    if too_large_for_device(x, y, weights, ridge, rcond):
        return summarize_host_rows(x, y, weights).fit(fit_intercept=fit_intercept, ridge=ridge, rcond=rcond)
    problem = accept_problem(x, y, weights, ridge, rcond)
    return _fit(problem, bool(fit_intercept), layout_of(problem))


def fit_row(
    x: ArrayLike,
    y_k: ArrayLike,
    *,
    fit_intercept: bool = False,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    rcond: ArrayLike | None = None,
) -> Fit:
    """Find one row of A: the regression of the single output `y_k` (..., d) on `x` (..., d, n).

    The options are those of `fit`. Under `vmap` over outputs, x is still factored only once.
    """
    x, y_k = as_array("x", x), as_array("y_k", y_k)
    if np.ndim(x) >= 2 and np.shape(y_k) != np.shape(x)[:-1]:
        raise ValueError(
            f"y_k has shape {np.shape(y_k)}, but must be {np.shape(x)[:-1]} for x of shape {np.shape(x)}; "
            "for several outputs use fit."
        )
    return fit(x, y_k, fit_intercept=fit_intercept, weights=weights, ridge=ridge, rcond=rcond)


@jax.jit(static_argnums=(1, 2))
@own_numerics()
def _fit(problem: Problem, fit_intercept: bool, layout: Layout | None) -> Fit:
    problem, one_output = checked(problem)
    return Fit._of(least_squares(problem, fit_intercept, layout), one_output)
