"""What a solve has found, and how it is handed over in the results' precision."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._jax.batching import select
from jaxmlr._jax.bits import pack, split, to_single
from jaxmlr._jax.dtypes import is_single, real_dtype
from jaxmlr._jax.linalg import column_norms, max_lines, one_if_zero, sum_lines, zero_if_bad
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import GRAM_ROUNDINGS
from jaxmlr._solve.factor import Factor
from jaxmlr._solve.options import Goal, Options, Settings
from jaxmlr._solve.refine import Model


class Status(enum.IntEnum):
    """How far to trust one row of a result.

    Attributes:
        OK: the coefficients are as accurate as QR would make them; from descent, they are at the minimum.
        RANK_DEFICIENT: the data leave a direction undetermined, and the fit is the best one in the others.
        NOT_CONVERGED: gradient descent stopped early or diverged; allow more steps, or lower the learning rate.
        INVALID_INPUT: a NaN, an infinity, or a negative weight or ridge touches this output, or its coefficients
            are beyond the range of their type. Its results are NaN.

    >>> jaxmlr.Status(int(jaxmlr.fit_row([[1, 1], [2, 2]], [1, 2]).status)).name
    'RANK_DEFICIENT'
    """

    __module__ = "jaxmlr"

    OK = 0
    RANK_DEFICIENT = 1
    NOT_CONVERGED = 2
    INVALID_INPUT = 3


class Solved(NamedTuple):
    """One solve, still in the working type."""

    moments: Moments
    factor: Factor
    model: Model
    options: Options


class Rows(NamedTuple):
    """The public fields of a Fit that have an entry for each row of A, and `level`, the prediction at the anchor."""

    coef: Array
    intercept: Array
    error: Array
    r2: Array
    rank: Array
    status: Array
    level: Array


class Uncertainty(NamedTuple):
    """stderr (m, n + 1) with the intercept's last, t_values (m, n), residual_std (m,) and dof (m,); NaN if unknown."""

    stderr: Array
    t_values: Array
    residual_std: Array
    dof: Array


class Solution(NamedTuple):
    """The answer to a Problem. After any leading axes, every array has an axis 1|m for the outputs.

    Attributes:
        anchor: (1|m, terms, n) a point among the samples, as a sum of terms; None without an intercept.
        uncertainty: None unless standard errors are the goal.
    """

    rows: Rows
    anchor: Array | None
    uncertainty: Uncertainty | None


def report(solved: Solved) -> Solution:
    moments, factor, (coef, bias, residual_norm, _), options = solved
    settings, n = options.settings, coef.shape[1]
    anchor = as_terms(_among_samples(moments, factor.norms.x), settings) if settings.fit_intercept else None
    point = moments.x_origin if anchor is None else anchor[0].astype(moments.x_mean.dtype).sum(0)
    level = moments.y_origin + (moments.y_mean + bias + coef @ (point - moments.x_origin - moments.x_mean))
    intercept = (moments.y_origin - coef @ moments.x_origin) + (moments.y_mean + bias - coef @ moments.x_mean)
    if settings.fit_intercept and options.precision.result > options.precision.working:
        intercept += _shift_by_rounding(solved, point, level)

    of_centring = jnp.sqrt(GRAM_ROUNDINGS * options.precision.working * moments.weight) * jnp.abs(moments.y_mean)
    r2 = jnp.where(factor.norms.y > of_centring, 1 - (residual_norm / factor.norms.y) ** 2, jnp.nan)
    r2 = jnp.where((r2 < 0) & (r2 > -(options.precision.working**0.5)), 0, r2)  # two roundings of the same sum

    valid = moments.valid_outputs(factor.norms) & options.valid & _is_in_range(solved, intercept, level)
    rank = jnp.where(factor.is_settled_by(options.ridges) & (moments.sample_count > 0), n, factor.rank)
    status = jnp.where(valid, jnp.where(rank < n, Status.RANK_DEFICIENT, Status.OK), Status.INVALID_INPUT)

    def shown(values: Array) -> Array:
        return narrow(select(valid, values, jnp.full_like(values, jnp.nan)), settings)

    rank, status = jnp.where(valid, rank, 0).astype(jnp.int32), status.astype(jnp.int32)
    rows = Rows(shown(coef), shown(intercept), shown(residual_norm**2), shown(r2), rank, status, shown(level))
    wants_uncertainty = settings.goal is Goal.STANDARD_ERRORS
    return Solution(rows, anchor, Uncertainty(*map(shown, _uncertainty(solved))) if wants_uncertainty else None)


def narrow(values: Array, settings: Settings) -> Array:
    return values.astype(settings.dtype if jnp.iscomplexobj(values) else real_dtype(settings.dtype))


def as_terms(point: Array, settings: Settings) -> Array:
    """(..., n) `point` as (..., 1, terms, n) in the results' type, with as many digits as x has; 0 if out of range."""
    terms = split(pack(point)) if settings.x_is_single is not True and is_single(settings.dtype) else (point,)
    return zero_if_bad(jnp.stack(terms, -2).astype(settings.dtype))[..., None, :, :]


def _among_samples(moments: Moments, norms: Array) -> Array:
    """(n,) a point near the mean of x that outliers have not dragged away from the ordinary samples.

    The origin is one, unless it was itself moved to the mean, as in a float64 Summary. Zero then serves if it is near.
    """
    near = norms / jnp.sqrt(one_if_zero(moments.weight))  # which adds at most 41% to the rounding of predictions
    centre, origin, gap = map(jnp.abs, (moments.centre, moments.x_origin, moments.x_mean))
    return jnp.where((centre < near) & (gap < origin), 0, jnp.where(gap < near, moments.x_origin, moments.centre))


def _shift_by_rounding(solved: Solved, anchor: Array, level: Array) -> Array:
    """(m,) what rounding the coefficients takes from every prediction, if that shows beside the error and y's rounding.

    It does where large offsets cancel between the inputs, as in start + duration = end.
    """
    moments, factor, model, options = solved
    shift = (model.coef - to_single(model.coef)) @ anchor
    root_weight = jnp.sqrt(moments.weight)
    rounding = 4 * options.precision.result * jnp.hypot(factor.norms.y, root_weight * jnp.abs(level))
    return jnp.where(root_weight * jnp.abs(shift) > jnp.maximum(0.03 * model.residual_norm, rounding), shift, 0)


def _is_in_range(solved: Solved, intercept: Array, level: Array) -> Array:
    """(m,) whether the results' type holds the model: nothing overflows, and underflow costs only a solve's 4 ε."""
    moments, (x_norms, y_norms), limits = solved.moments, solved.factor.norms, jnp.finfo(solved.options.settings.dtype)
    coef, intercept, level = map(jnp.abs, (solved.model.coef, intercept, level))
    root_weight = jnp.sqrt(moments.weight)
    vanishing = sum_lines(jnp.where(coef < limits.tiny, coef * x_norms, 0).T)
    vanishing += root_weight * level * (level < limits.tiny)
    vanished = (y_norms > 0) & (y_norms < jnp.finfo(coef.dtype).tiny * max_lines(x_norms))  # in the arithmetic itself
    largest = jnp.maximum(max_lines(coef.T), jnp.maximum(intercept, level))
    return (largest <= limits.max) & ~(vanishing > 4 * limits.eps * jnp.hypot(y_norms, root_weight * level)) & ~vanished


def _uncertainty(solved: Solved) -> Uncertainty:
    """The classical standard errors: the noise's deviation times the root of the diagonal of G⁻¹."""
    moments, factor, model, options = solved
    fit_intercept, eps = options.settings.fit_intercept, options.precision.working
    dof = moments.sample_count - factor.rank - (fit_intercept & (moments.sample_count > 0))
    # Rounding is noise too: that of y itself, and that of the solve, which more samples do not average away.
    # The first is a lower bound, so that it never overrides real noise; the second is the usual 4 ε of a solve.
    of_y = eps / 8 * jnp.abs(moments.y_origin + moments.y_mean) * jnp.sqrt(moments.weight / moments.sample_count)
    residual_std = jnp.where(dof > 0, jnp.maximum(model.residual_norm / jnp.sqrt(dof), of_y), jnp.nan)
    deviation = jnp.maximum(residual_std, 4 * eps * model.term_size)

    at_centre = column_norms(factor.columns.adjoint_times(moments.centre)[:, None])
    per_unit = jnp.append(column_norms(factor.columns.dense().T), jnp.hypot(moments.weight**-0.5, at_centre))
    identified = jnp.append(factor.identified, fit_intercept & _intercept_is_identified(solved))
    stderr = jnp.where(identified, deviation[:, None] * per_unit, jnp.nan)
    return Uncertainty(stderr, model.coef / stderr[:, :-1], residual_std, jnp.broadcast_to(dof, deviation.shape))


def _intercept_is_identified(solved: Solved) -> Array:
    """Whether moving in the dropped directions leaves the prediction at the mean alone, to half the digits."""
    moments, factor, _, options = solved
    size = jnp.abs(moments.centre) + factor.norms.x / jnp.sqrt(one_if_zero(moments.weight))
    basis = jnp.abs(factor.basis.dense())
    tolerance = options.precision.result**0.5 * (basis @ (size @ basis))
    return factor.is_smallest & (jnp.abs(factor.outside(moments.centre)) <= tolerance).all()
