"""Where the data end and the noise begins."""

import jax.numpy as jnp
from jax import Array

from jaxmlr._precision import Precision
from jaxmlr._products.moments import Moments


def shifted_norms(moments: Moments) -> Array:
    """The norm of each column as it was multiplied: shifted, but not yet centred. Zero for a dead column."""
    return jnp.hypot(moments.scatter.x_norms(), jnp.sqrt(moments.weight) * jnp.abs(moments.x_mean))


def input_noise(moments: Moments, rcond: Array | None, precision: Precision) -> Array:
    """How far rounding may have moved each centred column of x.

    The second term is why centring cannot rescue a column whose offset has swallowed its variation.
    """
    relative = 16 * precision.input_eps if rcond is None else rcond
    offset = jnp.sqrt(moments.weight) * jnp.abs(moments.x_origin + moments.x_mean)
    return jnp.hypot(relative * moments.scatter.x_norms(), precision.input_eps * offset)
