"""Results for several ridges, from as few factors as will serve them: usually one."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.batching import in_any_problem, select
from jaxmlr._moments.source import Source
from jaxmlr._solve.factor import Factor
from jaxmlr._solve.factorize import factorize
from jaxmlr._solve.options import Effort, Options

T = TypeVar("T")


def for_every_ridge(solve: Callable[[Options], tuple[T, Factor]], options: Options) -> T:
    """Call `solve`, whose results lead with an axis for the ridges, until some call's factor has served each ridge.

    So no ridge changes what another one gets.
    """
    ridges = options.ridges
    if len(ridges) == 1:
        return solve(options)[0]

    @jax.jit(inline=True)  # traced once for both the shapes and the loop
    def solve_from(least: Array) -> tuple[T, Array]:
        results, factor = solve(options._replace(ridges=jnp.maximum(ridges, least)))
        gives_up = (options.effort is Effort.FAST) & ~factor.is_trusted
        return results, factor.serves(ridges) | (ridges == least) | gives_up

    def solve_next(state: tuple[T, Array]) -> tuple[T, Array]:
        results, pending = state
        new, served = solve_from(jnp.where(pending, ridges, ridges.max()).min())
        merged = jax.tree.map(lambda a, b: select(pending & served, a, b) if len(a) == len(ridges) else a, new, results)
        return merged, pending & ~served

    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve_from, ridges[0])[0]), jnp.ones(len(ridges), bool)
    return lax.while_loop(lambda state: in_any_problem(state[1]), solve_next, start)[0]


def with_factors(source: Source, options: Options, use: Callable[[Factor, Options], T]) -> T:
    """`use(factor, options)` for every ridge."""

    def solve(options: Options) -> tuple[T, Factor]:
        factor = factorize(source, options)
        return use(factor, options), factor

    return for_every_ridge(solve, options)
