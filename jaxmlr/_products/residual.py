"""Second passes over the rows, for data that has no wider type to be multiplied in.

x is never masked here, so that outputs with their own weights still share one matrix product.
"""

import jax.numpy as jnp
from jax import Array

from jaxmlr._linalg import finite, squares
from jaxmlr._machine import Machine
from jaxmlr._products.blocked import sum_over_rows
from jaxmlr._products.contract import Rows
from jaxmlr._products.rows import live, weigh


def residual_sums(rows: Rows, coef: Array, offset: Array, machine: Machine) -> tuple[Array, Array, Array]:
    """Σ w r (m,), Σ w r ūᵀ (m, n) and Σ w |r|² (m,), for the residuals r = v - coef·u - offset."""

    def term(u: Array, v: Array, w: Array | None) -> tuple[Array, Array, Array]:
        u = u if w is None else finite(u)
        r = live(v - u @ coef.T - offset, w)
        weighed = weigh(r, w)
        return weighed.sum(0), weighed.T @ u.conj(), weigh(squares(r), w).sum(0)

    return machine.add_shards(sum_over_rows(term, rows, machine))


def magnitudes(rows: Rows, machine: Machine) -> tuple[Array, Array]:
    """Σ |u| (n,) and Σ |v| (m,) over the rows that count. Unlike squares, these stay in range."""

    def term(u: Array, v: Array, w: Array | None) -> tuple[Array, Array]:
        return live(jnp.abs(u), w).sum(0), live(jnp.abs(v), w).sum(0)

    return machine.add_shards(sum_over_rows(term, rows, machine))
