"""Second passes over the rows, for data that has no wider type to be multiplied in.

x is never masked here, so that outputs with their own weights still share one matrix product.
"""

import jax.numpy as jnp
from jax import Array

from jaxmlr._linalg import column_units, finite, squares
from jaxmlr._machine import Machine
from jaxmlr._products.blocked import sum_over_rows
from jaxmlr._products.contract import Rows
from jaxmlr._products.rows import live, weigh


def residual_sums(rows: Rows, coef: Array, offset: Array, machine: Machine) -> tuple[Array, Array, Array]:
    """Σ w r (m,), Σ w r ūᵀ (m, n) and Σ w |r|² (m,), for the residuals r = v - coef·u - offset."""
    # Σ w r ūᵀ cancels to nearly nothing, and the solve magnifies its rounding. Short sums keep that
    # near QR's; where it costs little, an exact product of the leading bits does better.
    d, n = rows.x.shape
    multiply = _split_product if d * n <= 1 << 22 else jnp.matmul

    def term(u: Array, v: Array, w: Array | None) -> tuple[Array, Array, Array]:
        u = u if w is None else finite(u)
        r = live(v - u @ coef.T - offset, w)
        weighed = weigh(r, w)
        return weighed.sum(0), multiply(weighed.T, u.conj()), weigh(squares(r), w).sum(0)

    return machine.add_shards(sum_over_rows(term, rows, machine, short_sums=True))


def _split_product(a: Array, b: Array) -> Array:
    """a @ b, with leading parts so short that their product, and so most of the whole, is exact."""
    bits = (jnp.finfo(a.dtype).nmant - len(b).bit_length()) // 2 - 1

    def leading(matrix: Array) -> Array:
        step = column_units(matrix) * 2.0**-bits
        return finite(jnp.round(matrix / step) * step)

    a_head, b_head = leading(a.T).T, leading(b)
    return a_head @ b_head + (a_head @ (b - b_head) + (a - a_head) @ b)


def magnitudes(rows: Rows, machine: Machine) -> tuple[Array, Array]:
    """Σ |u| (n,) and Σ |v| (m,) over the rows that count. Unlike squares, these stay in range."""

    def term(u: Array, v: Array, w: Array | None) -> tuple[Array, Array]:
        return live(jnp.abs(u), w).sum(0), live(jnp.abs(v), w).sum(0)

    return machine.add_shards(sum_over_rows(term, rows, machine))
