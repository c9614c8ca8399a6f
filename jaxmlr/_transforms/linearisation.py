"""What a derivative keeps of a solve, and the one linear system that it solves with that; see `derivative.py`.

Derivatives are computed in the results' precision, whose range is narrow. So they describe the same problem in
other units, with weights and outputs of about one. The system is solved in the working precision.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.batching import vmap_sharing
from jaxmlr._jax.bits import Numbers, Packed
from jaxmlr._jax.dtypes import is_single, real_dtype
from jaxmlr._jax.linalg import one_if_zero, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.seal import restore, sealed, stow
from jaxmlr._moments.origin import samples_of
from jaxmlr._moments.scatter import Root
from jaxmlr._moments.source import is_wide, measure
from jaxmlr._solve.factor import Factor
from jaxmlr._solve.options import Options, Settings
from jaxmlr._solve.report import Solution, Solved, as_terms, narrow, report
from jaxmlr._solve.ridges import with_factors

_CONSTANT = "the linearisation is a constant to the derivative"


class Linearisation(NamedTuple):
    """One problem's solve, as its derivative needs it.

    Attributes:
        multiplier: (m, n) z, in these units.
        centre: (1|m, terms, n) the mean of x; None without an intercept.
        y_unit: (m,).
        weight_unit: (1|m,), stowed.
        x_unit: (1|m,) the scale by which G z is kept in range.
        is_settled: (m,) whether a ridge settles the dropped directions.
        interpolates: (m,) whether the samples are independent, so that no change in them can raise the rank.
        residual: (m, d) √w r in these units, if the solve held it with more digits than the results can give it.
        factor: (1|m, ...), stowed. None for several ridges, which may need several factors; those are made again.
    """

    multiplier: Array
    centre: Array | None
    y_unit: Array
    weight_unit: Array
    x_unit: Array
    is_settled: Array
    interpolates: Array
    residual: Array | None
    factor: Factor | None


def report_for_derivative(solved: Solved) -> tuple[Solution, Linearisation]:
    moments, factor, model, options = solved
    m, (x_norms, y_norms), count = len(model.coef), factor.norms, moments.sample_count
    root_weight = one_if_zero(zero_if_bad(jnp.sqrt(moments.weight)))
    weight_unit = one_if_zero(zero_if_bad(moments.weight / count))
    y_unit = one_if_zero(zero_if_bad(narrow(y_norms / root_weight, options.settings)))
    x_unit = jnp.sqrt(x_norms.max()) * jnp.sqrt(jnp.where(x_norms > 0, x_norms, jnp.inf).min() / weight_unit)
    x_unit = one_if_zero(zero_if_bad(narrow(x_unit, options.settings)))

    # Taking the factor's ridge out again must leave digits: six of float64's sixteen, or three of seven.
    can_lose_ridge = (1 / factor.gains(jnp.zeros(()))).min() > options.precision.working**0.4
    has_own_gains = factor.lengths is not None or not options.has_ridge
    interpolates = (
        (factor.rank >= moments.largest_rank(options.settings.fit_intercept)) & can_lose_ridge & has_own_gains
    )
    multiplier = _multiplier(factor, model.coef / y_unit[:, None], weight_unit, x_unit)
    return report(solved), Linearisation(
        zero_if_bad(narrow(multiplier, options.settings)),
        as_terms(moments.centre, options.settings) if options.settings.fit_intercept else None,
        y_unit,
        stow(weight_unit[None]),
        x_unit[None],
        jnp.broadcast_to(factor.is_settled_by(options.ridges), m),
        jnp.broadcast_to(interpolates, m),
        _residual(solved, y_unit * jnp.sqrt(weight_unit)),
        stow(_shared(factor)) if len(options.ridges) == 1 else None,
    )


def _residual(solved: Solved, unit: Array) -> Array | None:
    """Wide data leaves a residual that is far smaller than y, and the derivative divides it by the ridge."""
    scatter, settings = solved.moments.scatter, solved.options.settings
    if not (isinstance(scatter, Root) and is_single(settings.dtype)):
        return None
    if not is_wide(len(scatter.x), scatter.x.shape[1], settings.fit_intercept, solved.options.machine):
        return None
    return zero_if_bad(narrow((scatter.y.T - solved.model.coef @ scatter.x.T) / unit[:, None], settings))


def in_weight_units(values: Numbers, unit: Array, settings: Settings) -> Array:
    """Weights or ridges over the stowed `unit`, which may be beyond the results' range if they are too."""
    if isinstance(values, Packed):
        return _divide(values, unit, settings=settings)
    dtype = jnp.promote_types(values.dtype, real_dtype(settings.dtype))
    return (values.astype(dtype) / unit.astype(dtype)).astype(real_dtype(settings.dtype))


@sealed(_CONSTANT)
def _divide(machine: Machine, values: Numbers, unit: Array, *, settings: Settings) -> Array:
    return narrow(values.astype(machine.widest) / unit.astype(machine.widest), settings)


class Sides(NamedTuple):
    """Either side of the linear system: (2, m, n) for the slope and the span, or for a and z.

    Attributes:
        residual: (d, m) a change in the weighted residual, whose product with X is still to be added to the slope.
            That is left to the working type for wide data and under a ridge, where the inverse magnifies rounding by
            the spread of the columns' units, and by the reciprocal of the ridge.
    """

    conditions: Array
    residual: Array | None = None


@sealed(_CONSTANT)
def solve_conditions(
    machine: Machine,
    problem: Problem,
    linear: Linearisation,
    by_ridge: Array,
    sides: Sides,
    *,
    settings: Settings,
    transposed: bool,
) -> Sides:
    """The change in a and z that changes the slope and the span by `sides`, or the transpose of that map."""
    machine = machine._replace(sample_axes=settings.sample_axes)
    options = Options.of(problem.ridge, problem.rcond, settings, machine)
    linear, sides = restore((linear, sides), machine)

    def add_product(sides: Sides) -> Sides:
        if sides.residual is None:
            return sides
        product = sides.residual.T @ zero_if_bad(problem.x.astype(sides.residual.dtype)).conj()
        if linear.centre is not None:
            product -= sides.residual.sum(0)[:, None] * linear.centre.sum(1).conj()
        product = machine.add_shards(product)
        return sides._replace(conditions=sides.conditions + jnp.stack([product, jnp.zeros_like(product)]))

    def invert(sides: Sides) -> Sides:
        rows = _changes_of_rows(problem, linear, by_ridge, sides.conditions.swapaxes(0, 1), options, transposed)
        return sides._replace(conditions=rows.swapaxes(0, 1))

    solution = jax.linear_transpose(add_product, sides)(invert(sides))[0] if transposed else invert(add_product(sides))
    return jax.tree.map(lambda leaf: narrow(leaf, settings), solution)


def _changes_of_rows(
    problem: Problem, linear: Linearisation, by_ridge: Array, sides: Array, options: Options, transposed: bool
) -> Array:
    """(m, 2, n) `_change_of_row`, or its transpose, for each row with the factor that serves it."""
    settings, machine = options.settings, options.machine

    def of_row(factor: Factor, ridge: Array, units: tuple[Array, Array], by_ridge: Array, sides: Array) -> Array:
        change = functools.partial(_change_of_row, factor, ridge, *units, by_ridge)
        return jax.linear_transpose(change, sides)(sides)[0] if transposed else change(sides)

    def of_rows(factors: Factor, options: Options) -> Array:
        # An invalid output's factor must not reach the gradient that it shares with the others.
        factors = jax.tree.map(lambda a: a if a.dtype == bool else zero_if_bad(a), factors)
        units = linear.weight_unit, linear.x_unit
        return vmap_sharing(of_row, len(by_ridge), factors, options.ridges, units, by_ridge, sides)

    if linear.factor is not None:
        return of_rows(linear.factor, options)
    x_alone = problem._replace(y=jnp.zeros((problem.x.shape[0], 1), settings.dtype))
    source = measure(samples_of(x_alone, settings.fit_intercept, machine), machine)
    return with_factors(source, options, lambda factor, options: of_rows(_shared(factor), options))


def _shared(factor: Factor) -> Factor:
    """What concerns x alone, with a first axis of length 1."""
    return jax.tree.map(lambda leaf: leaf[None], factor._replace(targets=None, norms=None))  # type: ignore[arg-type]


def _change_of_row(
    factor: Factor, ridge: Array, weight_unit: Array, x_unit: Array, by_ridge: Array, sides: Array
) -> Array:
    slope, span = sides
    inside = factor.invert(slope * weight_unit, ridge)
    outside = factor.outside(jnp.where(by_ridge, slope * (weight_unit / jnp.where(by_ridge, ridge, 1)), span))
    return jnp.stack(
        [inside + outside, jnp.where(by_ridge, 0, _multiplier(factor, inside - span, weight_unit, x_unit))]
    )


def _multiplier(factor: Factor, coef: Array, weight_unit: Array, x_unit: Array) -> Array:
    """z with G z = coef, in the scaled units; zero where there is no null space to follow."""
    follows = factor.is_smallest & (factor.rank < len(factor.identified))
    gains = zero_if_bad(factor.gains(jnp.zeros(())))  # not finite only if the ridge decides, and then unused
    scale = jnp.where(follows, x_unit * jnp.sqrt(weight_unit), 0)
    return factor.columns.times(gains * factor.columns.adjoint_times(coef * scale)) * scale
