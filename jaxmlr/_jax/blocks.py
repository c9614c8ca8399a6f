"""Loops over blocks of an axis, which keep scratch memory independent of its length.

All blocks have one size, so the body compiles once. The last block is moved back to end with the
axis, and so overlaps the one before it.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")
Index = Array | int


def even_size(length: int, limit: int, multiple: int = 1) -> int:
    """The block size, about `limit` at most, that wastes least on overlap."""
    count = -(-length // max(limit, 1))
    if count <= 1:
        return length
    return min(length, -(-length // (count * multiple)) * multiple)


def take_block(tree: T, start: Index, size: int, axis: int = 0) -> T:
    """The same window of every array in `tree`."""
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size, axis), tree)


def put_block(whole: T, part: T, start: Index) -> T:
    """`whole`, with `part` written along the first axis of every array."""
    return jax.tree.map(lambda old, new: lax.dynamic_update_slice_in_dim(old, new, start, 0), whole, part)


def zeros_for(shapes: T, size: int, length: int) -> T:
    """Room for `length` entries along the first axis of every array, of which `shapes` describes a block."""
    return jax.tree.map(lambda s: jnp.zeros((length if len(s) == size else len(s), *s.shape[1:]), s.dtype), shapes)


def fold_blocks(step: Callable[[T, Index, Array | None], T], initial: T, length: int, size: int) -> T:
    """Fold `step(carry, start, fresh)` over the blocks.

    `fresh` (size,) marks the positions that no earlier block held; it is None if nothing overlaps.
    """
    if size == length:
        return step(initial, 0, None)

    def body(index: Array, carry: T) -> T:
        start = jnp.minimum(index * size, length - size)
        fresh = start + jnp.arange(size) >= index * size if length % size else None
        return step(carry, start, fresh)

    return lax.fori_loop(0, -(-length // size), body, initial)


def sum_blocks(term: Callable[[Index, Array | None], T], length: int, size: int) -> T:
    """Add up `term(start, fresh)` over the blocks; see `fold_blocks`."""
    if size == length:
        return term(0, None)
    term = jax.jit(term, inline=True)  # traced once for both the shapes and the loop
    shapes = jax.eval_shape(term, 0, jnp.ones(size, bool) if length % size else None)
    return fold_blocks(
        lambda total, start, fresh: jax.tree.map(jnp.add, total, term(start, fresh)),
        jax.tree.map(jnp.zeros_like, shapes),
        length,
        size,
    )


def map_blocks(block: Callable[[Index], T], length: int, size: int) -> T:
    """Join the results of `block(start)` along their first axis. One that is shorter than a block is common to all."""
    if size == length:
        return block(0)
    block = jax.jit(block, inline=True)
    empty = zeros_for(jax.eval_shape(block, 0), size, length)
    return fold_blocks(lambda joined, start, _: put_block(joined, block(start), start), empty, length, size)
