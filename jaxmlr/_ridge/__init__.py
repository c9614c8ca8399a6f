"""Choosing the ridge by cross-validation."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._arrays import accept, as_array, checked, drop_outputs, require_real, require_shared_weights, shapes_only
from jaxmlr._machine import Machine
from jaxmlr._results import Fit
from jaxmlr._ridge.folds import Folds, make_folds
from jaxmlr._ridge.held_out import NO_DERIVATIVE, fold_errors, leave_one_out_errors
from jaxmlr._seal import restore, sealed
from jaxmlr._solve.derivative import solve
from jaxmlr._solve.types import Problem, Settings, Solution
from jaxmlr._stream import device_budget
from jaxmlr._transforms import over_problems


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RidgeCVFit(Fit):
    """The Fit on all rows, with each output's ridge chosen by cross-validation.

    Attributes:
        ridge: (..., m) the chosen ridges.
        cv_errors: (..., ridges, m) the weighted held-out squared error, summed over the folds.
        fold_errors: (..., folds, ridges, m) the same for each fold; None for leave-one-out.
    """

    ridge: Array
    cv_errors: Array
    fold_errors: Array | None


def fit_ridge_cv(
    x: ArrayLike,
    y: ArrayLike,
    ridges: ArrayLike,
    *,
    folds: Any = 5,
    fit_intercept: bool = False,
    weights: ArrayLike | None = None,
    per_output: bool = True,
) -> RidgeCVFit:
    """Score every ridge on held-out rows, and fit with the best. One decomposition of a fold serves all ridges.

    Args:
        x, y, fit_intercept: as for `fit`, but real. The intercept is fitted again within each fold.
        ridges: (ridges,) the candidates. Ties go to the first.
        folds: a number of contiguous folds; an array (d,) that labels each row's fold; (train, test) pairs
            of row indices; or "loo" for exact leave-one-out.
        weights: (..., d), used both to fit and to score.
        per_output: whether each output gets its own ridge, or all get the one with the least total error.
    """
    x, y, weights, ridges = accept("x", x), as_array("y", y), accept("weights", weights), accept("ridges", ridges)
    require_real("fit_ridge_cv", x=x, y=y, ridges=ridges)
    shapes, one_output = checked(shapes_only(Problem(x, y, weights)))
    require_shared_weights("fit_ridge_cv", shapes)
    if ridges.ndim != 1 or ridges.shape[0] == 0:
        raise ValueError(f"ridges has shape {ridges.shape}; it must be a list of at least one candidate.")
    *lead, d, n = x.shape
    split = make_folds(folds, d)
    y = y[..., None] if one_output else y
    weights = weights[..., 0] if weights is not None and weights.ndim == x.ndim else weights

    # Each output needs its column of y and a few float64 rows of n; only one block of them is on the device.
    size = max(1, device_budget() // max(1, int(np.prod(lead)) * (8 * d + 32 * n)))
    blocks = [slice(at, at + size) for at in range(0, y.shape[-1], size)]
    whole = accept("y", y) if len(blocks) == 1 else None

    def problem(block: slice) -> Problem:
        return Problem(x, accept("y", y[..., block]) if whole is None else whole, weights)

    settings = Settings.of(x.dtype, y.dtype, bool(fit_intercept))
    errors = [_score(problem(block), ridges, split, settings) for block in blocks]
    errors, chosen = _choose(errors, ridges, per_output=bool(per_output), dtype=settings.dtype)
    solutions = [_refit(problem(block), chosen[..., block], settings) for block in blocks]
    return _gather(solutions, errors, chosen, one_output, split is not None)


@jax.jit(static_argnums=3)
def _score(problem: Problem, ridges: Any, folds: Folds | None, settings: Settings) -> Array:
    def errors(problem: Problem) -> Array:
        if folds is None:
            return leave_one_out_errors(problem, ridges, settings=settings)
        return fold_errors(problem, ridges, folds, settings=settings)

    return over_problems(errors, problem.x.ndim - 2)(checked(problem)[0])


@jax.jit(static_argnames=("per_output", "dtype"))
@sealed(NO_DERIVATIVE)
def _choose(machine: Machine, blocks: list[Any], ridges: Any, *, per_output: bool, dtype: Any) -> tuple[Array, Array]:
    errors = jnp.concatenate(restore(blocks, machine), -1)
    scores = errors.sum(-3)
    if not per_output:  # an invalid output has no say
        total = jnp.where(jnp.isnan(scores).all(-2, keepdims=True), 0, scores).sum(-1, keepdims=True)
        scores = jnp.broadcast_to(total, scores.shape)
    # An invalid candidate scores NaN, which argmin picks, and then the fit reports it.
    return errors.astype(dtype), ridges.astype(dtype)[scores.argmin(-2)]


@jax.jit(static_argnums=2)
def _refit(problem: Problem, ridge: Array, settings: Settings) -> Solution:
    return solve(checked(problem)[0]._replace(ridge=ridge), settings)


@jax.jit(static_argnums=(3, 4))
def _gather(blocks: list[Solution], errors: Array, chosen: Array, one_output: bool, has_folds: bool) -> RidgeCVFit:
    solution = jax.tree.map(lambda *parts: jnp.concatenate(parts, chosen.ndim - 1), *blocks)
    chosen, total, errors = (drop_outputs(values, -1, one_output) for values in (chosen, errors.sum(-3), errors))
    return RidgeCVFit._of(
        solution._replace(centre=blocks[0].centre),
        one_output,
        ridge=chosen,
        cv_errors=total,
        fold_errors=errors if has_folds else None,
    )
