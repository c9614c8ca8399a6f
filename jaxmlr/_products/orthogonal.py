"""The working-precision route: blocked Householder QR, for data that cannot afford to be squared."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from jaxmlr._blocks import even_size, fold_blocks
from jaxmlr._machine import Machine
from jaxmlr._precision import working_dtype
from jaxmlr._products.contract import Rows
from jaxmlr._products.rows import read_block, root_weigh
from jaxmlr._products.scatter import Root


def triangle(rows: Rows, machine: Machine) -> Root:
    """The square Root of the rows √w [u v]; if they have an origin, of the rows √w [1 u v]."""
    (d, n), m = rows.x.shape, rows.y.shape[1]
    centred = rows.x_origin is not None
    size = even_size(d, max(8 * n, machine.block_elements // (2 * (n + m) * machine.members)))

    def absorb(root: Root, start: Any, fresh: Array | None) -> Root:
        u, v, w = read_block(rows, start, size, fresh, machine)
        # Otherwise XLA hands LAPACK's column order back to all the data, and makes a transposed copy of it.
        u, v = with_layout_constraint((u, v), Layout(major_to_minor=(0, 1)))
        if centred:
            u = jnp.pad(u, ((0, 0), (1, 0)), constant_values=1)
        # The new rows go first: Householder's method is stabler when the zeros of an empty root come last.
        return Root(root_weigh(u, w), root_weigh(v, w), jnp.zeros_like(root.rest)).plus(root).compact()

    k, dtype = n + centred, working_dtype(machine, rows.x.dtype, rows.y.dtype)
    empty = Root(jnp.zeros((k, k), dtype), jnp.zeros((k, m), dtype), jnp.zeros(m, machine.widest))
    root = fold_blocks(absorb, empty, d, size)
    if not machine.sample_axes:
        return root
    x, y = jax.tree.map(lambda a: lax.all_gather(a, machine.sample_axes, tiled=True), (root.x, root.y))
    return Root(x, y, machine.add_shards(root.rest)).compact()
