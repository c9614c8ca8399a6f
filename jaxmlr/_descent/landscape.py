"""The error surface that a descent walks on, the loop that records the walk, and its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._linalg import nonzero, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import Precision
from jaxmlr._products.moments import Moments, row_moments, triangle_moments
from jaxmlr._products.rows import rows_of
from jaxmlr._quadratic import restore, stow
from jaxmlr._seal import sealed
from jaxmlr._solve.rank import shifted_norms
from jaxmlr._solve.report import origin_terms, report
from jaxmlr._solve.single import Solver, is_wide
from jaxmlr._solve.types import Problem, Settings, Solution, Status
from jaxmlr._transforms import in_any_problem

NO_DERIVATIVE = "fit_descent is not differentiable. jaxmlr.fit finds the same answer, and is."
LARGEST_SQUARE = 4096  # beyond this in both d and n, no square matrix is formed, so rank is not tested


class Landscape(NamedTuple):
    """One problem's penalised error, as a function of the coefficients.

    Attributes:
        moments: they hold the rows themselves when n is large.
        ridge: (1|m,).
        valid: (m,) the outputs that no bad value touches.
        rank: (1|m,).
        basis: (n, k) spans the directions that the data determine; None if they were not looked for.
    """

    moments: Moments
    ridge: Array
    valid: Array
    rank: Array
    basis: Array | None

    def loss(self, coef: Array) -> Array:
        """The penalised E_MLR, with each intercept at its best."""
        return (self.moments.scatter.errors(coef) + self.ridge * squares(coef).sum(1)).sum()

    def curvature(self, direction: Array) -> Array:
        """Half the second derivative of `loss` along each row of `direction`."""
        return self.moments.scatter.without_y().errors(direction) + self.ridge * squares(direction).sum(1)

    def units(self) -> Array:
        """(1|m, n) the scales that standardise the columns."""
        return nonzero(jnp.hypot(self.moments.scatter.x_norms(), jnp.sqrt(self.ridge)[:, None]))

    def project(self, vectors: Array) -> Array:
        return vectors if self.basis is None else (vectors @ self.basis) @ self.basis.T

    def steepness(self, gradient: Array) -> Array:
        """(m,) the size of each row of a gradient, whatever the columns' units."""
        return jnp.linalg.norm(self.project(gradient) / self.units(), axis=1)

    def steepness_at_zero(self) -> Array:
        zero = jnp.zeros((len(self.valid), len(self.moments.x_mean)), self.ridge.dtype)
        return self.steepness(jax.grad(self.loss)(zero))


class Path(NamedTuple):
    """Where a descent ended. An intercept of None stands for the best one."""

    coef: Any
    intercept: Array | None
    converged: Array
    steps: Array
    history: Array


@sealed(NO_DERIVATIVE)
def survey(machine: Machine, problem: Problem, *, settings: Settings) -> Landscape:
    """Read the data, once."""
    rows = rows_of(problem.x, problem.y, problem.weights, settings.fit_intercept, machine)
    (d, n), precision = rows.x.shape, Precision.of(rows.x.dtype, settings.dtype, machine)
    solver = Solver.of(rows, problem.ridge, None, precision, settings, machine)
    if min(d, n) > LARGEST_SQUARE:
        moments, basis = row_moments(rows, machine), None
        rank = jnp.minimum((shifted_norms(moments) > 0).sum(), moments.row_count - settings.fit_intercept)
        rank = jnp.where(solver.ridges > 0, n, rank)
    else:
        if is_wide(d, n, settings.fit_intercept) or precision.gram_suffices:
            moments = solver.measure()
        else:
            moments, solver = triangle_moments(rows, machine), solver.without_rows()
        factored = solver.factor(moments, solver.ridges.min(), spectral=False)
        basis, rank = factored.basis, factored.rank_under(solver.ridge, moments.row_count)
    valid = moments.valid_outputs() & solver.valid_options
    return stow(Landscape(moments, solver.ridges, valid, rank.astype(jnp.int32), basis))


def walk(step: Callable[[Any], Any], state: Any, max_steps: int) -> tuple[Any, Array, Array]:
    """Repeat `step` while any of `state.active` is true. Returns the state, the steps and each `state.error`."""

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, state, steps, history = carry
        following = step(state)
        return index + 1, following, steps + state.active.any(), history.at[index + 1].set(following.error)

    def unfinished(carry: tuple[Any, ...]) -> Array:
        return (carry[0] < max_steps) & in_any_problem(carry[1].active)

    zero = jnp.zeros((), jnp.int32)
    start = (zero, state, zero, jnp.full(max_steps + 1, state.error))
    last, state, steps, history = lax.while_loop(unfinished, advance, start)
    return state, steps, jnp.where(jnp.arange(max_steps + 1) > last, state.error, history)


@sealed(NO_DERIVATIVE)
def finish(machine: Machine, landscape: Landscape, path: Path, *, settings: Settings) -> Solution:
    landscape, path = restore((landscape, path), machine)
    moments, coef = landscape.moments, landscape.project(path.coef)
    miss = 0 if path.intercept is None else moments.miss(path.coef, path.intercept)
    errors = moments.scatter.errors(coef) + moments.weight * miss**2
    solution = report(
        moments._replace(y_mean=moments.y_mean + miss), coef, errors, landscape.rank, landscape.valid, settings
    )
    status = jnp.where(landscape.valid & ~path.converged, Status.NOT_CONVERGED, solution.status)
    origin = origin_terms(moments.x_origin, jnp.float64, settings) if settings.fit_intercept else None
    return solution._replace(status=status.astype(jnp.int32), origin=origin)
