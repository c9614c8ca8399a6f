"""The error as a function of the coefficients alone, evaluated from Moments at no cost in d."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.linalg import squares, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.seal import restore, sealed
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Gram, Root
from jaxmlr._solve.refine import evaluate


def stowed_errors(moments: Moments, coef: Numbers, intercept: Numbers, dtype: np.dtype) -> Array:
    """E_LR of each row from stowed moments, differentiable in `coef` (m, n) and `intercept` (m,).

    The errors are quadratic, so they equal their expansion about the given point. Its value and slope
    cancel heavily and come from float64; only the curvature is in the caller's precision.
    """
    point = lax.stop_gradient((coef, intercept))
    value, (coef_slope, intercept_slope, scatter, weight, centre) = _expand(moments, *point, dtype=dtype)
    d_coef, d_intercept = (a.astype(dtype) - b.astype(dtype) for a, b in zip((coef, intercept), point, strict=True))
    curvature = scatter.residuals(d_coef, jnp.ones(1, dtype)).squares + weight * squares(d_coef @ centre + d_intercept)
    return value + (coef_slope * d_coef).sum(1) + intercept_slope * d_intercept + curvature


@sealed("a Summary is a constant: its error is differentiable in coef and intercept only")
def _expand(
    machine: Machine, moments: Moments, coef: Numbers, intercept: Numbers, *, dtype: np.dtype
) -> tuple[Array, tuple[Array, Array, Gram | Root, Array, Array]]:
    moments, a, b = restore(moments, machine), coef.astype(machine.widest), intercept.astype(machine.widest)
    norms, bias = moments.scatter.norms(), moments.bias(a, b)
    value = jnp.where(moments.valid_outputs(norms), evaluate(moments, norms, a, bias).residual_norm ** 2, jnp.nan)
    intercept_slope = 2 * moments.weight * bias
    coef_slope = jnp.outer(intercept_slope, moments.centre) - 2 * moments.scatter.residuals(a, jnp.ones(1)).slope
    terms = coef_slope, intercept_slope, moments.scatter.without_y(), moments.weight, moments.centre
    # These are multiplied by zero to give the value, which a term beyond the caller's range must not spoil.
    limit = jnp.finfo(dtype).max
    terms = jax.tree.map(lambda term: jnp.clip(zero_if_bad(term), -limit, limit).astype(dtype), terms)
    return value.astype(dtype), terms
