"""The closed form: factor x once, solve one row of A, and vmap that over the outputs.

Every fit takes these steps, each for one problem:

1. `gram_moments`, in `_moments/measure.py`, forms the normal equations XᴴWX and XᴴWY in float64, in one pass over the
   samples. The product itself is `_products` in `_backends/xla.py`, or a kernel with the same contract.
2. `solve_rows`, below, solves them. `factorize` is the Cholesky factorisation `factor_gram`, in `_solve/fast.py`,
   unless x is wide or nearly deficient. Forming the equations squares the condition number, for which float32 data
   has digits to spare. Float64 data has none, so `refine` corrects it from the residuals, and `factorize` turns to QR
   where that would not converge.
3. `report`, in `_solve/report.py`, rounds the results and gives each row its status.

`solve_data` compiles those steps for the caller's arrays, meshes, `grad` and `vmap`. It adds no mathematics to the fit,
so `_transforms/` can be skipped on a first reading.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.problem import Data, accept_ridge, check_shape, checked_ridge, read_data
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.programs import program
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.source import Source
from jaxmlr._results import Fit
from jaxmlr._solve.factor import Factor
from jaxmlr._solve.factorize import factorize
from jaxmlr._solve.options import Options, Settings
from jaxmlr._solve.refine import refine
from jaxmlr._solve.report import Solution, Solved
from jaxmlr._transforms.entry import solve_data
from jaxmlr._transforms.stowed import solve_stowed
from jaxmlr._transforms.stream import measure_in_batches, should_stream


def solve_rows(source: Source, options: Options) -> Solved:
    """Every row of A, from the moments of one problem."""
    factor = factorize(source, options)  # the work on x, once
    ridges = jnp.broadcast_to(options.ridges, factor.targets.shape[1])
    coef = jax.vmap(solve_row, (None, 1, 0))(factor, factor.targets, ridges)
    return Solved(source.moments, factor, refine(source, factor, coef, options), options)


def solve_row(factor: Factor, target: Array, ridge: Array) -> Array:
    """One row: a = (XᴴWX + ridge)⁻¹ XᴴW y, where the inverse is F diag(gains) Fᴴ and `target` is Fᴴ XᴴW y.

    F is `factor.columns`. Usually it is the inverse of the Cholesky factor, and the gains are 1.
    """
    return factor.columns.times(factor.gains(ridge) * target)


def _fit_of(solution: Solution, one_output: bool) -> Fit:
    return Fit._of(solution, one_output, total_error=solution.rows.error.sum(-1))  # E_MLR = Σ_k E_LR(a_k)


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
        x: (..., d, n) inputs, as an array or a data frame. Leading axes are independent problems.
        y: (..., d, m) outputs, or (..., d) for a single one.
        fit_intercept: whether to fit b, which is never penalised.
        weights: (..., d), or (..., d, m) for each output. A zero removes the sample, whatever it holds.
        ridge: a scalar, or (m,) for each output.
        rcond: the relative noise in each column of x, below which a direction is dropped. The default is
            16 roundings of that column or of the results, whichever is coarser.

    Returns:
        A `Fit`, differentiable in x, y, the weights and the ridge. Each row's status is OK if it is as accurate as
        QR, RANK_DEFICIENT if a direction was dropped, or INVALID_INPUT, with NaN results, if a bad value touches it.

    Example:
        >>> x = [[0, 0], [1, 0], [0, 1], [1, 1]]
        >>> y = [[1, 1], [3, 5], [4, 6], [6, 10]]
        >>> result = jaxmlr.fit(x, y, fit_intercept=True)
        >>> result.coef.tolist(), result.intercept.tolist()
        ([[2.0, 3.0], [4.0, 5.0]], [1.0, 1.0])
    """
    return _fit_data(read_data(x, y, weights), fit_intercept, ridge, rcond)


def fit_row(
    x: ArrayLike,
    y_k: ArrayLike,
    *,
    fit_intercept: bool = False,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    rcond: ArrayLike | None = None,
) -> Fit:
    """Find one row of A: the a that minimises E_LR(a) + ridge |a|², for a single output.

    Under `vmap` over the outputs, x is still factored only once, so that costs what `fit` does.

    Args:
        x: (..., d, n) inputs.
        y_k: (..., d) the output.
        fit_intercept, weights, ridge, rcond: as for `fit`.

    Returns:
        A `Fit` with no axis for the outputs. Its status means what it does for `fit`.

    Example:
        >>> jaxmlr.fit_row([[1, 0], [0, 2], [1, 2]], [3, 1, 4]).coef.tolist()
        [3.0, 0.5]
    """
    data = read_data(x, y_k, weights)
    if data.x.ndim >= 2:
        check_shape("y_k", data.y, data.x.shape[:-1], f"for x of shape {data.x.shape}; for several outputs use fit")
    return _fit_data(data, fit_intercept, ridge, rcond)


def _fit_data(data: Data, fit_intercept: bool, ridge: ArrayLike, rcond: ArrayLike | None) -> Fit:
    settings = Settings.of(data, fit_intercept)
    if not should_stream(data, ridge, rcond):
        return solve_data(solve_rows, _fit_of, data, settings, ridge, rcond)._finished(data.labels)
    options = accept_ridge(ridge), accept("rcond", rcond)
    checked_ridge(*options, data.check()[0].y.shape[-1])  # before a long read
    moments = measure_in_batches(data, settings)
    return fit_moments(moments, *options, settings=settings, one_output=data.y.ndim == 1)._finished(data.labels)


@program
def fit_moments(
    moments: Moments, ridge: Numbers | None, rcond: Numbers | None, *, settings: Settings, one_output: bool
) -> Fit:
    """The Fit to samples of which only stowed moments are left."""
    return _fit_of(solve_stowed(solve_rows, moments, ridge, rcond, settings), one_output)
