"""The careful solve for just those members of a batch whose fast solve does not stand."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._machine import Machine
from jaxmlr._solve.single import Solver
from jaxmlr._solve.types import Problem, Settings, Solution


def repair(solution: Solution, trusted: Array, problem: Problem, settings: Settings, machine: Machine) -> Solution:
    """Solve again, a few at a time, wherever `trusted` is false: (problems,), or (problems, m) for single outputs."""
    (d, n), m = problem.x.shape[1:], problem.y.shape[2]
    per_output = trusted.ndim == 2
    size = machine.members_per_block(d * (n + (1 if per_output else m)))
    size = min(size, trusted.size, 16 if machine.platform == "cpu" else 256)
    if size == 0:
        return solution

    def careful(where: tuple[Array, ...]) -> Solution:
        member = _one_output(problem, *where) if per_output else _one_problem(problem, *where)
        solver = Solver.for_problem(member, settings, machine.times(size))
        mended = solver.careful(solver.measure())
        return jax.tree.map(lambda leaf: leaf[0], mended) if per_output else mended

    def mend(step: Array, solution: Solution) -> Solution:
        flat = pending[jnp.minimum(step * size + jnp.arange(size), failures - 1)]
        where = jnp.unravel_index(flat, trusted.shape)
        return jax.tree.map(lambda whole, part: whole.at[where].set(part), solution, jax.vmap(careful)(where))

    failures = (~trusted).sum()
    pending = lax.cond(
        failures > 0, lambda: jnp.flatnonzero(~trusted, size=trusted.size), lambda: jnp.zeros(trusted.size, int)
    )
    return lax.fori_loop(0, -(-failures // size), mend, solution)


def _one_problem(problem: Problem, index: Array) -> Problem:
    return jax.tree.map(lambda leaf: leaf[index if len(leaf) > 1 else 0], problem)


def _one_output(problem: Problem, index: Array, output: Array) -> Problem:
    """One output of one problem, gathered directly so that no whole y is copied."""
    member = _one_problem(problem, index)
    y, weights = jax.tree.map(lambda leaf: leaf[index if len(leaf) > 1 else 0, :, output][:, None], problem[1:3])
    ridge = jax.tree.map(lambda leaf: leaf[output if len(leaf) > 1 else 0][None], member.ridge)
    return member._replace(y=y, weights=weights, ridge=ridge)
