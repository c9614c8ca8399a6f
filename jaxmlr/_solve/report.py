"""Turning coefficients into a Solution in the caller's precision."""

import jax.numpy as jnp
from jax import Array

from jaxmlr._bits import pack, split
from jaxmlr._linalg import column_norms, finite, nonzero, squares
from jaxmlr._precision import is_single, real_dtype
from jaxmlr._products.moments import Moments
from jaxmlr._solve.types import Factored, Inverse, Settings, Solution, Spread, Status


def report(moments: Moments, coef: Array, errors: Array, rank: Array, valid: Array, settings: Settings) -> Solution:
    """The Solution, in which outputs that are not `valid` (m,) are NaN."""
    n, centre = coef.shape[1], centre_of(moments, settings)
    from_origin = 0 if centre is None else (centre[0].astype(moments.x_mean.dtype).sum(0) - moments.x_origin)
    level = moments.y_origin + (moments.y_mean + coef @ (from_origin - moments.x_mean))
    intercept = (moments.y_origin - coef @ moments.x_origin) + (moments.y_mean - coef @ moments.x_mean)
    errors, total = jnp.maximum(errors, 0), moments.scatter.y_squares()
    r2 = jnp.where(moments.row_count > 0, 1 - errors / nonzero(total), 0)
    rank = jnp.where(valid, rank, 0)
    status = jnp.where(valid, jnp.where(rank < n, Status.RANK_DEFICIENT, Status.OK), Status.INVALID_INPUT)

    def shown(values: Array) -> Array:
        return _narrow(jnp.where(valid if values.ndim == 1 else valid[:, None], values, jnp.nan), settings)

    residual_norms = shown(jnp.sqrt(errors)) if settings.with_spread else None
    coef, intercept, level, errors, r2 = map(shown, (coef, intercept, level, errors, r2))
    rank, status = rank.astype(jnp.int32), status.astype(jnp.int32)
    return Solution(coef, intercept, level, errors, r2, rank, status, residual_norms, centre)


def centre_of(moments: Moments, settings: Settings) -> Array | None:
    return as_terms(finite(moments.x_origin + moments.x_mean), settings) if settings.fit_intercept else None


def as_terms(point: Array, settings: Settings) -> Array:
    """(..., n) `point` as (..., 1, terms, n) in the results' type, with as many digits as x has."""
    terms = split(pack(point)) if settings.x_is_finer and is_single(settings.dtype) else (point,)
    return jnp.stack(terms, -2).astype(settings.dtype)[..., None, :, :]


def with_extras(
    solution: Solution, moments: Moments, factored: Factored, coef: Array, ridge: Array | None, settings: Settings
) -> Solution:
    """`solution`, with what the settings ask to keep of the factorisation."""
    if settings.with_inverse:
        ridges = jnp.zeros_like(factored.lost)[None] if ridge is None else jnp.broadcast_to(ridge, len(coef))
        inverse = _inverse(moments, factored, ridges, settings)
        multiplier = (inverse.bare_gains * (coef @ inverse.factor[0].conj())) @ inverse.factor[0].T
        inverse = Inverse(*(finite(_narrow(part, settings)) for part in inverse[:-1]), inverse.free)  # type: ignore[call-arg]
        solution = solution._replace(multiplier=finite(_narrow(multiplier, settings)), inverse=inverse)
    if settings.with_spread:
        solution = solution._replace(spread=_spread(moments, factored, settings))
    return solution


def _narrow(values: Array, settings: Settings) -> Array:
    return values.astype(settings.dtype if jnp.iscomplexobj(values) else real_dtype(settings.dtype))


def _inverse(moments: Moments, factored: Factored, ridge: Array, settings: Settings) -> Inverse:
    scale = nonzero(finite(jnp.abs(factored.factor).max()))
    # When the rows are independent, no perturbation can raise the rank, and the solution stays in the
    # range for any ridge. Following that constraint is far more accurate than dividing by a small ridge.
    independent_rows = factored.rank >= moments.row_count - settings.fit_intercept
    free = (ridge > factored.lost) & ~independent_rows
    follows = ~free & (factored.rank < len(factored.factor))
    bare_gains = jnp.where(follows[:, None], 1 / factored.share, 0)
    factor = factored.factor / jnp.sqrt(scale)
    return Inverse(scale[None], factor[None], factored.basis[None], factored.gains(ridge), bare_gains, free)


def _spread(moments: Moments, factored: Factored, settings: Settings) -> Spread:
    mean = moments.x_origin + moments.x_mean
    of_intercept = jnp.sqrt(1 / moments.weight + squares(mean @ factored.factor).sum())
    deviations = jnp.append(column_norms(factored.factor.T), of_intercept)

    # The intercept is identified when moving along the null space leaves the prediction at the mean alone.
    size = jnp.abs(mean) + moments.scatter.x_norms() / jnp.sqrt(nonzero(moments.weight))
    basis = jnp.abs(factored.basis)
    tolerance = jnp.finfo(settings.dtype).eps ** 0.5 * (basis @ (size @ basis))
    intercept_identified = (jnp.abs(mean - factored.project(mean)) <= tolerance).all()
    identified = jnp.append(factored.identified, intercept_identified & settings.fit_intercept)

    dof = jnp.maximum(moments.row_count - factored.rank - settings.fit_intercept, 0)
    deviations = nonzero(finite(_narrow(deviations, settings)))
    return Spread(deviations[None], identified[None], _narrow(dof, settings)[None])
