"""Cross products for outputs that each weigh the rows in their own way.

Output k's Gram matrix is Σ_i w_ik u_i u_iᵀ, so all of them are the one product Wᵀ·[u_a u_b, a ≤ b].
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmlr._blocks import even_size, sum_blocks
from jaxmlr._linalg import finite, squares
from jaxmlr._machine import Machine
from jaxmlr._products.contract import Rows, Sums
from jaxmlr._products.rows import read_block


def masked_sums(rows: Rows, machine: Machine) -> Sums:
    """For real data with weights (d, m): the Sums of each output alone, stacked along a first axis."""
    d, n = rows.x.shape
    first, second = np.triu_indices(n)
    size = even_size(d, max(256, 8 * machine.block_elements // len(first)))

    def block(start: Any, fresh: Array | None) -> tuple[Array, ...]:
        u, v, w = read_block(rows, start, size, fresh, machine)
        w = jnp.asarray(w, machine.widest)
        bad_rows = ~jnp.isfinite(u).all(1, keepdims=True)
        u, v = finite(u), jnp.where(w > 0, v, 0)
        features = jnp.concatenate([u.T[first] * u.T[second], u.T, bad_rows.T])
        return features @ w, u.T @ (w * v), (w * v).sum(0), (w * squares(v)).sum(0)

    features, xy, y, yy = sum_blocks(block, d, size)
    pair = np.zeros((n, n), np.int32)
    pair[first, second] = pair[second, first] = np.arange(len(first))
    xx = jnp.where(features[-1] > 0, jnp.nan, features[pair])
    sums = Sums(features[len(first) : -1].T, y[:, None], xx.transpose(2, 0, 1), xy.T[..., None], yy[:, None])
    return sums._replace(x=None, y=None) if rows.x_origin is None else sums
