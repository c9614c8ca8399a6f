"""Second passes over the samples, for what their cross products cannot tell.

x is never masked here, so that outputs with their own weights still share one matrix product.
"""

import jax.numpy as jnp
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.samples import counted, root_weigh, sum_over_samples, weigh
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.linalg import one_if_zero, split_product, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Residuals


def measure_residuals(samples: Samples, moments: Moments, coef: Array, unit: Array, machine: Machine) -> Residuals:
    """The true residuals of `coef` (m, n), with the intercept that `moments` give it."""
    # The slope cancels to nearly nothing, and the solve magnifies its rounding. Short sums keep that
    # near QR's; where it costs little, an exact product of the leading bits does better.
    multiply = split_product if plan.splits_residual_product(*samples.shape) else jnp.matmul
    size, offset = plan.outputs_per_pass(len(coef), machine), moments.y_mean - coef @ moments.x_mean

    def output_block(start: Index) -> tuple[Array, Array, Array]:
        a, b, scale = take_block((coef, offset, 1 / unit), start, size)

        def term(u: Array, v: Array, w: Array | None) -> tuple[Array, Array, Array]:
            u = u if w is None else zero_if_bad(u)
            r = counted((v - u @ a.T - b) * scale, w)
            weighed = weigh(r, w)
            return weighed.sum(0), multiply(weighed.T, u.conj()), (weighed * r.conj()).real.sum(0)

        return sum_over_samples(term, samples.outputs(start, size), machine, short_sums=True)

    total, slope, errors = machine.add_shards(map_blocks(output_block, len(coef), size))
    mean = jnp.zeros_like(total) if samples.x_origin is None else total / one_if_zero(moments.weight)
    slope, errors = slope - jnp.outer(total, moments.x_mean.conj()), errors - (total * mean.conj()).real
    return Residuals(slope, errors, float(jnp.finfo(machine.widest).eps) ** 2, mean)


def measure_magnitudes(samples: Samples, machine: Machine) -> Array:
    """(n + m,) Σ √w |u| and Σ √w |v|. Unlike squares, these stay in range."""

    def term(u: Array, v: Array, w: Array | None) -> Array:
        return jnp.concatenate([root_weigh(jnp.abs(values), w).sum(0) for values in (u, v)])

    return machine.add_shards(sum_over_samples(term, samples, machine))
