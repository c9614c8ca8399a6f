"""The solver under a caller's `vmap`: columns of one y stay one problem, so the work on x is done once."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.programs import ledger
from jaxmlr._jax.unstable import custom_vmap
from jaxmlr._solve.options import Settings
from jaxmlr._transforms.batch import Method, solve_problems
from jaxmlr._transforms.sharding import on_member_shards

T = TypeVar("T")


@functools.cache
def batchable_solver(method: Method[T], settings: Settings) -> Callable[[Problem], tuple[T, Array | None]]:
    """`solve_problems`, for which a `vmap` is one more leading axis, or more outputs if x is not mapped."""

    @custom_vmap
    def solve(problem: Problem) -> tuple[T, Array | None]:
        return solve_problems(problem, method=method, settings=settings)

    def members(mapped: set[str], problem: Problem) -> object:
        (size,), m = jnp.broadcast_shapes(*(leaf.shape[:1] for leaf in jax.tree.leaves(problem))), problem.y.shape[-1]
        own_weights = problem.weights is not None and problem.weights.shape[-1] == m and "weights" in mapped
        can_fold = own_weights or ("y" in mapped and "weights" not in mapped)
        # A derivative keeps the one factor of one ridge, which several ridges on one Gram matrix do not have.
        can_fold &= own_weights or not (settings.uses_inverse and "ridge" in mapped)
        if size <= 1 or mapped & {"x", "rcond"} or not can_fold:
            return solve(problem)
        folded = solve(_fold(problem, mapped, size))
        return jax.tree.map(lambda leaf: _unfold(leaf, size, m, axis=problem.x.ndim - 3), folded)

    def members_of_shard(mapped: set[str], problem: Problem) -> object:
        size = max(map(len, jax.tree.leaves(problem)))
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (size, *leaf.shape[1:])), members(mapped, problem))

    @solve.def_vmap
    def rule(size: int, in_batched: list[Problem], problem: Problem) -> tuple[object, object]:
        mapped = {name for name, flags in in_batched[0]._asdict().items() if any(jax.tree.leaves(flags))}
        problem = jax.tree.map(lambda leaf, flag: leaf if flag else leaf[None], problem, in_batched[0])
        results = on_member_shards(functools.partial(members_of_shard, mapped), problem) or members(mapped, problem)
        flags = jax.tree.map(lambda leaf: len(leaf) == size, results)
        return jax.tree.map(lambda leaf, flag: leaf if flag else leaf[0], results, flags), flags

    return solve


ledger.releases.append(batchable_solver.cache_clear)


def _fold(problem: Problem, mapped: set[str], size: int) -> Problem:
    """Move the first axis, of length `size` or 1, into the axis of the outputs."""
    m = problem.y.shape[-1]

    def fold(values: Numbers | None, differs: bool) -> Numbers:
        if values is None or not (differs or values.shape[-1] > 1):
            return jax.tree.map(lambda leaf: leaf[0], values)
        axis = values.ndim - 1

        def fold_leaf(leaf: Array) -> Array:
            before, after = leaf.shape[1:axis], leaf.shape[axis + 1 :]
            whole = jnp.broadcast_to(leaf, (size, *before, m, *after))
            return jnp.moveaxis(whole, 0, axis - 1).reshape(*before, size * m, *after)

        return jax.tree.map(fold_leaf, values)

    x, rcond = jax.tree.map(lambda leaf: leaf[0], (problem.x, problem.rcond))
    weights, ridge = fold(problem.weights, "weights" in mapped), fold(problem.ridge, "ridge" in mapped)
    return Problem(x, fold(problem.y, True), weights, ridge, rcond)


def _unfold(leaf: Array, size: int, m: int, axis: int) -> Array:
    """Undo `_fold` on a result. What all outputs share gets a first axis of length 1."""
    if leaf.shape[axis] == 1:
        return leaf[None]
    return jnp.moveaxis(leaf.reshape(*leaf.shape[:axis], size, m, *leaf.shape[axis + 1 :]), axis, 0)
