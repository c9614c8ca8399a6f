"""Reading stored rows as shifted, widened numbers, and choosing the shift."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._bits import minus
from jaxmlr._blocks import take_block
from jaxmlr._linalg import finite
from jaxmlr._machine import Machine
from jaxmlr._precision import working_dtype
from jaxmlr._products.contract import Rows


def read(rows: Rows, machine: Machine) -> tuple[Array, Array, Array | None]:
    """u = x - x_origin, v = y - y_origin and the weights, in the working type. A mask stays boolean."""
    dtype = working_dtype(machine, rows.x.dtype, rows.y.dtype)
    u, v = (
        values.astype(dtype) if origin is None else minus(values, (origin,), dtype)
        for values, origin in ((rows.x, rows.x_origin), (rows.y, rows.y_origin))
    )
    return u, v, rows.weights if is_mask(rows.weights) else rows.weights.astype(machine.widest)


def read_block(
    rows: Rows, start: Any, size: int, fresh: Array | None, machine: Machine
) -> tuple[Array, Array, Array | None]:
    """`read` for one block of `_blocks`. Rows that are not fresh get weight zero."""
    x, y, weights = take_block((rows.x, rows.y, rows.weights), start, size)
    u, v, w = read(rows._replace(x=x, y=y, weights=weights), machine)
    if fresh is not None:
        fresh = fresh if w is None or w.ndim == 1 else fresh[:, None]
        w = fresh if w is None else jnp.where(fresh, w, jnp.zeros_like(w))
    return u, v, w


def is_mask(weights: Any) -> bool:
    """Whether these weights only select rows, so that nothing needs multiplying."""
    return weights is None or weights.dtype == bool


def live(values: Array, weights: Array | None) -> Array:
    """(d, ·) `values`, with zero in the rows of weight zero, whatever those held."""
    return values if weights is None else jnp.where(weights[:, None] > 0, values, 0)


def weigh(values: Array, weights: Any) -> Array:
    """The rows of `live(values)`, each times its weight."""
    return live(values, weights) if is_mask(weights) else live(values, weights) * weights[:, None]


def root_weigh(values: Array, weights: Any) -> Array:
    """The rows whose plain products are the weighted products of `values`."""
    return weigh(values, weights if is_mask(weights) else jnp.sqrt(weights))


def totals(rows: Rows, machine: Machine) -> tuple[Array, Array]:
    """The total weight, NaN if any weight is invalid, and the number of rows that count."""
    if rows.weights is None:
        return machine.add_shards((jnp.asarray(rows.x.shape[0], machine.widest),) * 2)
    if is_mask(rows.weights):
        return machine.add_shards((rows.weights.sum(0).astype(machine.widest),) * 2)
    w = rows.weights.astype(machine.widest)
    return machine.add_shards((jnp.where(w >= 0, w, jnp.nan).sum(0), (w > 0).sum(0, machine.widest)))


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
        w = weights if is_mask(weights) else finite(weights.astype(machine.widest))
        heaviest = w.max(0).astype(machine.widest)
        heavy, index = w if is_mask(w) else w >= heaviest / 4, jnp.arange(d, dtype=jnp.uint32)[:, None]
        first, last = jnp.where(heavy, index, d - 1).min(0), jnp.where(heavy, index, 0).max(0)
        middle = jnp.where(heavy & (index >= first + (last - first) // 2), index, last).min(0)
        a, b, c = values[jnp.stack([first, middle, last]), jnp.arange(values.shape[1])].astype(dtype)

    def median(a: Array, b: Array, c: Array) -> Array:
        middle = jnp.where(heaviest > 0, finite(jnp.fmax(jnp.fmin(a, b), jnp.fmin(jnp.fmax(a, b), c))), 0)
        if not machine.sample_axes:
            return middle
        leads = heaviest == lax.pmax(heaviest, machine.sample_axes)
        return lax.pmax(jnp.where(leads, middle, -jnp.inf), machine.sample_axes)

    if jnp.iscomplexobj(a):
        return lax.complex(median(a.real, b.real, c.real), median(a.imag, b.imag, c.imag))
    return median(a, b, c)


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
