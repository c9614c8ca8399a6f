"""The iterative solver: follow `jax.grad` of E_MLR downhill."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._arrays import accept, accept_problem, check_shape, checked, require_real
from jaxmlr._descent.conjugate import conjugate_gradients
from jaxmlr._descent.landscape import finish, survey
from jaxmlr._descent.optimizer import follow_optimizer
from jaxmlr._results import Fit
from jaxmlr._seal import own_numerics
from jaxmlr._solve.types import Problem, Settings, Solution
from jaxmlr._transforms import over_problems


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DescentFit(Fit):
    """A Fit found by descent. A row that stopped short or diverged has the status NOT_CONVERGED.

    Attributes:
        steps: (...) how many steps the slowest row took.
        history: (..., max_steps + 1) E_MLR at the start and after each step; the last value repeats to the end.
    """

    steps: Array
    history: Array


def fit_descent(
    x: ArrayLike,
    y: ArrayLike,
    *,
    fit_intercept: bool = False,
    weights: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    init: ArrayLike | Fit | None = None,
    optimizer: Any = None,
    max_steps: int | None = None,
    tol: float | None = None,
) -> DescentFit:
    """Minimise the same error as `fit`, by gradient descent in one compiled loop.

    The data is read once, and each step works from its cross products. This is not differentiable; `fit` is.

    Args:
        x, y, fit_intercept, weights, ridge: as for `fit`, but real.
        init: where to start: coefficients (..., m, n), or an earlier Fit. The default is zero.
        optimizer: an Optax optimiser, which gets the plain gradient in the caller's units. The default is
            conjugate gradients on standardised columns, with an exact line search for each row.
        max_steps: by default 1000 + 50 n, or 10,000 with an optimiser.
        tol: a row stops when its distance from the minimum is this share of its size, in standardised units.
            The default is the limit of the arithmetic; with an optimiser, 1e-4 in float32 and 1e-9 in float64.
    """
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must have init and update, like optax.sgd(0.01), but is {optimizer!r}.")
    if max_steps is not None and max_steps < 0:
        raise ValueError(f"max_steps must not be negative, but is {max_steps}.")
    start = (init.coef, init.intercept) if isinstance(init, Fit) else (accept("init", init), None)
    problem = accept_problem(x, y, weights, ridge)
    return _fit_descent(problem, start, tol, bool(fit_intercept), optimizer, max_steps)


@jax.jit(static_argnums=(3, 4, 5))
@own_numerics()
def _fit_descent(
    problem: Problem, start: tuple[Any, Any], tol: Any, fit_intercept: bool, optimizer: Any, max_steps: int | None
) -> DescentFit:
    require_real("fit_descent", x=problem.x, y=problem.y, init=start[0])
    shape = problem.x.shape[:-2] + problem.y.shape[problem.x.ndim - 1 :] + problem.x.shape[-1:]
    problem, one_output = checked(problem)
    check_shape("init", start[0], shape, "like coef")
    if one_output:
        start = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, problem.x.ndim - 2), start)
    if max_steps is None:
        max_steps = 1000 + 50 * shape[-1] if optimizer is None else 10_000

    settings = Settings.of(problem.x.dtype, problem.y.dtype, fit_intercept)
    walk = conjugate_gradients if optimizer is None else functools.partial(follow_optimizer, optimizer=optimizer)

    def descend(problem: Problem, start: tuple[Any, Any]) -> tuple[Solution, Array, Array]:
        landscape = survey(problem, settings=settings)
        path = walk(landscape, *start, tol, max_steps=max_steps, settings=settings)
        return finish(landscape, path, settings=settings), path.steps, path.history

    per_output = problem.weights is not None and problem.weights.shape[-1] > 1
    solve = functools.partial(_output_by_output, descend) if per_output else descend
    solution, steps, history = over_problems(solve, problem.x.ndim - 2, (Problem(0, 0, 0), 0))(problem, start)
    return DescentFit._of(solution, one_output, steps=steps, history=history)


def _output_by_output(descend: Any, problem: Problem, start: tuple[Any, Any]) -> tuple[Solution, Array, Array]:
    """Outputs with their own weights have their own cross products, so each is a problem of its own."""
    columns, axes = problem.single_outputs()
    start = jax.tree.map(lambda leaf: leaf[:, None], start)
    each, steps, history = jax.vmap(descend, (axes, 0))(columns, start)
    return jax.tree.map(lambda leaf: leaf[:, 0], each), steps.max(), history.sum(0)
