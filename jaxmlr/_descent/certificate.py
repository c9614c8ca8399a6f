"""Judging where a descent has stopped. A small gradient proves little in a narrow valley, so this factors x."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._descent.landscape import Landscape
from jaxmlr._jax.batching import select
from jaxmlr._jax.machine import Machine
from jaxmlr._solve.factor import Factor
from jaxmlr._solve.options import Options, Settings
from jaxmlr._solve.refine import evaluate, newton_step, unit_of_y
from jaxmlr._solve.report import Solution, Solved, Status, report
from jaxmlr._solve.ridges import with_factors


class Tolerance(NamedTuple):
    """How near the minimum is near enough.

    Attributes:
        of_point: the distance from it, over the length of the point.
        of_predictions: the distance of the predictions from the best, over the length of the terms in them.
    """

    of_point: Array | float
    of_predictions: Array | float


def certify(
    landscape: Landscape,
    coef: Array,
    intercept: Array | None,
    is_flat: Array,
    tolerance: Tolerance,
    settings: Settings,
    machine: Machine,
) -> tuple[Solution, Array]:
    """The Solution at this point, and (m,) how many times too far from the minimum it is.

    A point that passes loses its part in the dropped directions, on which the error does not depend.
    An intercept of None stands for the best one. `is_flat` (m,) marks the rows whose gradient is all rounding.
    """
    moments, norms, _, ridges, valid = landscape
    options = Options(ridges, True, None, valid, settings, machine).with_inverse()
    unit, bias = unit_of_y(norms), None if intercept is None else moments.bias(coef, intercept)
    of_bias = 0 if intercept is None else landscape.excess_bias(coef, intercept, options.precision.result)

    def judge(factor: Factor, _: Options) -> tuple[Solution, Array]:
        within = _without_dropped_directions(landscape, factor, coef)
        step, downhill = newton_step(factor, moments.scatter.residuals(within, unit), within / unit[:, None], ridges)
        distance = jnp.hypot(jnp.linalg.norm(step * landscape.x_units, axis=1), of_bias)
        gap = jnp.hypot(jnp.sqrt(jnp.abs((step * downhill).sum(1))), of_bias)  # the root of the error still to lose

        # The error must be within 0.1% of the least, or 0.0001% if only rounding vouches for the point.
        model = evaluate(moments, norms, within, bias)
        of_terms = tolerance.of_predictions * jnp.hypot(model.term_size, landscape.flat_size)
        allowed = jnp.maximum(jnp.where(is_flat, 1e-3, 0.03) * model.residual_norm, of_terms)
        size = landscape.size(landscape.point_of(within))
        too_far = jnp.where(is_flat | (distance == 0), 0, distance / (tolerance.of_point * size))
        too_far = jnp.maximum(too_far, jnp.where(gap == 0, 0, gap * unit / allowed))

        model = select(too_far <= 1, model, evaluate(moments, norms, coef, bias))
        in_range = jnp.isfinite(unit[:, None] * step).all(1)  # or the minimum lies beyond what any step can reach
        solution = report(Solved(moments, factor, model, options._replace(valid=valid & in_range)))
        stands = (too_far <= 1) | (solution.rows.status == Status.INVALID_INPUT)
        status = jnp.where(stands, solution.rows.status, Status.NOT_CONVERGED).astype(jnp.int32)
        solution = solution._replace(rows=solution.rows._replace(status=status))
        return solution, too_far.astype(settings.dtype)

    return with_factors(landscape.source, options, judge)


def _without_dropped_directions(landscape: Landscape, factor: Factor, coef: Array) -> Array:
    """The point in the kept directions whose predictions are nearest to those of `coef`. It does not depend on y."""
    unit = unit_of_y(landscape.norms)
    dropped = jnp.where(factor.is_smallest, factor.outside(coef), coef)
    without_y = landscape.moments.scatter.without_y().residuals(dropped, unit)
    return coef - dropped - unit[:, None] * newton_step(factor, without_y, dropped / unit[:, None], landscape.ridges)[0]
