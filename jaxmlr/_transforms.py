"""Small devices for code that runs under JAX's transformations."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

T = TypeVar("T")


def over_problems(function: Callable[..., T], depth: int, in_axes: Any = 0) -> Callable[..., T]:
    """`function` of one problem, vmapped over `depth` leading axes."""
    for _ in range(depth):
        function = jax.vmap(function, in_axes)
    return function


@custom_vmap
def in_any_problem(flags: Array) -> Array:
    """Whether any flag is set, across every enclosing `vmap` too.

    A batched predicate would make `cond` run both branches, and `while_loop` copy its state at each step.
    """
    return flags.any()


in_any_problem.def_vmap(lambda size, batched, flags: (in_any_problem(flags), False))


def keep_or_redo(keep: Array, result: T, redo: Callable[[], T]) -> T:
    """`result` if `keep`, or else `redo()`, which under `vmap` runs only if some problem needs it."""

    def mend() -> T:
        return jax.tree.map(lambda old, new: jnp.where(keep, old, new), result, redo())

    return lax.cond(in_any_problem(~keep), mend, lambda: result)


def has_moved(tangent: Any) -> bool:
    """Whether an argument of a `custom_jvp` rule with symbolic zeros is being differentiated."""
    return not all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))
