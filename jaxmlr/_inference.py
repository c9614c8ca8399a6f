"""Standard errors, t-values and p-values."""

from __future__ import annotations

import dataclasses

import jax
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._fit import solve_rows
from jaxmlr._inputs.problem import drop_outputs, read_data, require_real
from jaxmlr._jax.student import two_sided_p
from jaxmlr._results import Fit
from jaxmlr._solve.options import Goal, Settings
from jaxmlr._solve.report import Solution
from jaxmlr._transforms.entry import solve_data


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Inference(Fit):
    """A Fit with its classical uncertainty. What the data do not determine is NaN.

    Attributes:
        stderr: (..., m, n) the standard error of each coefficient.
        intercept_stderr: (..., m) that of the intercept; NaN if none was fitted.
        t_values: (..., m, n) coef / stderr.
        p_values: (..., m, n) two-sided, from Student's t.
        residual_std: (..., m) the estimated deviation of the noise, for a sample of weight one.
        dof: (..., m) the samples of positive weight, less the rank and the intercept.

    Example:
        >>> int(jaxmlr.infer([[0], [1], [2], [3]], [0, 2, 2, 4], fit_intercept=True).dof)
        2
    """

    __module__ = "jaxmlr"

    stderr: Array
    intercept_stderr: Array
    t_values: Array
    p_values: Array
    residual_std: Array
    dof: Array


def infer(x: ArrayLike, y: ArrayLike, *, fit_intercept: bool = False, weights: ArrayLike | None = None) -> Inference:
    """Minimise E_MLR as `fit` does, and give standard errors and tests for each output.

    The noise is taken to be independent, with variance σ_k² / w_ik, as in ordinary and weighted least squares.

    Args:
        x, y, fit_intercept, weights: as for `fit`, but real.

    Returns:
        An `Inference`, differentiable in x, y and the weights. In a RANK_DEFICIENT row, the coefficients that take
        part in a dependency have NaN for their standard errors and tests. In an INVALID_INPUT row, all is NaN.

    Example:
        >>> result = jaxmlr.infer([[0], [1], [2], [3]], [0, 2, 2, 4], fit_intercept=True)
        >>> print(f"{result.coef[0]:.2f} ± {result.stderr[0]:.2f}, p = {result.p_values[0]:.3f}")
        1.20 ± 0.28, p = 0.051
    """
    data = read_data(x, y, weights)
    require_real("infer", x=data.x, y=data.y)
    settings = Settings.of(data, fit_intercept, Goal.STANDARD_ERRORS)
    return solve_data(solve_rows, inference_of, data, settings)._finished(data.labels)


def inference_of(solution: Solution, one_output: bool) -> Inference:
    assert solution.uncertainty is not None
    stderr, t_values, residual_std, dof = solution.uncertainty
    fields = {
        "stderr": stderr[..., :-1],
        "intercept_stderr": stderr[..., -1],
        "t_values": t_values,
        "p_values": two_sided_p(t_values, dof[..., None]),
        "residual_std": residual_std,
        "dof": dof,
    }
    fields = {name: drop_outputs(values, dof.ndim - 1, one_output) for name, values in fields.items()}
    return Inference._of(solution, one_output, solution.rows.error.sum(-1), **fields)
