"""The way in for a checked problem: onto its devices, and into the differentiable solver."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._sharding import Layout
from jaxmlr._solve.derivative import solve
from jaxmlr._solve.types import Problem, Settings, Solution


def least_squares(problem: Problem, fit_intercept: bool, layout: Layout | None, spread: bool = False) -> Solution:
    """Solve a problem whose ridge (1|m,) and rcond are common to all leading axes."""
    settings = Settings.of(problem.x.dtype, problem.y.dtype, fit_intercept)._replace(with_spread=spread)
    if layout is None:
        return _solve_local(problem, settings)
    settings = settings._replace(sample_axes=layout.samples)
    each = layout.spec(layout.outputs)
    by_weights = each if problem.weights is not None and problem.weights.shape[-1] > 1 else layout.spec()
    specs = Solution._make([each] * len(Solution._fields))._replace(centre=by_weights, spread=by_weights)  # type: ignore[arg-type]
    return layout.run(lambda shard: _solve_local(shard, settings), problem, specs)


def _solve_local(problem: Problem, settings: Settings) -> Solution:
    def for_each_problem(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, problem.x.shape[:-2] + leaf.shape)

    ridge, rcond = jax.tree.map(for_each_problem, (problem.ridge, problem.rcond))
    return solve(problem._replace(ridge=ridge, rcond=rcond), settings)
