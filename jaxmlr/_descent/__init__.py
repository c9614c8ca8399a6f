"""The iterative solver: follow `jax.grad` of E_MLR downhill."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._backends import plan
from jaxmlr._descent.conjugate import conjugate_gradients
from jaxmlr._descent.landscape import measure_landscape
from jaxmlr._descent.optimizer import Optimizer, Start, follow_optimizer
from jaxmlr._descent.walk import Path
from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.frames import check_labels
from jaxmlr._inputs.problem import Problem, check_shape, checked, read_data, require_real
from jaxmlr._jax.batching import over_problems, vmap_sharing
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.blocks import Index, fold_blocks, put_block, take_block, zeros_for
from jaxmlr._jax.machine import default_machine
from jaxmlr._jax.programs import program
from jaxmlr._results import Fit
from jaxmlr._solve.options import Settings


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DescentFit(Fit):
    """A Fit found by descent. A row that stopped short or diverged has the status NOT_CONVERGED.

    Attributes:
        steps: (...) how many steps the slowest row took.
        history: (..., max_steps + 1) E_MLR at the start and after each step; the last value repeats to the end.

    Example:
        >>> jaxmlr.fit_descent([[1], [1]], [1, 3], max_steps=2).history.round(3).tolist()
        [10.0, 2.0, 2.0]
    """

    __module__ = "jaxmlr"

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
    optimizer: Optimizer | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
) -> DescentFit:
    """Minimise the same error as `fit`, by gradient descent in one compiled loop.

    The data is read once, and each step follows `jax.grad` of the error as computed from its cross products.

    Args:
        x, y, fit_intercept, weights, ridge: as for `fit`, but real.
        init: where to start: coefficients (..., m, n), or an earlier Fit. The default is zero.
        optimizer: an Optax optimiser, which gets the plain gradient in the caller's units. The default is
            conjugate gradients on standardised columns, with an exact line search for each row.
        max_steps: by default the lesser of 1000 + 50 n and 20 + 2 d n, or 10,000 with an optimiser.
        tol: a row stops when its distance from the minimum is this fraction of its size, in standardised units.
            The default is the limit of the arithmetic; with an optimiser, 1e-4 in float32 and 1e-9 in float64.

    Returns:
        A `DescentFit`, which is not differentiable. A row's status is OK or RANK_DEFICIENT only if it has been
        certified to be at the minimum, NOT_CONVERGED if not, and INVALID_INPUT if a bad value touches it.

    Example:
        >>> jaxmlr.fit_descent([[1, 0], [0, 2], [1, 2]], [3, 1, 4]).coef.round(1).tolist()
        [3.0, 0.5]
    """
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must have init and update, like optax.sgd(0.01), but is {optimizer!r}.")
    if max_steps is not None and max_steps < 0:
        raise ValueError(f"max_steps must not be negative, but is {max_steps}.")
    data = read_data(x, y, weights)
    coef, intercept = (init.coef, init.intercept) if isinstance(init, Fit) else (init, None)
    if isinstance(init, Fit):
        check_labels("x", data.labels, init._labels, "the x that init was fitted to")
    arrays = data.problem(ridge), (accept("init", coef), accept("init", intercept)), accept("tol", tol)
    result = _fit_descent(*arrays, settings=Settings.of(data, fit_intercept), optimizer=optimizer, max_steps=max_steps)
    return result._finished(data.labels)


@program
def _fit_descent(
    problem: Problem,
    start: Start,
    tol: Numbers | None,
    *,
    settings: Settings,
    optimizer: Optimizer | None,
    max_steps: int | None,
) -> DescentFit:
    require_real("fit_descent", x=problem.x, y=problem.y, init=start[0])
    outputs = problem.y.shape[problem.x.ndim - 1 :]
    problem, one_output = checked(problem)
    *lead, d, n = problem.x.shape
    check_shape("init", start[0], (*lead, *outputs, n), "like coef")
    if one_output:
        start = jax.tree.map(lambda leaf: jnp.expand_dims(leaf, len(lead)), start)
    if max_steps is None:
        # Exact arithmetic would need n steps. Rounding needs more, but the history should not dwarf the data.
        max_steps = min(1000 + 50 * n, 20 + 2 * d * n) if optimizer is None else 10_000
    if (size := math.prod(lead) * (max_steps + 1) * settings.dtype.itemsize) > plan.device_budget():
        raise ValueError(f"The history of {max_steps} steps would take {size / 1e9:.0f} GB; pass a lower max_steps.")
    method = conjugate_gradients if optimizer is None else functools.partial(follow_optimizer, optimizer=optimizer)

    def descend(problem: Problem, start: Start) -> Path:
        return method(measure_landscape(problem, settings=settings), start, tol, max_steps=max_steps, settings=settings)

    solve = functools.partial(_output_by_output, descend, max_steps) if problem.has_own_weights else descend
    solution, steps, history = over_problems(solve, len(lead), (Problem._make((0, 0, 0, None, None)), 0))(
        problem, start
    )
    return DescentFit._of(solution, one_output, solution.rows.error.sum(-1), steps=steps, history=history)


def _output_by_output(
    descend: Callable[[Problem, Start], Path], max_steps: int, problem: Problem, start: Start
) -> Path:
    """Outputs with their own weights have their own cross products, so each is a problem of its own."""
    (d, n), m = problem.x.shape, problem.y.shape[1]
    size = plan.problems_per_block(m, d * n + max_steps, default_machine())

    @functools.partial(jax.jit, inline=True)
    def block(first: Index) -> Path:
        starts = jax.tree.map(lambda leaf: leaf[:, None], take_block(start, first, size))
        each = vmap_sharing(descend, size, problem.outputs(first, size).one_for_each_output(), starts)
        return each._replace(solution=jax.tree.map(lambda leaf: leaf[:, 0], each.solution))

    def add(total: Path, first: Index, fresh: Array | None) -> Path:
        solution, steps, history = block(first)
        history = total.history + (history if fresh is None else jnp.where(fresh[:, None], history, 0)).sum(0)
        return Path(put_block(total.solution, solution, first), jnp.maximum(total.steps, steps.max()), history)

    solution, steps, history = jax.eval_shape(block, 0)
    empty = Path(zeros_for(solution, size, m), jnp.zeros((), steps.dtype), jnp.zeros(max_steps + 1, history.dtype))
    return fold_blocks(add, empty, m, size)
