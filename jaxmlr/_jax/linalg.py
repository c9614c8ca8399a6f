"""Norms and dense decompositions that are safe on any finite scale, and never hang on a NaN."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.batching import in_any_problem

_FEW_LINES = 16  # more would take longer to trace than they save


def zero_if_bad(values: Array) -> Array:
    """`values` with zero in place of NaN and infinity. Whoever calls it must report the bad value another way."""
    return jnp.where(jnp.isfinite(values), values, 0)


def one_if_zero(values: Array) -> Array:
    """A divisor whose numerator vanishes with it, or a unit for something of no size."""
    return jnp.where(values == 0, 1, values)


def squares(values: Array) -> Array:
    """|values|², real for complex input too."""
    return (values * values.conj()).real


def sum_lines(values: Array) -> Array:
    """`values.sum(0)`. A few lines are added one by one, since under `vmap` XLA's own sum of them is far slower."""
    return functools.reduce(jnp.add, values) if 0 < len(values) <= _FEW_LINES else values.sum(0)


def max_lines(values: Array) -> Array:
    """`values.max(0)`, likewise."""
    return functools.reduce(jnp.maximum, values) if 0 < len(values) <= _FEW_LINES else values.max(0)


def column_norms(matrix: Array) -> Array:
    unit = column_units(matrix)
    return unit * jnp.sqrt(squares(matrix / unit).sum(0))


def column_units(matrix: Array) -> Array:
    """A power of two near each column's largest entry: dividing is exact, and squares cannot overflow."""
    return power_of_two(jnp.abs(matrix).max(0, initial=0))


def power_of_two(size: Array) -> Array:
    """One that is near `size`, and has a reciprocal; 1 for a size that is zero or bad."""
    size, limits = zero_if_bad(size), jnp.finfo(size.dtype)
    exponent_only = lax.reduce_precision(jnp.clip(size, limits.tiny, 0.25 / limits.tiny), limits.nexp, 0)
    return jnp.where(size > 0, exponent_only, 1)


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


def round_to(values: Array, size: Array, bits: int) -> Array:
    """`values` as whole multiples of 2⁻ᵇⁱᵗˢ of a power of two near `size`; zero where that is out of range."""
    step = power_of_two(size) * 2.0**-bits
    return zero_if_bad(jnp.round(values / step) * step)


def split_product(a: Array, b: Array, exactly: Array | bool) -> tuple[Array, Array]:
    """Two terms of a @ b. If `exactly`, which triples the work, the first has no rounding and the second is small."""
    bits = (jnp.finfo(a.dtype).nmant - len(b).bit_length()) // 2 - 1

    def split() -> tuple[Array, Array]:
        a_head, b_head = round_to(a, jnp.abs(a).max(1, keepdims=True), bits), round_to(b, jnp.abs(b).max(0), bits)
        return a_head @ b_head, a_head @ (b - b_head) + (a - a_head) @ b

    def plain() -> tuple[Array, Array]:
        return jnp.zeros_like(product := a @ b), product

    if isinstance(exactly, bool):
        return split() if exactly else plain()
    return lax.cond(in_any_problem(exactly), split, plain)
