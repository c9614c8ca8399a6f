"""The way in for a checked problem: onto its devices, and into the differentiable solver."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmlr._inputs.problem import Problem
from jaxmlr._solve.options import Settings
from jaxmlr._solve.report import Solution
from jaxmlr._transforms.batch import Solver
from jaxmlr._transforms.derivative import differentiable
from jaxmlr._transforms.sharding import Layout


def transformed(solver: Solver, settings: Settings, layout: Layout | None) -> Callable[[Problem], Solution]:
    """`solver`, which knows one problem's moments, for any problem whose ridge and rcond all leading axes share."""
    settings = settings._replace(sample_axes=layout.samples if layout else ())

    def on_shard(shard: Problem) -> Solution:
        lead = shard.x.shape[:-2]
        ridge, rcond = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, lead + leaf.shape), (shard.ridge, shard.rcond))
        return differentiable(solver, settings, shard._replace(ridge=ridge, rcond=rcond))

    def on_mesh(mesh: Layout, problem: Problem) -> Solution:
        each = mesh.spec(mesh.outputs)
        return mesh.run(
            on_shard, problem, Solution._make((each, each if problem.has_own_weights else mesh.spec(), each))
        )

    return on_shard if layout is None else functools.partial(on_mesh, layout)
