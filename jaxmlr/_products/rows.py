"""Reading stored rows as shifted, widened numbers."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxmlr._bits import minus
from jaxmlr._blocks import even_size, sum_blocks, take_block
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
    x, y = take_block((rows.x, rows.y), start, size)
    return read(rows._replace(x=x, y=y, weights=block_weights(rows.weights, start, size, fresh, machine)), machine)


def block_weights(weights: Any, start: Any, size: int, fresh: Array | None, machine: Machine) -> Any:
    if weights is None:
        return fresh
    w = take_block(weights, start, size)
    w = w if is_mask(w) else w.astype(machine.widest)
    return w if fresh is None else jnp.where(fresh if w.ndim == 1 else fresh[:, None], w, jnp.zeros_like(w))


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
    d = rows.x.shape[0]
    size = even_size(d, machine.block_elements)

    def block(start: Any, fresh: Array | None) -> tuple[Array, Array]:
        w = block_weights(rows.weights, start, size, fresh, machine)
        count = (w if is_mask(w) else w > 0).sum().astype(machine.widest)
        return count if is_mask(w) else jnp.where(w >= 0, w, jnp.nan).sum(), count

    return machine.add_shards(sum_blocks(block, d, size))
