"""Cross products in plain XLA: widen one cache-sized block of rows at a time, and multiply."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._blocks import even_size, map_blocks, sum_blocks, take_block
from jaxmlr._linalg import squares
from jaxmlr._machine import Machine
from jaxmlr._products.contract import Rows, Sums
from jaxmlr._products.rows import live, read_block, weigh

_PANEL = 256  # columns of x to a panel of the triangle
_MANY_OUTPUTS = 1024


def blocked_sums(rows: Rows, machine: Machine) -> Sums:
    m = rows.y.shape[1]
    outputs = even_size(m, 512 if machine.platform == "cpu" else 8192) if m > _MANY_OUTPUTS else m
    if outputs == m:
        sums = _sum_rows(rows, machine, gram=True)
        return sums._replace(xx=_mirror(sums.xx))

    def some_outputs(start: Any, count: int) -> Rows:
        y_origin = take_block(rows.y_origin, start, count)
        return rows._replace(y=take_block(rows.y, start, count, axis=1), y_origin=y_origin)

    def output_block(start: Any) -> tuple[Array | None, Array, Array]:
        sums = _sum_rows(some_outputs(start, outputs), machine, gram=False)
        return sums.y, sums.xy.T, sums.yy

    of_x = _sum_rows(some_outputs(0, 1), machine, gram=True)
    y, yx, yy = map_blocks(output_block, m, outputs)
    return Sums(of_x.x, y, _mirror(of_x.xx), yx.T, yy)


def block_shape(d: int, width: int, machine: Machine) -> tuple[int, int]:
    """Rows to a block, and the lanes that split it: a CPU runs a small product on one core only."""
    if machine.platform != "cpu":
        return even_size(d, max(1024, machine.block_elements // (width * machine.members))), 1
    lanes = 1 if width > 192 or machine.members > 1 or d < 8192 else 8
    return even_size(d, 1024 * lanes, lanes) // lanes * lanes, lanes


def _sum_rows(rows: Rows, machine: Machine, gram: bool) -> Any:
    """The Sums, but with xx as a list of the panels of its upper triangle, or None without `gram`."""
    (d, n), m = rows.x.shape, rows.y.shape[1]
    size, lanes = block_shape(d, n + m, machine)
    panel = n if n < 192 else min(_PANEL, even_size(n, -(-n // 2), 16)) if n <= 2048 else -(-n // 8)

    def lane(u: Array, v: Array, w: Array | None) -> Any:
        weighed, u, v = weigh(u, w), live(u, w), live(v, w)
        left = lax.optimization_barrier(weighed.conj().T)  # a product with a transposed operand is slower
        panels = [left[at : at + panel] @ u[:, at:] for at in range(0, n, panel)] if gram else None
        centred = rows.x_origin is not None
        x_sum, y_sum = (left.sum(1).conj(), weigh(v, w).sum(0)) if centred else (None, None)
        return Sums(x_sum, y_sum, panels, left @ v, weigh(squares(v), w).sum(0))  # type: ignore[arg-type]

    def block(start: Any, fresh: Array | None) -> Any:
        data = read_block(rows, start, size, fresh, machine)
        if lanes == 1:
            return lane(*data)
        return jax.vmap(lane)(*jax.tree.map(lambda a: a.reshape(lanes, -1, *a.shape[1:]), data))

    sums = sum_blocks(block, d, size)
    return sums if lanes == 1 else jax.tree.map(lambda a: a.sum(0), sums)


def _mirror(panels: Any) -> Array:
    """The Hermitian matrix whose upper triangle lies in these row panels."""
    if len(panels) == 1:
        return panels[0]
    n = panels[0].shape[1]
    upper = jnp.concatenate([jnp.pad(panel, ((0, 0), (n - panel.shape[1], 0))) for panel in panels])
    return jnp.where(jnp.tri(n, k=-1, dtype=bool), upper.conj().T, upper)
