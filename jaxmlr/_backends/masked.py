"""Cross products for outputs that each weigh the samples in their own way.

Output k's Gram matrix is Σ_i w_ik u_i u_iᵀ, so all of them are the one product Wᵀ·[u_a u_b, a ≤ b].
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Sums
from jaxmlr._backends.samples import read_block
from jaxmlr._jax.blocks import Index, sum_blocks
from jaxmlr._jax.linalg import squares
from jaxmlr._jax.machine import Machine


def masked_sums(samples: Samples, machine: Machine) -> Sums:
    """For real data with weights (d, m): the Sums of each output alone, stacked along a first axis."""
    d, n = samples.x.shape
    first, second = np.triu_indices(n)
    size = plan.samples_per_shared_product(d, len(first), machine)

    def block(start: Index, fresh: Array | None) -> tuple[Array, ...]:
        u, v, w = read_block(samples, start, size, fresh, machine)
        w = jnp.asarray(w, machine.widest)
        bad_samples = ~jnp.isfinite(squares(u)).all(1, keepdims=True)  # a weight of zero cannot hide these in a product
        u, v = jnp.where(bad_samples, 0, u), jnp.where(w > 0, v, 0)
        features = jnp.concatenate([u.T[first] * u.T[second], u.T, bad_samples.T])
        return features @ w, u.T @ (w * v), (w * v).sum(0), (w * squares(v)).sum(0)

    features, xy, y, yy = sum_blocks(block, d, size)
    pair = np.zeros((n, n), np.int32)
    pair[first, second] = pair[second, first] = np.arange(len(first))
    xx = jnp.where(features[-1] > 0, jnp.nan, features[pair])
    sums = Sums(features[len(first) : -1].T, y[:, None], xx.transpose(2, 0, 1), xy.T[..., None], yy[:, None])
    return sums._replace(x=None, y=None) if samples.x_origin is None else sums
