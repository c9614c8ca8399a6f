"""Predictions that are as accurate as the fit, however large the offset of x."""

from typing import Any

import jax
from jax import Array, lax

from jaxmlr._arrays import drop_outputs
from jaxmlr._bits import minus
from jaxmlr._linalg import finite
from jaxmlr._machine import Machine
from jaxmlr._precision import result_dtype, working_dtype
from jaxmlr._seal import own_numerics, sealed


@jax.jit(static_argnums=4)
@own_numerics()
def predict(coef: Array, centre: Array | None, level: Array | None, x: Any, depth: int) -> Array:
    lead, n = coef.shape[:depth], coef.shape[-1]
    if x.ndim != depth + 2 or x.shape[:depth] != lead or x.shape[-1] != n:
        expected = ", ".join(map(str, (*lead, "k", n)))
        raise ValueError(f"x has shape {x.shape}, but must be ({expected}) for coef of shape {coef.shape}.")
    one_output = coef.ndim == depth + 1
    dtype, coef = result_dtype(x.dtype, coef.dtype), coef[..., None, :] if one_output else coef
    if centre is None or level is None:
        return drop_outputs(x.astype(dtype) @ coef.mT, -1, one_output)
    level = level[..., None] if one_output else level
    if centre.shape[-3] == 1:
        terms = tuple(centre[..., term, :] for term in range(centre.shape[-2]))
        return drop_outputs(minus(x, terms, dtype) @ coef.mT + level[..., None, :], -1, one_output)
    # Outputs that were fitted on their own rows have no common centre to take from x. So the value comes
    # from wider arithmetic, and only the derivative from the results' own.
    rough = _about_own_centres(coef, centre, level, x, dtype)
    exact = _widely(*lax.stop_gradient((coef, centre, level, x)), dtype=dtype)
    return exact + finite(rough - lax.stop_gradient(rough))


def _about_own_centres(coef: Array, centre: Array, level: Array, x: Any, dtype: Any) -> Array:
    coef, centre = coef.astype(dtype), centre.astype(dtype).sum(-2)
    nearby = centre.mean(-2, keepdims=True)
    return minus(x, (nearby,), dtype) @ coef.mT + (level - (coef * (centre - nearby)).sum(-1))[..., None, :]


@sealed("the wide prediction only corrects a value")
def _widely(machine: Machine, coef: Array, centre: Array, level: Array, x: Any, *, dtype: Any) -> Array:
    return _about_own_centres(coef, centre, level, x, working_dtype(machine, dtype)).astype(dtype)
