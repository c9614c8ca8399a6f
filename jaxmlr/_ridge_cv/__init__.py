"""Choosing the ridge by cross-validation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._backends import plan
from jaxmlr._fit import solve_rows
from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.frames import check_indexes
from jaxmlr._inputs.problem import Data, Problem, checked, drop_outputs, read_data, require_real, require_shared_weights
from jaxmlr._jax.batching import over_problems
from jaxmlr._jax.bits import Numbers, to_host
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.programs import eager_program, is_eager_on_host, program
from jaxmlr._jax.seal import restore, sealed
from jaxmlr._results import Fit
from jaxmlr._ridge_cv.folds import Folds, make_folds
from jaxmlr._ridge_cv.k_fold import fold_scores
from jaxmlr._ridge_cv.leave_one_out import leave_one_out_scores
from jaxmlr._ridge_cv.scoring import NO_DERIVATIVE, Scores
from jaxmlr._solve.options import Effort, Goal, Settings
from jaxmlr._solve.report import Solution
from jaxmlr._transforms.derivative import differentiable
from jaxmlr._transforms.entry import solve_data
from jaxmlr._transforms.in_place import reads_in_place
from jaxmlr._transforms.stream import in_a_usual_length


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class RidgeCVFit(Fit):
    """The Fit on all samples, with each output's ridge chosen by cross-validation.

    Attributes:
        ridge: (..., m) the chosen ridges.
        cv_errors: (..., ridges, m) the weighted held-out squared error, summed over the folds.
        fold_errors: (..., folds, ridges, m) the same for each fold; None for leave-one-out.

    Example:
        >>> jaxmlr.fit_ridge_cv([[1], [1]], [2, 2], [0, 1], folds=2).fold_errors.round(3).tolist()
        [[0.0, 1.0], [0.0, 1.0]]
    """

    __module__ = "jaxmlr"

    ridge: Array
    cv_errors: Array
    fold_errors: Array | None


def fit_ridge_cv(
    x: ArrayLike,
    y: ArrayLike,
    ridges: ArrayLike,
    *,
    folds: int | str | ArrayLike | Iterable[tuple[ArrayLike, ArrayLike]] = 5,
    fit_intercept: bool = False,
    weights: ArrayLike | None = None,
    per_output: bool = True,
) -> RidgeCVFit:
    """Find the ridge with the least squared error on held-out samples, and fit all the samples with it.

    One factorisation of a fold serves all the ridges and outputs.

    Args:
        x, y, fit_intercept: as for `fit`, but real. The intercept is fitted again within each fold.
        ridges: (ridges,) the candidates. Ties go to the first.
        folds: a number of contiguous folds; an array (d,) that labels each sample's fold; (train, test) pairs
            of sample indices; or "loo" for exact leave-one-out.
        weights: (..., d), used both to fit and to score.
        per_output: whether each output gets its own ridge, or all get the one with the least total error.

    Returns:
        A `RidgeCVFit`, which is not differentiable. Its statuses are those of `fit` with the chosen ridges; an
        invalid candidate makes them INVALID_INPUT.

    Example:
        >>> x, y = [[1], [2], [3], [4]], [[2, 1], [4, -1], [6, 1], [8, -1]]  # all signal, and all noise
        >>> jaxmlr.fit_ridge_cv(x, y, [0, 100], folds="loo").ridge.tolist()
        [0.0, 100.0]
    """
    data, candidates = read_data(x, y, weights), accept("ridges", ridges)
    check_indexes(x=x, folds=folds)
    require_real("fit_ridge_cv", x=data.x, y=data.y, ridges=candidates)
    shapes, one_output = data.check()
    require_shared_weights("fit_ridge_cv", shapes)
    if candidates.ndim != 1 or candidates.shape[0] == 0:
        raise ValueError(f"ridges has shape {candidates.shape}; it must be a list of at least one candidate.")
    (*lead, d, n), m = data.x.shape, shapes.y.shape[-1]
    split, settings = make_folds(folds, d), Settings.of(data, fit_intercept)

    # Only one block of the outputs is on the device at a time.
    size = plan.outputs_per_validation(math.prod(lead), d, n, 1 if split is None else len(split.test))
    blocks = [slice(at, at + size) for at in range(0, m, size)]
    data = data._replace(weights=None if data.weights is None else data.weights.reshape(*lead, d))

    def part(block: slice) -> Data:
        return data if len(blocks) == 1 else data._replace(y=data.y[..., block])

    scores = [_scores(part(block), candidates, split, settings) for block in blocks]
    errors, best = _choose(scores, per_output=bool(per_output), dtype=settings.dtype)
    bests = [best[..., block] if per_output and len(blocks) > 1 else best for block in blocks]
    solutions = [_refitted(part(block), candidates, own, settings) for block, own in zip(blocks, bests, strict=True)]
    result = _gather(solutions, errors, candidates, best, one_output=one_output, has_folds=split is not None)
    return result._finished(data.labels)


def _scores(data: Data, ridges: Numbers, folds: Folds | None, settings: Settings) -> Scores:
    settings = settings._replace(goal=Goal.SCORES, uses_inverse=folds is None)
    if not is_eager_on_host(*data[:3], ridges):
        return _score(data.problem(), ridges, folds, settings=settings, effort=Effort.AS_NEEDED)
    # Compiling is most of what such a call costs. So small data is padded, and care waits until a NaN asks for it.
    (d, n), elements = data.x.shape[-2:], data.x.size + data.y.size * ridges.shape[0]
    if data.x.ndim == 2 and n < (d if folds is None else folds.longest_train) and plan.is_worth_padding(elements, d):
        problem = in_a_usual_length(data)
        folds = folds and folds.in_a_usual_length(problem.x.shape[0])
    else:
        problem = data.problem()
    scores = _score_eagerly(problem, ridges, folds, settings=settings, effort=Effort.FAST)
    if np.isnan(to_host(scores.errors)).any():
        return _score(problem, ridges, folds, settings=settings, effort=Effort.AS_NEEDED)
    return scores


def _score_problems(
    problem: Problem, ridges: Numbers, folds: Folds | None, *, settings: Settings, effort: Effort
) -> Scores:
    def scores(problem: Problem) -> Scores:
        if folds is None:
            return leave_one_out_scores(problem, ridges, settings=settings, effort=effort)
        return fold_scores(problem, ridges, folds, settings=settings, effort=effort)

    return over_problems(scores, problem.x.ndim - 2)(checked(problem)[0])


_score, _score_eagerly = program(_score_problems), eager_program(_score_problems)


@program
def _choose(blocks: list[Scores], *, per_output: bool, dtype: np.dtype) -> tuple[Array, Array]:
    return _least_errors(blocks, per_output=per_output, dtype=dtype)


@sealed(NO_DERIVATIVE)
def _least_errors(machine: Machine, blocks: list[Scores], *, per_output: bool, dtype: np.dtype) -> tuple[Array, Array]:
    """The errors (..., folds, ridges, m), and the index (..., 1|m) of the best ridge."""
    errors, unit = jax.tree.map(lambda *parts: jnp.concatenate(parts, -1), *restore(blocks, machine))
    totals, unit = errors.sum(-3), unit[..., None, :]
    if not per_output:  # an invalid or constant output has no say
        has_say = (totals != 0).any(-2, keepdims=True) & ~jnp.isnan(totals).all(-2, keepdims=True)
        weighed = totals * (unit / jnp.where(has_say, unit, 0).max(-1, keepdims=True)) ** 2
        totals = jnp.where(has_say, weighed, 0).sum(-1, keepdims=True)
    # An invalid candidate scores NaN, which argmin picks, and then the fit reports it.
    return (errors * unit[..., None, :] * unit[..., None, :]).astype(dtype), totals.argmin(-2).astype(jnp.int32)


def _refitted(data: Data, ridges: Numbers, best: Array, settings: Settings) -> Solution:
    if not reads_in_place(data, settings, ridges):
        return _refit(data.problem(), ridges, best, settings=settings)
    return solve_data(solve_rows, _unfinished, data, settings, to_host(ridges)[np.asarray(best)].squeeze())


def _unfinished(solution: Solution, one_output: bool) -> Solution:
    return solution


@program
def _refit(problem: Problem, ridges: Numbers, best: Array, *, settings: Settings) -> Solution:
    return differentiable(solve_rows, settings, checked(problem)[0]._replace(ridge=ridges[best]))


@program
def _gather(
    blocks: list[Solution], errors: Array, ridges: Numbers, best: Array, *, one_output: bool, has_folds: bool
) -> RidgeCVFit:
    rows = jax.tree.map(lambda *parts: jnp.concatenate(parts, best.ndim - 1), *(block.rows for block in blocks))
    chosen = jnp.broadcast_to(ridges[best].astype(errors.dtype), rows.error.shape)
    chosen, total, errors = (drop_outputs(values, -1, one_output) for values in (chosen, errors.sum(-3), errors))
    fields = {"ridge": chosen, "cv_errors": total, "fold_errors": errors if has_folds else None}
    return RidgeCVFit._of(blocks[0]._replace(rows=rows), one_output, rows.error.sum(-1), **fields)
