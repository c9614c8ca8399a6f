"""The way in for a checked problem: onto its devices, and into the differentiable solver."""

import jax
import jax.numpy as jnp

from jaxmlr._inputs.problem import Problem
from jaxmlr._solve.options import Settings
from jaxmlr._solve.report import Solution
from jaxmlr._transforms.batch import Solver
from jaxmlr._transforms.derivative import solve
from jaxmlr._transforms.sharding import Layout


def solve_everywhere(solver: Solver, problem: Problem, settings: Settings, layout: Layout | None) -> Solution:
    """`solver`, which knows one problem's moments, on any problem whose ridge and rcond all leading axes share."""
    settings = settings._replace(sample_axes=layout.samples if layout else ())

    def on_shard(shard: Problem) -> Solution:
        lead = shard.x.shape[:-2]
        ridge, rcond = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, lead + leaf.shape), (shard.ridge, shard.rcond))
        return solve(solver, settings, shard._replace(ridge=ridge, rcond=rcond))

    if layout is None:
        return on_shard(problem)
    each = layout.spec(layout.outputs)
    return layout.run(
        on_shard, problem, Solution._make((each, each if problem.has_own_weights else layout.spec(), each))
    )
