"""Second passes over the samples, for what their cross products cannot tell."""

import jax.numpy as jnp
from jax import Array

from jaxmlr._backends.contract import Samples
from jaxmlr._backends.routes import residual_products
from jaxmlr._backends.samples import root_weigh, sum_over_samples
from jaxmlr._jax.linalg import one_if_zero
from jaxmlr._jax.machine import Machine
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Residuals


def measure_residuals(
    samples: Samples, moments: Moments, coef: Array, unit: Array, exactly: Array | bool, machine: Machine
) -> Residuals:
    """The true residuals of `coef` (m, n), with the intercept that `moments` give it. See `Source.residuals`."""
    model = jnp.vstack([coef.T, moments.y_mean - coef @ moments.x_mean, 1 / unit])
    # Since r is shorter than its unit, no sum of its products with a column exceeds the length of that column.
    lengths = jnp.append(moments.as_multiplied(moments.scatter.norms()).x, jnp.sqrt(moments.weight))
    heads, tails, errors = machine.add_shards(residual_products(samples, model, lengths, exactly, machine))
    slope, total = (heads + tails)[:, :-1], (heads + tails)[:, -1]
    mean = jnp.zeros_like(total) if samples.x_origin is None else total / one_if_zero(moments.weight)
    slope, errors = slope - jnp.outer(total, moments.x_mean.conj()), errors - (total * mean.conj()).real
    return Residuals(slope, errors, float(jnp.finfo(machine.widest).eps) ** 2, mean)


def measure_magnitudes(samples: Samples, machine: Machine) -> Array:
    """(n + m,) Σ √w |u| and Σ √w |v|. Unlike squares, these stay in range."""

    def term(u: Array, v: Array, w: Array | None) -> Array:
        return jnp.concatenate([root_weigh(jnp.abs(values), w).sum(0) for values in (u, v)])

    return machine.add_shards(sum_over_samples(term, samples, machine))
