"""Loops over blocks of an axis, which keep scratch memory independent of its length.

All blocks have one size, so the body compiles once. The last block is moved back to end with the
axis, and so overlaps the one before it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def even_size(length: int, limit: int, multiple: int = 1) -> int:
    """The block size, about `limit` at most, that wastes least on overlap."""
    count = -(-length // max(limit, 1))
    if count <= 1:
        return length
    return min(length, -(-length // (count * multiple)) * multiple)


def take_block(tree: T, start: Array | int, size: int, axis: int = 0) -> T:
    """The same window of every array in `tree`."""
    return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, size, axis), tree)


def fold_blocks(step: Callable[[T, Any, Array | None], T], initial: T, length: int, size: int) -> T:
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


def sum_blocks(term: Callable[[Any, Array | None], T], length: int, size: int) -> T:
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


def map_blocks(block: Callable[[Any], T], length: int, size: int) -> T:
    """Join the results of `block(start)` along their first axis."""
    if size == length:
        return block(0)
    block = jax.jit(block, inline=True)
    empty = jax.tree.map(lambda s: jnp.zeros((length, *s.shape[1:]), s.dtype), jax.eval_shape(block, 0))

    def write(joined: T, start: Array, _: Array | None) -> T:
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, 0), joined, block(start)
        )

    return fold_blocks(write, empty, length, size)
