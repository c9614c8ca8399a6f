"""The solver under a caller's `vmap`: columns of one y stay one problem, so the work on x is done once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxmlr._solve.batch import solve_problems
from jaxmlr._solve.types import Problem, Settings, Solution


@functools.cache
def batchable_solver(settings: Settings) -> Callable[[Problem], Solution]:
    @custom_vmap
    def solve(problem: Problem) -> Solution:
        return solve_problems(problem, settings=settings)

    @solve.def_vmap
    def rule(size: int, in_batched: list[Problem], problem: Problem) -> tuple[Solution, Any]:
        batched = Problem(*(any(jax.tree.leaves(flags)) for flags in in_batched[0]))
        problem = jax.tree.map(lambda leaf, flag: leaf if flag else leaf[None], problem, in_batched[0])
        m = problem.y.shape[-1]
        own_weights = batched.weights and problem.weights.shape[-1] == m
        if size > 1 and not (batched.x or batched.rcond) and (own_weights or (batched.y and not batched.weights)):
            solution = jax.tree.map(
                lambda leaf: _unfold(leaf, size, m, axis=problem.x.ndim - 3), solve(_fold(problem, batched, size))
            )
        else:
            solution = solve(problem)
        flags = jax.tree.map(lambda leaf: len(leaf) == size, solution)
        return jax.tree.map(lambda leaf, flag: leaf if flag else leaf[0], solution, flags), flags

    return solve


def _fold(problem: Problem, batched: Problem, size: int) -> Problem:
    """Move the first axis, of length `size` or 1, into the axis of the outputs."""
    m = problem.y.shape[-1]

    def fold(values: Any, is_batched: bool, always: bool = False) -> Any:
        if values is None or not (always or is_batched or values.shape[-1] > 1):
            return jax.tree.map(lambda leaf: leaf[0], values)
        axis = values.ndim - 1

        def fold_leaf(leaf: Array) -> Array:
            before, after = leaf.shape[1:axis], leaf.shape[axis + 1 :]
            whole = jnp.broadcast_to(leaf, (size, *before, m, *after))
            return jnp.moveaxis(whole, 0, axis - 1).reshape(*before, size * m, *after)

        return jax.tree.map(fold_leaf, values)

    x, rcond = jax.tree.map(lambda leaf: leaf[0], (problem.x, problem.rcond))
    y = fold(problem.y, batched.y, always=True)
    return Problem(x, y, fold(problem.weights, batched.weights), fold(problem.ridge, batched.ridge), rcond)


def _unfold(leaf: Array, size: int, m: int, axis: int) -> Array:
    """Undo `_fold` on a result. What all outputs share gets a first axis of length 1."""
    if leaf.shape[axis] == 1:
        return leaf[None]
    return jnp.moveaxis(leaf.reshape(*leaf.shape[:axis], size, m, *leaf.shape[axis + 1 :]), axis, 0)
