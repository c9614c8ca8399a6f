"""From coefficients to a Model: correct them on the true residual where that is needed, and find their error."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.batching import in_any_problem, keep_or_redo, select
from jaxmlr._jax.linalg import one_if_zero, squares, sum_lines, zero_if_bad
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import GRAM_ROUNDINGS, Gram, Norms, Residuals
from jaxmlr._moments.source import Source, TallSource, WideSource
from jaxmlr._solve.factor import Factor, FactoredSource
from jaxmlr._solve.options import Goal, Options

_MOST_STEPS = 4  # each gains two digits or more, even at the limit of the rank test


class Model(NamedTuple):
    """The rows of A in the working type.

    Attributes:
        coef: (m, n).
        bias: (m,) the mean prediction less the mean of y.
        residual_norm: (m,) the root of E_LR, which stays in range where its square would not.
        term_size: (m,) the length of the terms that cancel in the residual, with which all rounding scales.
    """

    coef: Array
    bias: Array
    residual_norm: Array
    term_size: Array


def refine(source: Source, factor: Factor, coef: Array, options: Options) -> Model:
    """The Model of `coef`, corrected on the true residual if the normal equations have lost digits that are wanted."""
    moments, settings, precision = source.moments, options.settings, options.precision
    if always_corrects(source, options):
        return _corrected(source, factor, coef, options)
    if isinstance(source, FactoredSource):
        model, stands = _projected(source, factor, coef, options)
    else:
        model = evaluate(moments, factor.norms, coef)
        stands = _survives_subtraction(model, options)
    # For single-precision data, the noise of the sums is within the rounding of the predictions.
    is_content = settings.all_single and settings.goal is not Goal.STANDARD_ERRORS and not precision.refines
    if is_content or not isinstance(source, TallSource | FactoredSource):
        return model
    stands |= ~moments.valid_outputs(factor.norms)
    return keep_or_redo(stands, model, lambda: _corrected(source, factor, coef, options))


def always_corrects(source: Source, options: Options) -> bool:
    """A kernel loses digits that only single precision can spare, as does a projection that could not be polished."""
    if isinstance(source, FactoredSource):
        return source.overlaps is not None and not options.precision.gram_suffices
    return options.precision.refines or (isinstance(source, WideSource) and not options.precision.gram_suffices)


def _survives_subtraction(model: Model, options: Options) -> Array:
    """(m,) whether an error that was found from the sums has the four digits to which a standard error is printed."""
    return model.residual_norm >= (1e4 * GRAM_ROUNDINGS * options.precision.working) ** 0.5 * model.term_size


def _projected(source: FactoredSource, factor: Factor, coef: Array, options: Options) -> tuple[Model, Array]:
    """The Model of `coef` as a mix of the columns of X F, and (m,) whether that is as accurate as QR."""
    moments, norms, unit, precision = source.moments, factor.norms, unit_of_y(factor.norms), options.precision
    targets, total = factor.targets / unit, (norms.y / unit) ** 2
    mix = factor.gains(options.ridges) * targets.T
    if source.overlaps is None:  # with the ridge's own terms, the columns are orthonormal
        penalty = squares(jnp.sqrt(factor.ridge) * coef / unit[:, None]).sum(1) if options.has_ridge else 0
        errors = total - squares(targets).sum(0) - penalty
        residuals = Residuals(jnp.zeros_like(mix), errors, GRAM_ROUNDINGS * precision.working)
    else:
        residuals = Gram(source.overlaps, targets, total).residuals(mix, jnp.ones_like(unit))
    model = _model(moments, norms, coef, residuals)
    interpolates = (options.ridges == 0) & (factor.rank >= moments.largest_rank(options.settings.fit_intercept))
    exact = residuals._replace(squares=jnp.zeros_like(unit), noise=precision.working**2)
    model = select(interpolates, _model(moments, norms, coef, exact), model)
    if not precision.refines:
        return model, interpolates | _survives_subtraction(model, options)
    # With no digits to spare, subtraction is as good as the residuals only if it cancels little.
    is_loose = interpolates | ~(model.residual_norm < model.term_size / 16)
    model = keep_or_redo(is_loose, model, lambda: _model(moments, norms, coef, source.residuals(coef, unit, False)))
    # A column of X F is rounded in proportion to that column of F, and QR's rounding is a few times that of the terms.
    entries = _in_unit_columns(factor)
    terms, inflation = squares(mix) @ entries.sum(0), entries.sum(1).max()
    stands = (terms <= (3 * model.term_size / unit) ** 2) & (inflation < precision.largest_condition)
    return model, stands & ~_needs_exact_slope(moments, factor, coef / unit[:, None], inflation, options.ridges)


def _in_unit_columns(factor: Factor) -> Array:
    """The squares of F for columns of length one. Their largest sum along a line is κ², to within a factor of n."""
    return squares(factor.norms.x[:, None] * factor.columns.mix)


def _corrected(source: Source, factor: Factor, coef: Array, options: Options) -> Model:
    """Newton's method. One step is enough, unless it removes most of the error and may have left more to remove."""
    unit, ridges, eps = unit_of_y(factor.norms), options.ridges, options.precision.working
    inflation: Array | float = 0.0
    exactly: Array | bool = False
    if options.precision.refines and factor.columns.samples is None:
        inflation = _in_unit_columns(factor).sum(1).max()
        exactly = _needs_exact_slope(source.moments, factor, coef / unit[:, None], inflation, ridges)

    def advance(state: tuple[Model, Array, Array]) -> tuple[Model, Array, Array]:
        model, unfinished, count = state
        residuals, scaled = source.residuals(model.coef, unit, exactly), model.coef / unit[:, None]
        step, downhill = newton_step(factor, residuals, scaled, ridges)
        # The penalised error falls by `gain`, and the error itself also by what the penalty rises.
        gain, penalty = ((step.conj() * v).real.sum(1) for v in (downhill, ridges[:, None] * (2 * scaled + step)))
        residuals = residuals._replace(squares=residuals.squares - gain - penalty)
        new = _model(source.moments, factor.norms, model.coef + unit[:, None] * step, residuals)
        # A step is right to a fifth of the digits or more, so one this near the rounding leaves only rounding.
        above_rounding = gain > eps**1.8 * (new.term_size / unit) ** 2
        # It leaves a few κ ε of itself, where QR leaves a fraction of κ ε of the terms; 32 is a margin for both.
        leaves_more = (gain > residuals.squares) | (32**2 * gain * inflation > (new.term_size / unit) ** 2)
        is_worth_more = leaves_more | isinstance(source, WideSource)  # whose steps cost little
        return select(unfinished, new, model), unfinished & above_rounding & is_worth_more, count + 1

    def goes_on(state: tuple[Model, Array, Array]) -> Array:
        return (state[2] < _MOST_STEPS) & in_any_problem(state[1])

    start = Model(coef, jnp.zeros_like(coef[:, 0]), jnp.zeros_like(unit), jnp.zeros_like(unit))
    return lax.while_loop(goes_on, advance, (start, jnp.ones(len(coef), bool), jnp.int32(0)))[0]


def _needs_exact_slope(moments: Moments, factor: Factor, coef: Array, inflation: Array, ridges: Array) -> Array:
    """Whether plain sums of the residuals could cost `coef`, in y's unit, more than the ε κ |a| that QR loses.

    A step magnifies their rounding to ε κ² |r| / √d, times up to 25 where residuals share a sign for long runs.
    """
    explained = (factor.gains(ridges) * squares(factor.targets / unit_of_y(factor.norms)).T).sum(1)
    loss = 64**2 * inflation * jnp.abs(1 - explained) / moments.sample_count
    size = jnp.minimum(squares(coef * factor.norms.x).sum(1), 1)  # QR often spares terms that only cancel
    return ((loss > size) & (factor.norms.y > 0)).any()


def newton_step(factor: Factor, residuals: Residuals, coef: Array, ridges: Array) -> tuple[Array, Array]:
    """The step to the minimum, and half the downhill gradient, for `coef` in the residuals' unit."""
    downhill = residuals.slope - ridges[:, None] * coef
    return factor.invert(downhill, ridges), downhill


def evaluate(moments: Moments, norms: Norms, coef: Array, bias: Array | None = None) -> Model:
    """The Model of `coef` as it is, from the moments alone. Without a `bias`, it has the best intercept."""
    unit = unit_of_y(norms)
    residuals = moments.scatter.residuals(coef, unit)
    if bias is not None:
        errors = residuals.squares + moments.weight * squares(bias / unit)
        residuals = residuals._replace(squares=errors, mean=bias / unit)
    return _model(moments, norms, coef, residuals)


def unit_of_y(norms: Norms) -> Array:
    """(m,) a unit in which each output's squares stay in range."""
    return one_if_zero(zero_if_bad(norms.y))


def _model(moments: Moments, norms: Norms, coef: Array, residuals: Residuals) -> Model:
    """The Model with these residuals. Its error is never below the noise of its own computation."""
    sizes, unit = moments.as_multiplied(norms), unit_of_y(norms)
    terms = (sizes.y / unit) ** 2 + sum_lines(squares(coef / unit[:, None] * sizes.x).T)
    errors = jnp.maximum(residuals.squares, residuals.noise * terms)
    return Model(coef, (unit * residuals.mean).astype(coef.dtype), unit * jnp.sqrt(errors), unit * jnp.sqrt(terms))
