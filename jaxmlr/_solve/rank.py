"""Where the data end and the noise begins."""

import jax.numpy as jnp
from jax import Array

from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Norms
from jaxmlr._solve.options import Options

# Columns that users compute carry a few roundings each. And in a direction 16 roundings long, rounding the
# coefficients adds under 1% of what that direction explains to the error; at 2 it could add nearly all.
USUAL_ROUNDINGS, _FEWEST_ROUNDINGS = 16, 2


def column_noise(moments: Moments, norms: Norms, ridge: Array, options: Options) -> Array:
    """(n,) how far each centred column of x may be from the truth, or from what rounded coefficients can use.

    Centring cannot rescue a column whose offset has swallowed its variation. That matters only without a ridge,
    since a ridge makes the answer unique for the values as they are stored.
    """
    precision = options.precision
    relative = USUAL_ROUNDINGS * jnp.maximum(precision.stored, precision.result)
    if options.rcond is not None:
        relative = jnp.maximum(options.rcond, _FEWEST_ROUNDINGS * precision.result)
    offset = jnp.sqrt(moments.weight) * jnp.abs(moments.centre)
    return jnp.hypot(relative * norms.x, jnp.where(ridge > 0, 0, precision.stored * offset))
