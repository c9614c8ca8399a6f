"""Exact leave-one-out. Leaving out sample i turns its residual r_i into r_i / (1 - h_i), with h_i its leverage.

So one factor scores all the samples, except those whose leverage is so near 1 that the ratio is rounding over
rounding. Leverages add up to n + 1 at most, so those are few, and they are really left out, one at a time.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends.samples import read_weights
from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.batching import in_any_problem, keep_or_redo
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.linalg import one_if_zero, squares
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.seal import sealed, stow
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.origin import samples_of
from jaxmlr._moments.source import is_wide, measure
from jaxmlr._ridge_cv.scoring import NO_DERIVATIVE, Scorer, Scores
from jaxmlr._solve.factor import Columns, Factor
from jaxmlr._solve.options import Effort, Options, Settings
from jaxmlr._solve.ridges import with_factors

Tally = tuple[Array, Array]  # the errors (ridges, m), and the samples (ridges, d) that they do not yet include


@sealed(NO_DERIVATIVE)
def leave_one_out_scores(
    machine: Machine, problem: Problem, ridges: Numbers, *, settings: Settings, effort: Effort
) -> Scores:
    """The Scores of one fold that holds every sample, stowed."""
    (d, n), candidates = problem.x.shape, ridges.astype(machine.widest)
    wide = is_wide(d, n, settings.fit_intercept, machine)
    # One more candidate, which is not scored, makes the factor spectral, and for wide data free of any ridge.
    options = Options.of(jnp.append(candidates, 0 if wide else candidates[0]), None, settings, machine)
    scorer = Scorer.of(problem, jnp.arange(d, dtype=jnp.int32), options._replace(effort=effort))
    errors = _all_by_leverage(scorer) if effort is Effort.FAST else _really_leaving_some_out(scorer)
    return stow(Scores(errors[None, :-1], scorer.unit))


def _all_by_leverage(scorer: Scorer) -> Array:
    """NaN for a ridge under which some sample's leverage will not do."""
    options = scorer.options
    source = measure(samples_of(scorer.problem, options.settings.fit_intercept, options.machine), options.machine)
    errors, pending = with_factors(source, options, lambda factor, _: _by_leverage(scorer, source.moments, factor))
    return jnp.where(pending.any(1, keepdims=True), jnp.nan, errors)


def _really_leaving_some_out(scorer: Scorer) -> Array:
    problem, options, (d, m) = scorer.problem, scorer.options, scorer.problem.y.shape
    settings, machine = options.settings, options.machine

    def score(state: tuple[Array, Tally]) -> tuple[Array, Tally]:
        """First all the samples by their leverages, and then each that is left over. The two share their code."""
        is_first, (errors, pending) = state
        sample = pending.any(0).argmax().astype(jnp.int32)
        stays = (is_first | (scorer.indices != sample))[:, None]
        weights = stays if problem.weights is None else jnp.where(stays, read_weights(problem.weights, machine), 0)
        source = measure(samples_of(problem._replace(weights=weights), settings.fit_intercept, machine), machine)

        def tally(factor: Factor, _: Options) -> Tally:
            def left_out() -> Tally:
                own = scorer.held_out_errors(jnp.stack([sample, 1]), 1, source.moments, factor)
                return errors + jnp.where(pending[:, sample, None], own, 0), pending.at[:, sample].set(False)

            return lax.cond(is_first, lambda: _by_leverage(scorer, source.moments, factor), left_out)

        errors, pending = with_factors(source, options, tally)
        return jnp.zeros((), bool), (errors, pending.at[-1].set(False))

    count = len(options.ridges)
    start = jnp.ones((), bool), (jnp.zeros((count, m), machine.widest), jnp.zeros((count, d), bool))
    _, (errors, _) = lax.while_loop(lambda state: state[0] | in_any_problem(state[1][1]), score, start)
    return errors


def _by_leverage(scorer: Scorer, moments: Moments, factor: Factor) -> Tally:
    """Both r and 1 - h are what the factor's own ridge leaves, plus what a larger one gives up, which is exact."""
    options, d = scorer.options, len(scorer.indices)
    everything, size = jnp.array([0, d], jnp.int32), scorer.block_sizes(d, factor)[0]
    if factor.columns.samples is None:
        # The normal equations make X F orthonormal to ε κ², and a leverage needs that to a thousand roundings.
        condition = squares(moments.as_multiplied(factor.norms).x[:, None] * factor.columns.mix).sum()
        factor = keep_or_redo(~(condition > 1e3), factor, lambda: _polished(scorer, moments, factor, size))
    assert factor.lengths is not None
    relative = squares(factor.lengths / one_if_zero(factor.lengths.max())) * factor.gains(options.ridges)
    given_up = (options.ridges - factor.ridge)[:, None] * factor.lengths * factor.lengths * factor.gains(options.ridges)
    # If every sample can be fitted exactly, nothing is left, and the ridge cancels from the ratio, even if it is zero.
    interpolates = (factor.ridge == 0) & (factor.rank >= moments.largest_rank(options.settings.fit_intercept))
    given_up = jnp.where(interpolates, relative / one_if_zero(relative.max(1, keepdims=True)), given_up)

    def add(tally: Tally, remaining: Array) -> Tally:
        x, y, weights = scorer.centred(remaining, size, moments)
        design = factor.columns.adjoint_times(x)
        of_intercept = options.settings.fit_intercept * weights / one_if_zero(moments.weight)
        complement = (
            jnp.where(interpolates, 0, 1 - of_intercept - squares(design).sum(1)) + given_up @ squares(design).T
        )
        left = (y - design @ (factor.targets / scorer.unit)) * ~interpolates
        # 1 - h is right to about a thousand roundings, so this leaves a sample's residual five digits.
        unreliable = complement < options.precision.working**0.5
        design = design.astype(options.settings.dtype)  # no sample in the fit is long enough to cancel
        errors = scorer.sum_squares(left, design, -given_up, factor, jnp.where(unreliable, 0, 1 / complement))
        where = remaining[0] + jnp.arange(size)
        return tally[0] + errors, tally[1].at[:, where].set(unreliable & (weights > 0), mode="drop")

    start = scorer.no_errors(moments, factor), jnp.zeros((len(options.ridges), d), bool)
    return scorer.reduce_run(add, start, everything, size)


def _polished(scorer: Scorer, moments: Moments, factor: Factor, size: int) -> Factor:
    """The factor, corrected by a second pass for how far Fᴴ (G + ridge) F is from the identity."""
    columns = factor.columns.mix

    def add(sums: tuple[Array, Array], remaining: Array) -> tuple[Array, Array]:
        x, y, _ = scorer.centred(remaining, size, moments)
        design = x @ columns
        return sums[0] + design.T @ design, sums[1] + design.T @ y

    start = jnp.zeros_like(columns), jnp.zeros_like(factor.targets)
    overlaps, targets = scorer.reduce_run(add, start, jnp.array([0, len(scorer.indices)], jnp.int32), size)
    correction = factor.correction(overlaps)
    return factor._replace(columns=Columns(columns @ correction), targets=correction @ targets * scorer.unit)
