"""The error as a function of the coefficients alone, evaluated from Moments at no cost in d."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._linalg import finite, squares
from jaxmlr._machine import Machine
from jaxmlr._products.moments import Moments
from jaxmlr._seal import restore, sealed


def stowed_errors(moments: Moments, coef: Any, intercept: Any, dtype: Any) -> Array:
    """`Moments.errors` of stowed moments, differentiable in `coef` (m, n) and `intercept` (m,).

    The errors are quadratic, so they equal their expansion about the given point. Its value and slope
    cancel heavily and come from float64; only the curvature is in the caller's precision.
    """
    point = lax.stop_gradient((coef, intercept))
    value, coef_slope, intercept_slope, scatter, weight, mean = _expand(moments, *point, dtype=dtype)
    d_coef, d_intercept = (a.astype(dtype) - b.astype(dtype) for a, b in zip((coef, intercept), point, strict=True))
    curvature = scatter.errors(d_coef) + weight * squares(d_coef @ mean + d_intercept)
    return value + (coef_slope * d_coef).sum(1) + intercept_slope * d_intercept + curvature


@sealed("a Summary is a constant: its error is differentiable in coef and intercept only")
def _expand(machine: Machine, moments: Moments, coef: Any, intercept: Any, *, dtype: Any) -> tuple[Any, ...]:
    moments, coef, intercept = restore(moments, machine), coef.astype(machine.widest), intercept.astype(machine.widest)
    value, pull_back = jax.vjp(moments.errors, coef, intercept)
    value = jnp.where(moments.valid_outputs(), jnp.maximum(value, 0), jnp.nan)
    terms = (
        *pull_back(jnp.ones_like(value)),
        moments.scatter.without_y(),
        moments.weight,
        moments.x_origin + moments.x_mean,
    )
    return value.astype(dtype), *jax.tree.map(lambda term: finite(term.astype(dtype)), terms)
