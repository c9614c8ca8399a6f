"""Held-out errors for all ridges and outputs, from one decomposition of each training set."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._blocks import even_size, map_blocks, sum_blocks, take_block
from jaxmlr._linalg import finite, nonzero, squares
from jaxmlr._machine import Machine
from jaxmlr._products.contract import Rows
from jaxmlr._products.moments import Moments
from jaxmlr._products.rows import read, root_weigh
from jaxmlr._ridge.folds import PADDING, Folds
from jaxmlr._seal import sealed, stow
from jaxmlr._solve.many import add_outputs, factor_inputs, has_many_outputs
from jaxmlr._solve.single import Solver, is_wide
from jaxmlr._solve.types import Factored, Problem, Settings

Residuals = Callable[[Array, Array], Array]  # from y (rows, ·) and its targets (·, k) to (ridges, rows, ·)

NO_DERIVATIVE = (
    "fit_ridge_cv is not differentiable, because its choice of ridge is discrete. Choose the ridge on "
    "jax.lax.stop_gradient of the data, and pass it to jaxmlr.fit."
)


@sealed(NO_DERIVATIVE)
def fold_errors(machine: Machine, problem: Problem, ridges: Any, folds: Folds, *, settings: Settings) -> Array:
    """(folds, ridges, m), stowed."""
    (count, length), n, m = folds.train.shape, problem.x.shape[1], problem.y.shape[1]
    many_outputs = has_many_outputs(length, n, m, machine) and count * n * min(length, n) <= 1 << 26
    # Tall data is weighted in place, so that it is not copied.
    select = _gather if many_outputs or is_wide(length, n, settings.fit_intercept) else _weigh_in_place

    def solver_for(train: Array) -> Solver:
        return _solver(select(problem, train, machine), ridges, settings, machine)

    def one_fold(fold: Folds, factored: Factored | None) -> Array:
        solver = solver_for(fold.train)
        if factored is None:
            moments = solver.measure()
            factored = solver.factor(moments, solver.ridges.min(), spectral=True)
        else:
            moments, factored = add_outputs(solver, factored)
        gains = factored.gains(solver.ridges)

        def residuals(x: Array, _: Array) -> Residuals:
            design = x @ factored.factor
            return lambda y, targets: y.astype(settings.dtype) - _smooth(design, gains, targets, settings.dtype)

        return _HeldOut(problem, fold.test, solver, moments).errors(residuals, factored.targets)

    # All the decompositions come first, because LAPACK's threads slow down whatever follows one.
    factors = lax.map(lambda train: factor_inputs(solver_for(train)), folds.train) if many_outputs else None
    return stow(lax.map(lambda fold: one_fold(*fold), (folds, factors)))


@sealed(NO_DERIVATIVE)
def leave_one_out_errors(machine: Machine, problem: Problem, ridges: Any, *, settings: Settings) -> Array:
    """(1, ridges, m), stowed. Leaving out row i turns its residual r_i into r_i / (1 - h_i), with h_i its leverage.

    Both r and 1 - h are written as what no ridge explains plus what this ridge gives up, so that neither
    cancels when a small ridge nearly interpolates.
    """
    solver = _solver(problem, ridges, settings, machine)
    moments, ridges = solver.measure(), solver.ridges
    # The singular values are needed even if all ridges are zero, and the careful solve skips them for that.
    with_spectrum = dataclasses.replace(solver, ridge=jnp.append(ridges, 1))
    factored = with_spectrum.factor(moments, jnp.zeros_like(ridges[0]), spectral=True)
    given_up = jnp.pad(factored.softness * factored.gains(ridges), ((0, 0), (0, 1)))  # 1 / (σ² + ridge)
    largest = nonzero(given_up.max(1, keepdims=True))
    given_up, strength = given_up / largest, ridges[:, None] * largest
    rows = _HeldOut(problem, jnp.arange(problem.x.shape[0]), solver, moments)

    def singular_vectors(x: Array, weights: Array) -> Array:
        of_intercept = jnp.sqrt(settings.fit_intercept * weights / nonzero(moments.weight))
        return jnp.column_stack([x @ (factored.factor / jnp.sqrt(factored.share)), of_intercept])

    def products(x: Array, y: Array, weights: Array) -> tuple[Array, Array]:
        vectors = singular_vectors(x, weights)
        return vectors.T @ vectors, y.T @ vectors

    # Leverages near 1 need the vectors orthonormal to the last digit, so measure how far they are from it.
    overlaps, targets = rows.sum(products, max(1024, machine.block_elements // sum(factored.targets.shape)))
    correction = 2 * jnp.eye(len(overlaps), dtype=overlaps.dtype) - overlaps
    correction = 2 * correction - correction @ overlaps @ correction

    def residuals(x: Array, weights: Array) -> Residuals:
        vectors = singular_vectors(x, weights)
        free = 1 - ((vectors @ correction) * vectors).sum(1)
        # A row that has a direction to itself is all ridge, which then cancels, even if it is zero.
        alone = free < solver.precision.gram_noise(len(overlaps))
        own_strength = jnp.where(alone, 1, strength)
        divisor = nonzero(jnp.where(alone, 0, free) + own_strength * (given_up @ squares(vectors).T))
        of_rest, of_ridge = (jnp.asarray(part / divisor, settings.dtype)[..., None] for part in (~alone, own_strength))

        def of_outputs(y: Array, targets: Array) -> Array:
            rest = (y - vectors @ targets.T).astype(settings.dtype)
            return of_rest * rest + of_ridge * _smooth(vectors, given_up, targets, settings.dtype)

        return of_outputs

    return stow(rows.errors(residuals, targets @ correction)[None])


def _solver(problem: Problem, ridges: Any, settings: Settings, machine: Machine) -> Solver:
    solver = Solver.for_problem(problem._replace(ridge=ridges), settings, machine)
    return dataclasses.replace(solver, precision=solver.precision.without_refinement())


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


class _HeldOut(NamedTuple):
    """The rows `indices` of a problem, seen from the means of a training set."""

    problem: Problem
    indices: Array
    solver: Solver
    moments: Moments

    def sum(self, term: Callable[[Array, Array, Array], Any], limit: int) -> Any:
        """Add up `term(x, y, weights)` over blocks of these rows, centred and scaled by the weights' roots."""
        machine, moments, size = self.solver.machine, self.moments, even_size(len(self.indices), limit)

        def block(start: Any, fresh: Array | None) -> Any:
            chosen = take_block(self.indices, start, size)
            part = _gather(self.problem, chosen if fresh is None else jnp.where(fresh, chosen, PADDING), machine)
            u, v, w = read(Rows(part.x, part.y, part.weights[:, 0], moments.x_origin, moments.y_origin), machine)
            weights = jnp.asarray(w, machine.widest)
            y = root_weigh(v - moments.y_mean, w) + jnp.where(weights >= 0, 0, jnp.nan)[:, None]
            return term(root_weigh(u - moments.x_mean, w), y, weights)

        return sum_blocks(block, len(self.indices), size)

    def errors(self, residuals: Callable[[Array, Array], Residuals], targets: Array) -> Array:
        """(ridges, m) the sums of the squares of `residuals(x, weights)(y, targets)`, in blocks of outputs too."""
        (m, k), machine = targets.shape, self.solver.machine
        budget = 4 * machine.block_elements // len(self.solver.ridges)
        outputs = even_size(m, max(256, budget // 4096))

        def term(x: Array, y: Array, weights: Array) -> Array:
            of_outputs = residuals(x, weights)

            def output_block(first: Any) -> Array:
                part, known = take_block(y, first, outputs, axis=1), take_block(targets, first, outputs)
                # Residuals are squared in the results' precision, so each output is first scaled into range.
                unit = nonzero(finite(jnp.maximum(jnp.abs(part).max(0), jnp.abs(known).max(1))))[:, None]
                return squares(of_outputs(part / unit.T, known / unit)).sum(1).T * unit**2

            return map_blocks(output_block, m, outputs)

        errors = self.sum(term, max(128, budget // max(outputs, k // 2))).T
        return jnp.where(self.solver.valid_options[:, None] & self.moments.valid_outputs(), errors, jnp.nan)
