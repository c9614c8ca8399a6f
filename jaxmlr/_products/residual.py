"""Second passes over the rows, for data that has no wider type to be multiplied in.

x is never masked here, so that outputs with their own weights still share one matrix product.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._blocks import sum_blocks
from jaxmlr._linalg import finite, squares
from jaxmlr._machine import Machine
from jaxmlr._products.blocked import block_shape
from jaxmlr._products.contract import Rows
from jaxmlr._products.rows import live, read_block, weigh


def residual_sums(rows: Rows, coef: Array, offset: Array, machine: Machine) -> tuple[Array, Array, Array]:
    """Σ w r (m,), Σ w r ūᵀ (m, n) and Σ w |r|² (m,), for the residuals r = v - coef·u - offset."""

    def lane(u: Array, v: Array, w: Array | None) -> tuple[Array, Array, Array]:
        u = u if w is None else finite(u)
        r = live(v - u @ coef.T - offset, w)
        weighed = weigh(r, w)
        return weighed.sum(0), weighed.T @ u.conj(), weigh(squares(r), w).sum(0)

    return _over_rows(lane, rows, machine)


def magnitudes(rows: Rows, machine: Machine) -> tuple[Array, Array]:
    """Σ |u| (n,) and Σ |v| (m,) over the rows that count. Unlike squares, these stay in range."""

    def lane(u: Array, v: Array, w: Array | None) -> tuple[Array, Array]:
        return live(jnp.abs(u), w).sum(0), live(jnp.abs(v), w).sum(0)

    return _over_rows(lane, rows, machine)


def _over_rows(lane: Any, rows: Rows, machine: Machine) -> Any:
    (d, n), m = rows.x.shape, rows.y.shape[1]
    size, lanes = block_shape(d, n + m, machine)

    def block(start: Any, fresh: Array | None) -> Any:
        data = read_block(rows, start, size, fresh, machine)
        return jax.vmap(lane)(*jax.tree.map(lambda a: a.reshape(lanes, -1, *a.shape[1:]), data))

    return machine.add_shards(jax.tree.map(lambda a: a.sum(0), sum_blocks(block, d, size)))
