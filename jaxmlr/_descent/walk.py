"""The loop of every descent: step until the gradient is small, have that point certified, and go on if it fails."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.batching import in_any_problem
from jaxmlr._solve.report import Solution

T = TypeVar("T")


class Position(NamedTuple, Generic[T]):
    """Where a descent is.

    Attributes:
        state: the method's own.
        steepness: (m,) see `Landscape.steepness`.
        is_stuck: (m,) the rows that cannot move: invalid or diverging ones.
        error: E_MLR.
    """

    state: T
    steepness: Array
    is_stuck: Array
    error: Array


class Path(NamedTuple):
    """The result of a descent, with the `steps` and `history` of a DescentFit."""

    solution: Solution
    steps: Array
    history: Array


class _Progress(NamedTuple):
    position: Position
    flat_enough: Array
    step_count: Array  # which all the problems under a vmap share
    path: Path

    @property
    def moving(self) -> Array:
        return ~self.position.is_stuck & ~(self.position.steepness <= self.flat_enough)


def walk(
    step: Callable[[Position[T], Array], Position[T]],
    certify: Callable[[Position[T]], tuple[Solution, Array]],
    start: Position[T],
    flat_enough: Array | float,
    max_steps: int,
) -> Path:
    """Repeat `step(position, rows that move)`, at first until each row's steepness is `flat_enough`."""
    certify = jax.jit(certify, inline=True)  # traced once for both the shapes and the loop

    def unfinished(progress: _Progress) -> Array:
        return (progress.step_count < max_steps) & in_any_problem(progress.moving)

    def advance(progress: _Progress) -> _Progress:
        position, (solution, steps, history) = step(progress.position, progress.moving), progress.path
        path = Path(solution, steps + progress.moving.any(), history.at[progress.step_count + 1].set(position.error))
        return _Progress(position, progress.flat_enough, progress.step_count + 1, path)

    def leg(carry: tuple[_Progress, Array]) -> tuple[_Progress, Array]:
        progress = lax.while_loop(unfinished, advance, carry[0])
        solution, too_far = certify(progress.position)
        # Aim at twice the improvement that is missing, but trust no estimate for more than four digits.
        stricter = progress.position.steepness / (2 * jnp.fmin(too_far, 1e4))
        flat_enough = jnp.where(too_far <= 1, jnp.inf, stricter).astype(stricter.dtype)
        progress = progress._replace(flat_enough=flat_enough, path=progress.path._replace(solution=solution))
        return progress, unfinished(progress)

    zero, nothing = jnp.zeros((), jnp.int32), jax.tree.map(jnp.zeros_like, jax.eval_shape(certify, start)[0])
    path = Path(nothing, zero, jnp.full(max_steps + 1, start.error))
    begin = _Progress(start, jnp.full_like(start.steepness, flat_enough), zero, path)
    (position, _, last, path), _ = lax.while_loop(lambda carry: carry[1], leg, (begin, jnp.ones((), bool)))
    return path._replace(history=jnp.where(jnp.arange(max_steps + 1) > last, position.error, path.history))
