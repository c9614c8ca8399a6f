"""Cross products in plain XLA: widen one cache-sized block of rows at a time, and multiply."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._blocks import even_size, map_blocks, sum_blocks
from jaxmlr._linalg import squares
from jaxmlr._machine import Machine
from jaxmlr._products.contract import Rows, Sums
from jaxmlr._products.rows import is_mask, read_block, root_weigh

_MANY_OUTPUTS = 1024


def blocked_sums(rows: Rows, machine: Machine) -> Sums:
    m = rows.y.shape[1]
    outputs = even_size(m, 512 if machine.platform == "cpu" else 8192) if m > _MANY_OUTPUTS else m
    if outputs == m:
        return _products(rows, machine, gram=True)

    def output_block(start: Any) -> tuple[Array | None, Array, Array]:
        sums = _products(rows.outputs(start, outputs), machine, gram=False)
        return sums.y, sums.xy.T, sums.yy

    of_x = _products(rows.outputs(0, 1), machine, gram=True)
    y, yx, yy = map_blocks(output_block, m, outputs)
    return Sums(of_x.x, y, of_x.xx, yx.T, yy)


def sum_over_rows(
    term: Callable[[Array, Array, Array | None], Any], rows: Rows, machine: Machine, short_sums: bool = False
) -> Any:
    """Add up `term(u, v, w)` over blocks of this device's rows. Short sums round less, and are slower."""
    (d, n), m = rows.x.shape, rows.y.shape[1]
    cached_rows = max(1024, min(4096, 2**16 // (n + m)))
    if machine.platform != "cpu":
        size, lanes = even_size(d, max(1024, machine.block_elements // ((n + m) * machine.members))), 1
    elif n + m > 192 or machine.members > 1 or d < 8192:
        size, lanes = even_size(d, cached_rows), 1
    else:  # one small product runs on one core, so narrow data is cut into lanes that run side by side
        lanes = min(d, 4 * cached_rows) // 256 if short_sums else 4
        size = even_size(d, 4 * cached_rows, lanes) // lanes * lanes

    def block(start: Any, fresh: Array | None) -> Any:
        data = read_block(rows, start, size, fresh, machine)
        if lanes == 1:
            return term(*data)
        return jax.vmap(term)(*jax.tree.map(lambda a: a.reshape(lanes, -1, *a.shape[1:]), data))

    sums = sum_blocks(block, d, size)
    return sums if lanes == 1 else jax.tree.map(lambda a: a.sum(0), sums)


def _products(rows: Rows, machine: Machine, gram: bool) -> Sums:
    """The Sums; xx only if `gram`, and then from the tiles of one triangle."""
    n = rows.x.shape[1]
    width = n if n < 192 else even_size(n, max(128 if n <= 512 else 256, n // 8), 16)

    def term(u: Array, v: Array, w: Any) -> Any:
        u, v = root_weigh(u, w), root_weigh(v, w)
        panels = [u[:, at : at + width] for at in range(0, n, width)]
        lefts = [panel.conj().T for panel in panels]
        if machine.platform == "cpu" and machine.members == 1:  # the products run faster on a transposed copy
            lefts = lax.optimization_barrier(lefts)
        tiles = [[left @ panel for panel in panels[: row + 1]] for row, left in enumerate(lefts)] if gram else None
        xy, yy = [left @ v for left in lefts], squares(v).sum(0)
        if rows.x_origin is None:
            return None, None, tiles, xy, yy
        x = [(left if is_mask(w) else left * jnp.sqrt(w)[None]).sum(1).conj() for left in lefts]
        return x, (v if is_mask(w) else v * jnp.sqrt(w)[:, None]).sum(0), tiles, xy, yy

    x, y, tiles, xy, yy = sum_over_rows(term, rows, machine)
    return Sums(x and jnp.concatenate(x), y, tiles and _mirror(tiles), jnp.concatenate(xy), yy)


def _mirror(tiles: list[list[Array]]) -> Array:
    """The Hermitian matrix with these tiles in its lower triangle."""
    return jnp.block([[*row, *(below[i].conj().T for below in tiles[i + 1 :])] for i, row in enumerate(tiles)])
