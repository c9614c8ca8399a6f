"""Making the Rows of a problem, and choosing the point by which they are shifted."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._blocks import even_size, fold_blocks
from jaxmlr._linalg import finite
from jaxmlr._machine import Machine
from jaxmlr._precision import working_dtype
from jaxmlr._products.contract import Rows
from jaxmlr._products.rows import block_weights, is_mask


def choose_origin(values: Any, weights: Any, machine: Machine) -> Array:
    """A value from each column of (d, k) `values` that lies among the rows that weigh most.

    Shifting by it removes an offset before anything is squared, and turns a constant column into exact
    zeros. It is the median of three rows, which costs no pass over the data and ignores one outlier.
    The weights are (d, 1|k), or None.
    """
    d, dtype = values.shape[0], working_dtype(machine, values.dtype)
    if weights is None:
        heaviest = jnp.ones((), machine.widest)
        a, b, c = (values[row].astype(dtype) for row in (0, d // 2, d - 1))
    else:
        heaviest, picks = _heavy_rows(weights, machine)
        a, b, c = values[picks, jnp.arange(values.shape[1])].astype(dtype)

    def median(a: Array, b: Array, c: Array) -> Array:
        middle = jnp.where(heaviest > 0, finite(jnp.fmax(jnp.fmin(a, b), jnp.fmin(jnp.fmax(a, b), c))), 0)
        if not machine.sample_axes:
            return middle
        leads = heaviest == lax.pmax(heaviest, machine.sample_axes)
        return lax.pmax(jnp.where(leads, middle, -jnp.inf), machine.sample_axes)

    if jnp.iscomplexobj(a):
        return lax.complex(median(a.real, b.real, c.real), median(a.imag, b.imag, c.imag))
    return median(a, b, c)


def _heavy_rows(weights: Any, machine: Machine) -> tuple[Array, Array]:
    """For each column of (d, k) `weights`: the largest, and the first, middle and last row that come near it."""
    d, k = weights.shape
    size = even_size(d, max(4096, machine.block_elements // k))

    def extreme(reduce: Any, term: Any, initial: Array) -> Array:
        def step(best: Array, start: Any, _: Any) -> Array:
            w = block_weights(weights, start, size, None, machine)
            index = jnp.arange(size, dtype=jnp.uint32)[:, None] + jnp.uint32(start)
            return reduce(jnp.stack([best, reduce(term(w if is_mask(w) else finite(w), index), 0)]), 0)

        return fold_blocks(step, initial, d, size)

    def heavy(w: Array) -> Array:
        return w if is_mask(w) else w >= heaviest / 4

    top, bottom = jnp.zeros(k, jnp.uint32), jnp.full(k, d - 1, jnp.uint32)
    heaviest = extreme(jnp.max, lambda w, _: w, jnp.zeros(k, machine.widest))
    first = extreme(jnp.min, lambda w, row: jnp.where(heavy(w), row, bottom), bottom)
    last = extreme(jnp.max, lambda w, row: jnp.where(heavy(w), row, top), top)
    middle = extreme(
        jnp.min, lambda w, row: jnp.where(heavy(w) & (row >= first + (last - first) // 2), row, last), last
    )
    return heaviest, jnp.stack([first, middle, last])


def at_least_one_row(x: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Stand one row of weight zero in for no rows, so that nothing else meets an empty axis.

    The arrays are (..., d, ·), the weights too.
    """
    if x.shape[-2]:
        return x, y, weights
    weights = jnp.zeros((*x.shape[:-1], 1), bool) if weights is None else weights
    axis = x.ndim - 2
    return jax.tree.map(lambda a: jnp.zeros((*a.shape[:axis], 1, *a.shape[axis + 1 :]), a.dtype), (x, y, weights))


def rows_of(x: Any, y: Any, weights: Any, centred: bool, machine: Machine, origins: Any = (None, None)) -> Rows:
    """The Rows of one problem with weights (d, 1) or None. If centred, the `origins` not given are chosen."""
    x, y, weights = at_least_one_row(x, y, weights)
    if centred:
        origins = [choose_origin(a, weights, machine) if o is None else o for a, o in zip((x, y), origins, strict=True)]
    return Rows(x, y, None if weights is None else weights[:, 0], *origins)
