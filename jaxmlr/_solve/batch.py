"""Many problems, or outputs with their own weights: solve all fast, then repair the few that need care."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._blocks import even_size, map_blocks, take_block
from jaxmlr._machine import Machine
from jaxmlr._precision import is_complex
from jaxmlr._products.contract import Rows
from jaxmlr._products.masked import masked_sums
from jaxmlr._products.moments import gram_moments
from jaxmlr._products.origin import at_least_one_row, choose_origin
from jaxmlr._products.rows import is_mask
from jaxmlr._seal import sealed
from jaxmlr._solve.many import has_many_outputs, solve_many_outputs
from jaxmlr._solve.repair import repair
from jaxmlr._solve.report import as_terms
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
    origin = _shared_origin(problem, machine) if settings.fit_intercept else None
    lead = jnp.broadcast_shapes(*(leaf.shape[:depth] for leaf in jax.tree.leaves(problem)))

    def flatten(leaf: Array) -> Array:
        own = leaf.shape[:depth] if math.prod(leaf.shape[:depth]) == 1 else lead
        return jnp.broadcast_to(leaf, own + leaf.shape[depth:]).reshape(math.prod(own), *leaf.shape[depth:])

    solution = _solve_flat(
        jax.tree.map(flatten, problem), jax.tree.map(flatten, origin), math.prod(lead), settings, machine
    )
    solution = jax.tree.map(lambda leaf: leaf.reshape(lead + leaf.shape[1:]), solution)
    return (
        solution._replace(origin=as_terms(origin, settings))
        if origin is not None and settings.with_inverse
        else solution
    )


def _shared_origin(problem: Problem, machine: Machine) -> Array:
    """One origin for each x, common to all the problems and outputs that use that x."""
    lead, weights = problem.x.shape[:-2], problem.weights
    own_shape = (*problem.x.shape[:-1], 1)
    if weights is not None and weights.shape != own_shape:
        counts = weights if is_mask(weights) else weights.astype(machine.widest) > 0
        sharing = tuple(axis for axis, size in enumerate(own_shape) if size == 1)
        weights = jnp.broadcast_to(counts.any(sharing, keepdims=True), own_shape)
    return over_problems(lambda x, w: choose_origin(x, w, machine), len(lead))(problem.x, weights)


def _solve_flat(problem: Problem, origin: Array | None, count: int, settings: Settings, machine: Machine) -> Solution:
    """Solve `count` problems. Each array has a first axis of that length, or of length 1 if they share it."""
    (d, n), m = problem.x.shape[1:], problem.y.shape[2]
    per_output = problem.weights is not None and problem.weights.shape[2] > 1
    if count == 1 and not per_output:
        problem, origin = jax.tree.map(lambda leaf: leaf[0], (problem, origin))
        solver = Solver.for_problem(problem, settings, machine, origin)
        solution = solve_many_outputs(solver) if has_many_outputs(d, n, m, machine) else solver.solve(solver.measure())
        return jax.tree.map(lambda leaf: leaf[None], solution)

    size = even_size(count, machine.members_per_block(d * (n + m) + 4 * n * min(n, d) * (m if per_output else 1)))
    fast = _fast_per_output if per_output else _fast

    def block(start: Any) -> tuple[Solution, Array]:
        return _vmap_over(
            lambda problem, origin: fast(problem, origin, settings, machine.times(size)),
            (problem, origin),
            lambda leaf: take_block(leaf, start, size) if size < count else leaf,
            size,
        )

    return repair(*map_blocks(block, count, size), problem, settings, machine)


def _vmap_over(function: Any, arrays: tuple[Any, ...], select: Any, size: int) -> Any:
    """vmap `function` over `select(leaf)` of the arrays that have members, sharing those of length 1."""
    axes = jax.tree.map(lambda leaf: None if len(leaf) == 1 else 0, arrays)
    members = jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else select(leaf), arrays)
    return jax.vmap(function, axes, axis_size=size)(*members)


def _fast(problem: Problem, origin: Array | None, settings: Settings, machine: Machine) -> tuple[Solution, Array]:
    solver = Solver.for_problem(problem, settings, machine, origin)
    return solver.fast(solver.measure())


def _fast_per_output(
    problem: Problem, origin: Array | None, settings: Settings, machine: Machine
) -> tuple[Solution, Array]:
    """`_fast` for weights (d, m): the single-row regression, vmapped over blocks of outputs."""
    (d, n), m = problem.x.shape, problem.y.shape[1]
    is_real = not is_complex(settings.dtype)
    one_product = is_real and m >= 16 and n <= 128 and not is_wide(d, n, settings.fit_intercept)
    # The one product needs a few hundred outputs to run at full speed, and reads the rows in blocks itself.
    size = even_size(
        m, max(256, machine.members_per_block(8 * (n * n + d))) if one_product else machine.members_per_block(d * n)
    )

    def block(start: Any) -> tuple[Solution, Array]:
        y, weights = take_block((problem.y, problem.weights), start, size, axis=1)
        ridge = jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else take_block(leaf, start, size), problem.ridge)
        part = problem._replace(y=y, weights=weights, ridge=ridge)
        columns, axes = part.single_outputs()
        y_origin = choose_origin(y, weights, machine) if settings.fit_intercept else None
        sums = masked_sums(Rows(part.x, y, weights, origin, y_origin), machine) if one_product else None

        def row(problem: Problem, y_origin: Array | None, sums: Any) -> tuple[Solution, Array]:
            solver = Solver.for_problem(
                problem, settings, machine.times(size), origin, jax.tree.map(jnp.atleast_1d, y_origin)
            )
            assert solver.rows is not None
            moments = solver.measure() if sums is None else gram_moments(solver.rows, solver.machine, sums)
            solution, trusted = solver.fast(moments)
            return jax.tree.map(lambda leaf: leaf[0], solution), trusted

        return jax.vmap(row, (axes, 0, 0))(columns, y_origin, sums)

    return map_blocks(block, m, size)
