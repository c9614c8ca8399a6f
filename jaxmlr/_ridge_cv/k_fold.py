"""Held-out errors of each fold, from one factor of its training set."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.samples import counted, read
from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.blocks import Index
from jaxmlr._jax.linalg import qr, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.seal import sealed, stow
from jaxmlr._moments.measure import gram_moments, triangle_moments
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.origin import samples_of
from jaxmlr._moments.source import Source, is_wide, measure
from jaxmlr._ridge_cv.all_at_once import held_out_errors
from jaxmlr._ridge_cv.folds import Folds
from jaxmlr._ridge_cv.scoring import NO_DERIVATIVE, Scorer, Scores
from jaxmlr._solve.factor import Factor, FactoredSource
from jaxmlr._solve.factorize import factorize
from jaxmlr._solve.options import Effort, Options, Settings
from jaxmlr._solve.projection import Projector
from jaxmlr._solve.rank import USUAL_ROUNDINGS
from jaxmlr._solve.ridges import for_every_ridge, with_factors

T = TypeVar("T")


@sealed(NO_DERIVATIVE)
def fold_scores(
    machine: Machine, problem: Problem, ridges: Numbers, folds: Folds, *, settings: Settings, effort: Effort
) -> Scores:
    """The Scores, stowed."""
    # Rotated inputs hide which columns are noise, so the careful factorisation never gets them.
    if effort is Effort.FAST and plan.rotates_inputs(*problem.x.shape):
        problem = _in_d_inputs(problem, ridges.astype(machine.widest), settings.fit_intercept, machine)
        settings = settings._replace(x_is_single=bool(settings.x_is_single))
    options = Options.of(ridges, None, settings, machine)._replace(effort=effort)
    scorer, count = Scorer.of(problem, folds.indices, options), len(folds.test)

    def score(fold: Array, source: Source) -> Array:
        def errors(factor: Factor, _: Options) -> Array:
            return held_out_errors(scorer, folds.test[fold], folds.usual_test, source.moments, factor)

        return with_factors(source, options, errors)

    def score_moments(fold: Array, moments: Moments) -> Array:
        return score(fold, _TrainingSource(moments, scorer, folds.train[fold], folds.longest_train))

    def score_alone(fold: Array) -> Array:
        if wide:
            return score(fold, measure(_training_samples(scorer, folds, fold), machine))
        return score_moments(fold, _moments_of(scorer, folds.train[fold], folds.longest_train, gram_moments))

    (_, n), (_, m) = problem.x.shape, problem.y.shape
    wide = is_wide(folds.longest_train, n, settings.fit_intercept, machine)
    if plan.projects_folds(count, folds.longest_train, n, m, machine):
        errors = _by_projection(scorer, folds)
    elif wide or not folds.is_partition:
        errors = lax.map(score_alone, jnp.arange(count))
    else:
        errors = _by_merging(score_moments, scorer, folds)
    return stow(Scores(errors, scorer.unit))


def _in_d_inputs(problem: Problem, ridges: Array, centred: bool, machine: Machine) -> Problem:
    """The same samples in a basis of their span, in which every ridge predicts as it did; NaN where it might not."""
    u, _, weights = read(samples := samples_of(problem, centred, machine), machine)
    u = counted(u, weights)
    is_bad, u = ~jnp.isfinite(u).all(1, keepdims=True), zero_if_bad(u)
    if samples.x_origin is not None:  # with no ridge, the rounding of a large offset counts as noise
        is_bad |= (ridges == 0).any() & (jnp.abs(samples.x_origin).max() > USUAL_ROUNDINGS * jnp.abs(u).max())
    largest_first = jnp.argsort(-jnp.abs(u).max(0))  # so that small inputs keep their digits
    return problem._replace(x=jnp.where(is_bad, jnp.nan, qr(u.T[largest_first])[1].T))


def _by_merging(score: Callable[[Array, Moments], Array], scorer: Scorer, folds: Folds) -> Array:
    """Each training set is the other folds, so their moments are merged, and the samples are read once or twice."""
    count = len(folds.test)
    size = plan.folds_per_group(count)
    groups = jnp.arange(-(-count // size) * size).reshape(-1, size)  # those past the last fold are empty

    def test_moments(first: Array, last: Array, usual: int) -> Moments:
        start, (last_start, last_length) = folds.test[first, 0], folds.test[jnp.minimum(last, count - 1)]
        length = jnp.where(first < count, last_start + last_length - start, 0)
        return _moments_of(scorer, jnp.stack([start, length]), usual, gram_moments)

    def score_group(group: Array, outside: Moments | None) -> Array:
        own = lax.map(lambda fold: test_moments(fold, fold, folds.usual_test), group)
        return _leave_each_out(score, group, own, outside)

    if len(groups) == 1:
        return score_group(groups[0], None)
    own = lax.map(lambda group: test_moments(group[0], group[-1], size * folds.usual_test), groups)
    errors = _leave_each_out(score_group, groups, own, None)
    return errors.reshape(-1, *errors.shape[2:])[:count]


def _by_projection(scorer: Scorer, folds: Folds) -> Array:
    """For many outputs. All the folds are factored first, because LAPACK's threads slow down whatever follows it."""

    def score(fold: Array, factor: Factor) -> Array:
        def targets(_: Index, block: FactoredSource) -> tuple[Array, ...]:
            return block.moments.y_origin, block.moments.y_mean, block.factor.targets.T, block.factor.norms.y

        projector = Projector(_training_samples(scorer, folds, fold), scorer.options)
        y_origin, y_mean, by_output, y_norms = projector.map_outputs(factor, targets)
        moments = projector.moments._replace(y_origin=y_origin, y_mean=y_mean)
        factor = factor._replace(targets=by_output.T, norms=factor.norms._replace(y=y_norms))
        return held_out_errors(scorer, folds.test[fold], folds.usual_test, moments, factor)

    def solve(options: Options) -> tuple[Array, Factor]:
        def factor_of(fold: Array) -> Factor:
            return factorize(Projector(_training_samples(scorer, folds, fold), options).source, options)

        every = jnp.arange(len(folds.test))
        factors = lax.map(factor_of, every)
        errors = lax.map(lambda pair: score(*pair), (every, factors))
        return errors.swapaxes(0, 1), factors._replace(
            ridge=factors.ridge[0], largest_ridge=factors.largest_ridge.min()
        )

    return for_every_ridge(solve, scorer.options.with_inverse()).swapaxes(0, 1)


def _training_samples(scorer: Scorer, folds: Folds, fold: Array) -> Samples:
    training = scorer.gather(folds.train[fold], folds.longest_train)
    return samples_of(training, scorer.options.settings.fit_intercept, scorer.options.machine)


class _TrainingSource(Source):
    """The normal equations of a run of samples."""

    def __init__(self, moments: Moments, scorer: Scorer, run: Array, usual: int) -> None:
        self.moments, self.scorer, self.run, self.usual = moments, scorer, run, usual

    def remeasured_by_qr(self) -> Moments:
        return _moments_of(self.scorer, self.run, self.usual, triangle_moments)

    def magnitudes(self) -> Array:
        return self.scorer.magnitudes


def _moments_of(scorer: Scorer, run: Array, usual: int, form: Callable[[Samples, Machine], Moments]) -> Moments:
    machine, centred = scorer.options.machine, scorer.options.settings.fit_intercept
    size = plan.samples_per_gather(usual, scorer.problem.x.shape[1], scorer.problem.y.shape[1], machine)
    block = jax.jit(
        lambda remaining: form(samples_of(scorer.gather(remaining, size), centred, machine), machine), inline=True
    )
    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, run))
    return scorer.reduce_run(lambda total, remaining: total.merge(block(remaining)), empty, run, size)


def _leave_each_out(use: Callable[[Array, Moments], T], parts: Array, own: Moments, outside: Moments | None) -> T:
    """`use(part, moments of all else)` for each part. Those before are added to those after; none is subtracted."""
    empty = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), own)
    _, after = lax.scan(lambda total, part: (total.merge(part), total), empty, own, reverse=True)

    def step(before: Moments, item: tuple[Array, Moments, Moments]) -> tuple[Moments, T]:
        part, own, after = item
        return before.merge(own), use(part, before.merge(after))

    return lax.scan(step, empty if outside is None else outside, (parts, own, after))[1]
