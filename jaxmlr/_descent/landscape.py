"""The error surface that a descent walks on, the loop that records the walk, and its result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._linalg import column_norms, nonzero, squares
from jaxmlr._machine import Machine
from jaxmlr._products.moments import Moments, row_moments, triangle_moments
from jaxmlr._products.scatter import Gram
from jaxmlr._seal import restore, sealed, stow
from jaxmlr._solve.rank import shifted_norms
from jaxmlr._solve.report import report
from jaxmlr._solve.single import Solver, is_wide
from jaxmlr._solve.types import Factored, Problem, Settings, Solution, Status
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
        factored: tells which directions the data determine, and how far off the minimum is; None if too large.
    """

    moments: Moments
    ridge: Array
    valid: Array
    rank: Array
    factored: Factored | None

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
        return vectors if self.factored is None else self.factored.project(vectors)

    def size(self, vectors: Array) -> Array:
        """(m,) the standardised length of each row."""
        return column_norms((vectors * self.units()).T)

    def distance(self, gradient: Array) -> Array:
        """(m,) how far from the minimum a point with this gradient is.

        A small gradient alone proves little in a narrow valley, so the factor is consulted where there is one.
        """
        if self.factored is None:
            return self.size(gradient / self.units() ** 2) / 2
        return self.size(self.factored.apply(gradient, self.ridge)) / 2

    def blur(self) -> tuple[Array, Array]:
        """(1|m,) each: the rounding noise in `distance`, for a unit size of coef and of the residual."""
        norms, eps = self.moments.scatter.x_norms(), 8 * jnp.finfo(self.ridge.dtype).eps
        if self.factored is None:
            condition = of_x = jnp.sqrt(len(norms))
        else:
            factor, gains = self.factored.factor, self.factored.gains(self.ridge)
            of_x = jnp.sqrt(gains @ squares(norms[:, None] * factor).sum(0))
            condition = jnp.hypot(of_x, jnp.sqrt(self.ridge * (gains @ squares(factor).sum(0))))
        return eps * condition * (condition if isinstance(self.moments.scatter, Gram) else 1), eps * condition * of_x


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
    solver = Solver.for_problem(problem, settings, machine)
    rows, precision = solver.rows, solver.precision
    assert rows is not None
    d, n = rows.x.shape
    if min(d, n) > LARGEST_SQUARE:
        moments, factored = row_moments(rows, machine), None
        rank = jnp.minimum((shifted_norms(moments) > 0).sum(), moments.row_count - settings.fit_intercept)
        rank = jnp.where(solver.ridges > 0, n, rank)
    else:
        if is_wide(d, n, settings.fit_intercept) or precision.gram_suffices:
            moments = solver.measure()
        else:
            moments, solver = triangle_moments(rows, machine), solver.without_rows()
        factored = solver.factor(moments, solver.ridges.min(), spectral=len(solver.ridges) > 1)
        rank = factored.rank_under(solver.ridge, moments.row_count)
    valid = moments.valid_outputs() & solver.valid_options
    return stow(Landscape(moments, solver.ridges, valid, rank.astype(jnp.int32), factored))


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
    return solution._replace(status=status.astype(jnp.int32))
