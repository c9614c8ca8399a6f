"""Control flow that stays cheap under `vmap`."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.unstable import SymbolicZero, custom_vmap

T = TypeVar("T")


def over_problems(function: Callable[..., T], depth: int, in_axes: Any = 0) -> Callable[..., T]:
    """`function` of one problem, vmapped over `depth` leading axes."""
    for _ in range(depth):
        function = jax.vmap(function, in_axes)
    return function


def vmap_sharing(function: Callable[..., T], size: int, *arrays: object) -> T:
    """vmap `function` over first axes of length `size`. All members share an array whose first axis has length 1."""
    axes = jax.tree.map(lambda leaf: None if len(leaf) == 1 else 0, arrays)
    members = jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else leaf, arrays)
    return jax.vmap(function, axes, axis_size=size)(*members)


def flatten_problems(arrays: T, lead: tuple[int, ...]) -> T:
    """Leading axes that broadcast to `lead` as one axis, which has length 1 in an array that all problems share."""

    def flatten(leaf: Array) -> Array:
        own, rest = leaf.shape[: len(lead)], leaf.shape[len(lead) :]
        own = own if math.prod(own) == 1 else lead
        return jnp.broadcast_to(leaf, own + rest).reshape(math.prod(own), *rest)

    return jax.tree.map(flatten, arrays)


@custom_vmap
def in_any_problem(flags: Array) -> Array:
    """Whether any flag is set, across every enclosing `vmap` too.

    A batched predicate would make `cond` run both branches, and `while_loop` copy its state at each step.
    """
    return flags.any()


in_any_problem.def_vmap(lambda size, batched, flags: (in_any_problem(flags), False))


def keep_or_redo(keep: Array, result: T, redo: Callable[[], T]) -> T:
    """`result` where `keep`, and elsewhere `redo()`, which runs only if some problem needs it."""
    return lax.cond(in_any_problem(~keep), lambda: select(keep, result, redo()), lambda: result)


def select(chosen: Array, first: T, second: T) -> T:
    """`first` where `chosen`, which is a scalar or runs along the first axis of every array, and elsewhere `second`."""
    return jax.tree.map(
        lambda a, b: jnp.where(chosen.reshape(chosen.shape + (1,) * (a.ndim - chosen.ndim)), a, b), first, second
    )


def has_moved(tangent: object) -> bool:
    """Whether an argument of a `custom_jvp` rule with symbolic zeros is being differentiated."""
    return not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))
