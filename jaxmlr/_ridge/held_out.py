"""Held-out errors for all ridges and outputs, from one decomposition of each training set."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._blocks import even_size, map_blocks, sum_blocks, take_block
from jaxmlr._linalg import nonzero, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import Precision
from jaxmlr._products.contract import Rows
from jaxmlr._products.moments import Moments
from jaxmlr._products.rows import read, root_weigh, rows_of
from jaxmlr._ridge.folds import PADDING, Folds
from jaxmlr._seal import sealed
from jaxmlr._solve.many import add_outputs, factor_inputs, has_many_outputs
from jaxmlr._solve.single import Solver, is_wide
from jaxmlr._solve.types import Factored, Problem, Settings

_NO_DERIVATIVE = (
    "fit_ridge_cv is not differentiable, because its choice of ridge is discrete. Choose the ridge on "
    "jax.lax.stop_gradient of the data, and pass it to jaxmlr.fit."
)


@sealed(_NO_DERIVATIVE)
def fold_errors(machine: Machine, problem: Problem, ridges: Any, folds: Folds, *, settings: Settings) -> Array:
    """(folds, ridges, m)."""
    precision = Precision.of(problem.x.dtype, settings.dtype, machine).without_refinement()

    (count, length), n, m = folds.train.shape, problem.x.shape[1], problem.y.shape[1]
    many_outputs = has_many_outputs(length, n, m, machine) and count * n * min(length, n) <= 1 << 26
    # Tall data is weighted in place, so that it is not copied.
    select = _gather if many_outputs or is_wide(length, n, settings.fit_intercept) else _weigh_in_place

    def solver_for(train: Array) -> Solver:
        return _solver(select(problem, train, machine), ridges, precision, settings, machine)

    def one_fold(fold: Folds, factored: Factored | None) -> Array:
        solver = solver_for(fold.train)
        if factored is None:
            moments = solver.measure()
            factored = solver.factor(moments, solver.ridges.min(), spectral=True)
        else:
            moments, factored = add_outputs(solver, factored)
        gains = factored.gains(solver.ridges)

        def residuals(design: Array, _: Array) -> Callable[[Array, Array], Array]:
            return lambda y, targets: y.astype(settings.dtype) - _smooth(design, gains, targets, settings.dtype)

        return _score(problem, fold.test, solver, moments, factored, residuals)

    # All the decompositions come first, because LAPACK's threads slow down whatever follows one.
    factors = lax.map(lambda train: factor_inputs(solver_for(train)), folds.train) if many_outputs else None
    return lax.map(lambda fold: one_fold(*fold), (folds, factors))


@sealed(_NO_DERIVATIVE)
def leave_one_out_errors(machine: Machine, problem: Problem, ridges: Any, *, settings: Settings) -> Array:
    """(ridges, m). Leaving out row i turns its residual r_i into r_i / (1 - h_i), with h_i its leverage.

    Both r and 1 - h are written as what no ridge explains plus what this ridge gives up, so that neither
    cancels when a small ridge nearly interpolates.
    """
    precision = Precision.of(problem.x.dtype, settings.dtype, machine).without_refinement()
    solver = _solver(problem, ridges, precision, settings, machine)
    moments, ridges = solver.measure(), solver.ridges
    factored = solver.with_ridge(jnp.append(ridges, 1)).factor(moments, jnp.zeros_like(ridges[0]), spectral=True)
    given_up = factored.softness * factored.gains(ridges)  # 1 / (σ² + ridge)
    largest = nonzero(given_up.max(1, keepdims=True))
    given_up, strength = given_up / largest, ridges[:, None] * largest
    unit = jnp.sqrt(factored.share)
    factored = factored._replace(factor=factored.factor / unit, targets=factored.targets / unit)

    def residuals(design: Array, weights: Array) -> Callable[[Array, Array], Array]:
        free = 1 - squares(design).sum(1) - settings.fit_intercept * weights / nonzero(moments.weight)
        # A row that has a direction to itself is all ridge, which then cancels, even if it is zero.
        alone = free < 16 * precision.result_eps
        own_strength = jnp.where(alone, 1, strength)
        divisor = nonzero(jnp.where(alone, 0, free) + own_strength * (given_up @ squares(design).T))
        of_rest, of_ridge = (jnp.asarray(part / divisor, settings.dtype)[..., None] for part in (~alone, own_strength))

        def of_outputs(y: Array, targets: Array) -> Array:
            rest = (y - design @ targets.T).astype(settings.dtype)
            return of_rest * rest + of_ridge * _smooth(design, given_up, targets, settings.dtype)

        return of_outputs

    return _score(problem, jnp.arange(problem.x.shape[0]), solver, moments, factored, residuals)


def _solver(problem: Problem, ridges: Any, precision: Precision, settings: Settings, machine: Machine) -> Solver:
    rows = rows_of(problem.x, problem.y, problem.weights, settings.fit_intercept, machine)
    return Solver.of(rows, ridges, None, precision, settings, machine)


def _gather(problem: Problem, indices: Array, machine: Machine) -> Problem:
    """These rows; PADDING gives a row of weight zero."""
    x, y, weights = jax.tree.map(lambda leaf: leaf[jnp.maximum(indices, 0)], problem[:3])
    counts = indices[:, None] != PADDING
    return Problem(x, y, counts if weights is None else jnp.where(counts, weights.astype(machine.widest), 0))


def _weigh_in_place(problem: Problem, indices: Array, machine: Machine) -> Problem:
    """All the rows, each weighted by how often it is among `indices`."""
    counts = jnp.zeros((problem.x.shape[0], 1), machine.widest).at[indices, 0].add(indices != PADDING)
    weights = 1 if problem.weights is None else problem.weights.astype(machine.widest)
    return problem._replace(weights=jnp.where(counts > 0, counts * weights, 0))


def _smooth(design: Array, gains: Array, targets: Array, dtype: Any) -> Array:
    """design · diag(gains[r]) · targetsᵀ for each r, as one product: (ridges, rows, outputs)."""
    design, gains, targets = (part.astype(dtype) for part in (design, gains, targets))
    if len(targets) < len(design) // 4:
        return jnp.einsum("ik,rmk->rim", design, gains[:, None] * targets)
    return (gains[:, None] * design) @ targets.T


def _score(
    problem: Problem, indices: Array, solver: Solver, moments: Moments, factored: Factored, residuals: Any
) -> Array:
    """(ridges, m) the squared residuals of these rows, summed in blocks of rows and of outputs.

    `residuals(design, weights)` gets a block of weighted, centred rows of x in the factor's coordinates,
    and returns the function from a block of such y and its targets to (ridges, rows, outputs).
    """
    machine, m, count = solver.machine, problem.y.shape[1], len(solver.ridges)
    budget = 4 * machine.block_elements // count
    outputs = even_size(m, max(256, budget // 4096))
    size = even_size(len(indices), max(128, budget // max(outputs, len(factored.share) // 2)))

    def row_block(start: Any, fresh: Array | None) -> Array:
        chosen = take_block(indices, start, size)
        x, y, weights = _gather(problem, chosen if fresh is None else jnp.where(fresh, chosen, PADDING), machine)[:3]
        u, v, w = read(Rows(x, y, weights[:, 0], moments.x_origin, moments.y_origin), machine)
        assert w is not None
        of_outputs = residuals(root_weigh(u - moments.x_mean, w) @ factored.factor, w)
        v = root_weigh(v - moments.y_mean, w) + jnp.where(w >= 0, 0, jnp.nan)[:, None]

        def output_block(first: Any) -> Array:
            misses = of_outputs(take_block(v, first, outputs, axis=1), take_block(factored.targets, first, outputs))
            return squares(misses).sum(1).T

        return map_blocks(output_block, m, outputs).astype(machine.widest)

    errors = sum_blocks(row_block, len(indices), size).T
    return jnp.where(solver.valid_options[:, None] & moments.valid_outputs(), errors, jnp.nan).astype(
        solver.settings.dtype
    )
