"""Cross products on a GPU's int8 matrix units, which are many times faster than its float64 ones.

Each column of each chunk of samples is rounded to 24-bit fixed point and cut into three signed bytes.
Products of bytes add up exactly in int32, so the result is the exact answer for the rounded data.

Fixed point rounds every entry as coarsely as its column's largest. That is about one float32 rounding
unless a few spikes tower over the rest; then the sums are taken again in float64.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Sums
from jaxmlr._backends.cuda import card
from jaxmlr._jax.batching import keep_or_redo
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.blocks import Index, map_blocks, sum_blocks, take_block
from jaxmlr._jax.machine import Machine

_LARGEST = 0x7F7F7F  # the largest number that three signed bytes can spell

# The most that a column's peak may be, in root mean squares. Normal data reaches about 5, or 7 with an
# origin. At condition 1e4 a fit's error is a quarter to a half of this ratio times float32 QR's.
_SPIKY = 8.0


class _Digits(NamedTuple):
    """Columns in fixed point: `step * (65536 high + 256 middle + low)`.

    Attributes:
        places: high, middle and low, each (chunks, columns, samples) int8. XLA writes three arrays twice
            as fast as one stack of them.
        step: (chunks, columns).
        coarseness: (columns,) the sum, over the entries that were rounded, of their chunk's peak squared.
    """

    places: tuple[Array, ...]
    step: Array
    coarseness: Array


class _Columns(NamedTuple):
    """What is added up for each column of x, or of y.

    Attributes:
        total: (columns,) the weighted sum, or None when there is no origin.
        products: (columns, n) the products with x.
        squares: (columns,) the weighted sum of squares.
        coarseness: (columns,) as in `_Digits`.
    """

    total: Array | None
    products: Array
    squares: Array
    coarseness: Array


def digit_sums(samples: Samples, machine: Machine, fallback: Callable[[Samples, Machine], Sums]) -> Sums:
    """Take the sums from digits, or by `fallback` for a problem that has a spiky column."""
    x, y = _column_sums(samples, machine)
    sums = Sums(x.total, y.total, (x.products + x.products.T) / 2, y.products.T, y.squares)
    weight = samples.shape[0] if samples.weights is None else samples.weights.astype(jnp.float64).sum()
    spiky = _is_spiky(x, weight) | _is_spiky(y, weight)
    return keep_or_redo(~spiky, sums, lambda: fallback(samples, machine))


def _column_sums(samples: Samples, machine: Machine) -> tuple[_Columns, _Columns]:
    """Add up x's and y's columns over blocks of samples, cutting each block of x only once."""
    d, m = samples.y.shape
    height, chunk, width = plan.digit_blocks(*samples.shape, machine)

    def sample_block(start: Index, fresh: Array | None) -> tuple[_Columns, _Columns]:
        x, weights = take_block((samples.x, samples.weights), start, height)
        roots = jnp.ones(height) if weights is None else jnp.sqrt(weights.astype(jnp.float64))
        roots = roots if fresh is None else jnp.where(fresh, roots, 0)
        roots = _in_chunks(roots[:, None], chunk)
        u = _cut(x, samples.x_origin, roots)

        def output_block(first: Index) -> _Columns:
            y = take_block(take_block(samples.y, start, height), first, width, axis=1)
            v = _cut(y, take_block(samples.y_origin, first, width), roots)
            total, squares = _moments(v, roots, centred=samples.y_origin is not None)
            return _Columns(total, _multiply(v, u, lower=False), squares, v.coarseness)

        total, _ = _moments(u, roots, centred=samples.x_origin is not None)
        xx = _multiply(u, u, lower=True)
        return _Columns(total, xx, jnp.diagonal(xx), u.coarseness), map_blocks(output_block, m, width)

    return sum_blocks(sample_block, d, height)


def _in_chunks(block: Array, chunk: int) -> Array:
    """(samples, columns) as (chunks, chunk, columns), padded with zeros."""
    return jnp.pad(block, ((0, -len(block) % chunk), (0, 0))).reshape(-1, chunk, block.shape[1])


def _cut(block: Numbers, origin: Array | None, roots: Array) -> _Digits:
    """The digits of `roots * (block - origin)`, where `roots` are the weights' square roots in chunks."""
    # In float64 nothing overflows or underflows, and the rounding to fixed point is the only one.
    values = _in_chunks(block.astype(block.dtype), roots.shape[1]).astype(jnp.float64)
    values = values if origin is None else values - origin[None, None]
    values = jnp.where(roots == 0, 0, roots * values)

    # An infinite step carries a bad value into its own column's sums, and into no others.
    peak = jnp.where(jnp.isnan(values), jnp.inf, jnp.abs(values)).max(1)
    scale = jnp.where(peak == 0, 0, _LARGEST / peak)
    whole = jnp.rint(values * scale[:, None]).astype(jnp.int32).mT

    # Adding 128 to the two lower places turns signed digits into plain bytes, with no borrowing.
    biased = whole + 0x8080
    places = biased >> 16, (biased >> 8 & 255) - 128, (biased & 255) - 128
    rounded = (values != 0).sum(1, dtype=jnp.int32)
    return _Digits(tuple(p.astype(jnp.int8) for p in places), peak / _LARGEST, (rounded * peak**2).sum(0))


def _moments(digits: _Digits, roots: Array, *, centred: bool) -> tuple[Array | None, Array]:
    """The weighted sum, if centred, and sum of squares of each column as it was rounded."""
    high, middle, low = (place.astype(jnp.int32) for place in digits.places)
    whole = ((high << 16) + (middle << 8) + low).astype(jnp.float64)
    total = ((whole * roots.mT).sum(2) * digits.step).sum(0) if centred else None
    return total, ((whole**2).sum(2) * digits.step**2).sum(0)


def _multiply(left: _Digits, right: _Digits, *, lower: bool) -> Array:
    """The products of the columns of `left` with those of `right`.

    With `lower` the two are the same, and only half of the work is done: what lies below the diagonal
    of the stacked places counts twice, and the answer is the symmetric part of what is returned.
    """
    pair = _place_products(left.places, right.places, lower=lower)

    def term(s: int, t: int) -> Array:
        product = pair(s, t).astype(jnp.int64) << 8 * (4 - s - t)
        if not lower:
            return product
        index = jnp.arange(product.shape[1])
        return product * (2 if s > t else 1 + jnp.sign(index[None, :, None] - index[None, None, :]))

    whole = sum(term(s, t) for s in range(3) for t in range(s + 1 if lower else 3))
    return (left.step[:, :, None] * right.step[:, None, :] * whole).sum(0)


def _place_products(left: Sequence[Array], right: Sequence[Array], *, lower: bool) -> Callable[[int, int], Array]:
    """A function from two places to their (chunks, p, q) int32 product."""
    if not card.current().has_kernels:
        return lambda s, t: jnp.einsum("cpk,cqk->cpq", left[s], right[t], preferred_element_type=jnp.int32)

    from jaxmlr._backends.cuda.digit_product import digit_product

    stacked, p, q = digit_product(left, right, lower=lower), left[0].shape[1], right[0].shape[1]
    return lambda s, t: stacked[:, s * p : (s + 1) * p, t * q : (t + 1) * q]


def _is_spiky(columns: _Columns, weight: Array | int) -> Array:
    """Whether some column was rounded too coarsely for its spread. One with a bad value never was."""
    spread = columns.squares if columns.total is None else columns.squares - columns.total**2 / weight
    return (columns.coarseness > _SPIKY**2 * spread).any()
