"""The solver under a caller's `vmap`: columns of one y stay one problem, so the work on x is done once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxmlr._sharding import on_member_shards
from jaxmlr._solve.batch import solve_problems
from jaxmlr._solve.types import Problem, Settings, Solution


@functools.cache
def batchable_solver(settings: Settings) -> Callable[[Problem], Solution]:
    @custom_vmap
    def solve(problem: Problem) -> Solution:
        return solve_problems(problem, settings=settings)

    def members(batched: Problem, problem: Problem) -> Solution:
        (size,), m = jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in jax.tree.leaves(problem))), problem.y.shape[-1]
        same_weights_form = problem.weights.shape[-1] == m if batched.weights else batched.y
        if size <= 1 or batched.x or batched.rcond or not same_weights_form:
            return solve(problem)
        folded = solve(_fold(problem, batched, size))
        return jax.tree.map(lambda leaf: _unfold(leaf, size, m, axis=problem.x.ndim - 3), folded)

    def members_of_shard(batched: Problem, problem: Problem) -> Solution:
        solution = members(batched, problem)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(solution.coef), *leaf.shape[1:])), solution)

    @solve.def_vmap
    def rule(size: int, in_batched: list[Problem], problem: Problem) -> tuple[Solution, Any]:
        batched = Problem(*(any(jax.tree.leaves(flags)) for flags in in_batched[0]))
        problem = jax.tree.map(lambda leaf, flag: leaf if flag else leaf[None], problem, in_batched[0])
        solution = on_member_shards(functools.partial(members_of_shard, batched), problem)
        solution = members(batched, problem) if solution is None else solution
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
