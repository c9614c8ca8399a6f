"""Many problems, or outputs with their own weights: solve all fast, then repair the few that need care."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._blocks import even_size, map_blocks, take_block
from jaxmlr._machine import Machine
from jaxmlr._precision import Precision, is_complex
from jaxmlr._products.contract import Rows
from jaxmlr._products.masked import masked_sums
from jaxmlr._products.moments import gram_moments
from jaxmlr._products.rows import at_least_one_row, choose_origin, is_mask, rows_of
from jaxmlr._seal import sealed
from jaxmlr._solve.many import can_project, solve_many_outputs
from jaxmlr._solve.report import origin_terms
from jaxmlr._solve.single import Solver, is_wide
from jaxmlr._solve.types import Problem, Settings, Solution
from jaxmlr._transforms import over_problems


@sealed("the solver is differentiated by its implicit rule only")
def solve_problems(machine: Machine, problem: Problem, *, settings: Settings) -> Solution:
    """Solve a Problem whose leading axes broadcast. The origin keeps the leading shape of x."""
    machine = machine._replace(sample_axes=settings.sample_axes)
    depth = problem.x.ndim - 2
    x, y, weights = at_least_one_row(problem.x, problem.y, problem.weights)
    problem = problem._replace(x=x, y=y, weights=weights)
    origin = _shared_origin(problem, settings, machine) if settings.fit_intercept else None
    lead = jnp.broadcast_shapes(*(leaf.shape[:depth] for leaf in jax.tree.leaves(problem)))

    def flatten(leaf: Array) -> Array:
        own = leaf.shape[:depth] if math.prod(leaf.shape[:depth]) == 1 else lead
        return jnp.broadcast_to(leaf, own + leaf.shape[depth:]).reshape(math.prod(own), *leaf.shape[depth:])

    solution = _solve_flat(
        jax.tree.map(flatten, problem), jax.tree.map(flatten, origin), math.prod(lead), settings, machine
    )
    solution = jax.tree.map(lambda leaf: leaf.reshape(lead + leaf.shape[1:]), solution)
    return solution if origin is None else solution._replace(origin=origin_terms(origin, problem.x.dtype, settings))


def _shared_origin(problem: Problem, settings: Settings, machine: Machine) -> Array:
    """One origin for each x, common to all the problems and outputs that use that x."""
    lead, weights = problem.x.shape[:-2], problem.weights
    own_shape = (*problem.x.shape[:-1], 1)
    if weights is not None and weights.shape != own_shape:
        counts = weights if is_mask(weights) else weights.astype(machine.widest) > 0
        sharing = tuple(axis for axis, size in enumerate(own_shape) if size == 1)
        weights = jnp.broadcast_to(counts.any(sharing, keepdims=True), own_shape)
    everywhere = machine._replace(sample_axes=settings.sample_axes + settings.output_axes)
    return over_problems(lambda x, w: choose_origin(x, w, everywhere), len(lead))(problem.x, weights)


def _solve_flat(problem: Problem, origin: Array | None, count: int, settings: Settings, machine: Machine) -> Solution:
    """Solve `count` problems. Each array has a first axis of that length, or of length 1 if they share it."""
    (d, n), m = problem.x.shape[1:], problem.y.shape[2]
    per_output = problem.weights is not None and problem.weights.shape[2] > 1
    if count == 1 and not per_output:
        problem, origin = jax.tree.map(lambda leaf: leaf[0], (problem, origin))
        solver = _solver(problem, origin, settings, machine)
        solution = solve_many_outputs(solver) if can_project(solver) else solver.solve(solver.measure())
        return jax.tree.map(lambda leaf: leaf[None], solution)

    size = even_size(count, _members(d * (n + m) + 4 * n * min(n, d) * (m if per_output else 1), machine))
    fast = _fast_per_output if per_output else _fast

    def block(start: Any) -> tuple[Solution, Array]:
        return _vmap_over(
            lambda problem, origin: fast(problem, origin, settings, machine.times(size)),
            (problem, origin),
            lambda leaf: take_block(leaf, start, size) if size < count else leaf,
            size,
        )

    return _repair(*map_blocks(block, count, size), problem, origin, settings, machine)


def _members(elements: int, machine: Machine) -> int:
    """How many problems of this many elements to work on at once."""
    # An accelerator's kernels read the rows in place, so there a block can be far larger than a temporary.
    budget = machine.block_elements * (2 if machine.platform == "cpu" else 8)
    return max(1, budget // (elements * machine.members))


def _vmap_over(function: Any, arrays: tuple[Any, ...], select: Any, size: int) -> Any:
    """vmap `function` over `select(leaf)` of the arrays that have members, sharing those of length 1."""
    axes = jax.tree.map(lambda leaf: None if len(leaf) == 1 else 0, arrays)
    members = jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else select(leaf), arrays)
    return jax.vmap(function, axes, axis_size=size)(*members)


def _solver(problem: Problem, origin: Any, settings: Settings, machine: Machine, y_origin: Any = None) -> Solver:
    rows = rows_of(problem.x, problem.y, problem.weights, settings.fit_intercept, machine, (origin, y_origin))
    precision = Precision.of(problem.x.dtype, settings.dtype, machine)
    return Solver.of(rows, problem.ridge, problem.rcond, precision, settings, machine)


def _fast(problem: Problem, origin: Array | None, settings: Settings, machine: Machine) -> tuple[Solution, Array]:
    solver = _solver(problem, origin, settings, machine)
    return solver.fast(solver.measure())


def _fast_per_output(
    problem: Problem, origin: Array | None, settings: Settings, machine: Machine
) -> tuple[Solution, Array]:
    """`_fast` for weights (d, m): the single-row regression, vmapped over blocks of outputs."""
    (d, n), m = problem.x.shape, problem.y.shape[1]
    is_real = not is_complex(settings.dtype)
    one_product = is_real and m >= 16 and n <= 128 and not is_wide(d, n, settings.fit_intercept)
    # The one product needs a few hundred outputs to run at full speed, and reads the rows in blocks itself.
    size = even_size(m, max(256, _members(8 * (n * n + d), machine)) if one_product else _members(d * n, machine))

    def block(start: Any) -> tuple[Solution, Array]:
        y, weights = take_block((problem.y, problem.weights), start, size, axis=1)
        ridge = jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else take_block(leaf, start, size), problem.ridge)
        part = problem._replace(y=y, weights=weights, ridge=ridge)
        columns, axes = part.single_outputs()
        y_origin = choose_origin(y, weights, machine) if settings.fit_intercept else None
        sums = masked_sums(Rows(part.x, y, weights, origin, y_origin), machine) if one_product else None

        def row(problem: Problem, y_origin: Array | None, sums: Any) -> tuple[Solution, Array]:
            solver = _solver(problem, origin, settings, machine.times(size), jax.tree.map(jnp.atleast_1d, y_origin))
            assert solver.rows is not None
            moments = solver.measure() if sums is None else gram_moments(solver.rows, solver.machine, sums)
            solution, trusted = solver.fast(moments)
            return jax.tree.map(lambda leaf: leaf[0], solution), trusted

        return jax.vmap(row, (axes, 0, 0))(columns, y_origin, sums)

    return map_blocks(block, m, size)


def _repair(
    solution: Solution, trusted: Array, problem: Problem, origin: Array | None, settings: Settings, machine: Machine
) -> Solution:
    """Solve again with care wherever `trusted`, (count,) or (count, m), is false, a few members at a time."""
    (d, n), m = problem.x.shape[1:], problem.y.shape[2]
    per_output = trusted.ndim == 2
    size = min(
        trusted.size, 16 if machine.platform == "cpu" else 256, _members(d * (n + (1 if per_output else m)), machine)
    )
    if size == 0:
        return solution

    def careful(where: tuple[Array, ...]) -> Solution:
        member, shared_origin = jax.tree.map(lambda leaf: leaf[where[0] if len(leaf) > 1 else 0], (problem, origin))
        if per_output:
            member = _one_output(problem, member, where)
        # Its own origin, because the shared one may be far from this member's rows.
        solver = _solver(member, None, settings, machine.times(size))
        mended = solver.careful(solver.measure())
        if solver.rows is not None and solver.rows.x_origin is not None:
            shift = (shared_origin - solver.rows.x_origin).astype(settings.dtype)
            mended = mended._replace(level=mended.level + mended.coef @ shift)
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


def _one_output(problem: Problem, member: Problem, where: tuple[Array, ...]) -> Problem:
    """Output `where[1]` of `member`, gathered straight from `problem` so that no whole y is copied."""

    def column(leaf: Array) -> Array:
        return leaf[where[0] if len(leaf) > 1 else 0, :, where[1]][:, None]

    y, weights = jax.tree.map(column, (problem.y, problem.weights))
    ridge = jax.tree.map(lambda leaf: leaf[where[1] if len(leaf) > 1 else 0][None], member.ridge)
    return member._replace(y=y, weights=weights, ridge=ridge)
