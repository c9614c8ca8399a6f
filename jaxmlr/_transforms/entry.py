"""The way in for a solver that knows one problem's moments: the choice of program, and then onto the devices."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxmlr._inputs.problem import Data, Problem, checked
from jaxmlr._jax.programs import program
from jaxmlr._solve.options import Settings
from jaxmlr._solve.report import Solution
from jaxmlr._transforms.batch import Solver
from jaxmlr._transforms.derivative import differentiable
from jaxmlr._transforms.in_place import Finish, reads_in_place, solve_in_place
from jaxmlr._transforms.sharding import Layout, layout_of

T = TypeVar("T")


def solve_data(
    solver: Solver, finish: Finish[T], data: Data, settings: Settings, ridge: object = None, rcond: object = None
) -> T:
    """Measure the data, run `solver` on it and `finish` the solution, all in one compiled program."""
    if reads_in_place(data, settings, ridge, rcond):
        return solve_in_place(solver, finish, data, settings, ridge, rcond)
    problem = data.problem(ridge, rcond)
    return solve_problem(problem, solver=solver, finish=finish, settings=settings, layout=layout_of(problem))


@program
def solve_problem(
    problem: Problem, *, solver: Solver, finish: Finish[Any], settings: Settings, layout: Layout | None
) -> Any:
    """For any leading axes, mesh and transformation. All the problems share the ridge and rcond."""
    problem, one_output = checked(problem)
    settings = settings._replace(sample_axes=layout.samples if layout else ())

    def on_shard(shard: Problem) -> Solution:
        lead = shard.x.shape[:-2]
        ridge, rcond = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, lead + leaf.shape), (shard.ridge, shard.rcond))
        return differentiable(solver, settings, shard._replace(ridge=ridge, rcond=rcond))

    if layout is None:
        return finish(on_shard(problem), one_output)
    each = layout.spec(layout.outputs)
    specs = Solution._make((each, each if problem.has_own_weights else layout.spec(), each))
    return finish(layout.run(on_shard, problem, specs), one_output)
