"""Norms and dense decompositions that are safe on any finite scale, and never hang on a NaN."""

import jax.numpy as jnp
from jax import Array, lax


def zero_if_bad(values: Array) -> Array:
    """`values` with zero in place of NaN and infinity. Whoever calls it must report the bad value another way."""
    return jnp.where(jnp.isfinite(values), values, 0)


def one_if_zero(values: Array) -> Array:
    """A divisor whose numerator vanishes with it, or a unit for something of no size."""
    return jnp.where(values == 0, 1, values)


def squares(values: Array) -> Array:
    """|values|², real for complex input too."""
    return (values * values.conj()).real


def column_norms(matrix: Array) -> Array:
    unit = column_units(matrix)
    return unit * jnp.sqrt(squares(matrix / unit).sum(0))


def column_units(matrix: Array) -> Array:
    """A power of two near each column's largest entry: dividing is exact, and squares cannot overflow."""
    peak = zero_if_bad(jnp.abs(matrix).max(0, initial=0))
    tiny = jnp.finfo(peak.dtype).tiny
    exponent_only = lax.reduce_precision(jnp.clip(peak, tiny, 0.25 / tiny), jnp.finfo(peak.dtype).nexp, 0)
    return jnp.where(peak > 0, exponent_only, 1)


def qr(matrix: Array) -> tuple[Array, Array]:
    """Thin Householder QR."""
    unit = column_units(matrix)
    q, r = lax.linalg.qr(matrix / unit, full_matrices=False)
    return q, r * unit


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Eigenvalues, largest first, and eigenvectors as columns."""
    vectors, values = lax.linalg.eigh(zero_if_bad(matrix), symmetrize_input=False)
    return values[::-1], vectors[:, ::-1]


def svd(matrix: Array) -> tuple[Array, Array, Array]:
    """Thin U, s and V with matrix = U diag(s) Vᴴ."""
    if matrix.shape[0] < matrix.shape[1]:  # every backend is faster on the tall one
        return svd(matrix.conj().T)[::-1]
    u, s, vh = lax.linalg.svd(zero_if_bad(matrix), full_matrices=False)
    return u, s, vh.conj().T


def split_product(a: Array, b: Array) -> Array:
    """a @ b, with leading parts so short that their product, and so most of the whole, is exact."""
    bits = (jnp.finfo(a.dtype).nmant - len(b).bit_length()) // 2 - 1

    def leading(matrix: Array) -> Array:
        step = column_units(matrix) * 2.0**-bits
        return zero_if_bad(jnp.round(matrix / step) * step)

    a_head, b_head = leading(a.T).T, leading(b)
    return a_head @ b_head + (a_head @ (b - b_head) + (a - a_head) @ b)
