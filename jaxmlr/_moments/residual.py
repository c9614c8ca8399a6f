"""Second passes over the samples, for what their cross products cannot tell.

x is never masked here, so that outputs with their own weights still share one matrix product.
"""

import jax.numpy as jnp
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.samples import counted, root_weigh, sum_over_samples, weigh
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.linalg import one_if_zero, round_to, split_product, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Residuals


def measure_residuals(
    samples: Samples, moments: Moments, coef: Array, unit: Array, exactly: Array | bool, machine: Machine
) -> Residuals:
    """The true residuals of `coef` (m, n), with the intercept that `moments` give it. See `Source.residuals`."""
    size, offset = plan.outputs_per_pass(len(coef), machine), moments.y_mean - coef @ moments.x_mean
    # No partial sum exceeds the column's length, since r is shorter than its unit. So with seven bits to spare,
    # sums that are rounded to a share of that length add up exactly, in any order.
    lengths = jnp.append(moments.as_multiplied(moments.scatter.norms()).x, jnp.sqrt(moments.weight))
    bits = jnp.finfo(machine.widest).nmant - 7
    if exactly is not False and plan.always_sums_exactly(*samples.shape, machine):
        exactly = True

    def output_block(start: Index) -> tuple[Array, Array, Array]:
        a, b, scale = take_block((coef, offset, 1 / unit), start, size)

        def term(u: Array, v: Array, w: Array | None) -> tuple[Array, Array, Array]:
            u = u if w is None else zero_if_bad(u)
            r = counted((v - u @ a.T - b) * scale, w)
            weighed = weigh(r, w)
            # Residuals often share a sign for long runs, so their own sum is always split.
            sums = split_product(weighed.T, u.conj(), exactly), _split_sum(weighed)
            head, tail = map(jnp.column_stack, zip(*sums, strict=True))
            coarse = round_to(head, lengths, bits)
            return coarse, (head - coarse) + tail, (weighed * r.conj()).real.sum(0)

        return sum_over_samples(term, samples.outputs(start, size), machine, short_sums=True)

    coarse, fine, errors = machine.add_shards(map_blocks(output_block, len(coef), size))
    slope, total = (coarse + fine)[:, :-1], (coarse + fine)[:, -1]
    mean = jnp.zeros_like(total) if samples.x_origin is None else total / one_if_zero(moments.weight)
    slope, errors = slope - jnp.outer(total, moments.x_mean.conj()), errors - (total * mean.conj()).real
    return Residuals(slope, errors, float(jnp.finfo(machine.widest).eps) ** 2, mean)


def _split_sum(values: Array) -> tuple[Array, Array]:
    """Two terms of `values.sum(0)`, of which the first has no rounding and the second is small."""
    head = round_to(values, jnp.abs(values).max(0), jnp.finfo(values.dtype).nmant - len(values).bit_length() - 1)
    return head.sum(0), (values - head).sum(0)


def measure_magnitudes(samples: Samples, machine: Machine) -> Array:
    """(n + m,) Σ √w |u| and Σ √w |v|. Unlike squares, these stay in range."""

    def term(u: Array, v: Array, w: Array | None) -> Array:
        return jnp.concatenate([root_weigh(jnp.abs(values), w).sum(0) for values in (u, v)])

    return machine.add_shards(sum_over_samples(term, samples, machine))
