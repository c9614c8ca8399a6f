"""The loop of every descent: step until the gradient is small, have that point certified, and go on if it fails."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.batching import in_any_problem, select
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
    """A descent under way. Nothing in it depends on the other problems of a `vmap`.

    Attributes:
        flat_enough: (m,) the steepness at which each row rests.
        is_judged: (m,) the rows that were certified, or given up, where they now rest.
        pause: the step at which to certify, so that a resting row never waits long for a slow one.
    """

    position: Position
    flat_enough: Array
    is_judged: Array
    pause: Array
    path: Path

    @property
    def moving(self) -> Array:
        return ~self.position.is_stuck & ~(self.position.steepness <= self.flat_enough)

    @property
    def goes_on(self) -> Array:
        return self.moving.any() & (self.path.steps < self.pause)


def walk(
    step: Callable[[Position[T], Array], Position[T]],
    certify: Callable[[Position[T]], tuple[Solution, Array]],
    start: Position[T],
    flat_enough: Array | float,
    max_steps: int,
) -> Path:
    """Repeat `step(position, rows that move)`, at first until each row's steepness is `flat_enough`."""
    certify = jax.jit(certify, inline=True)  # traced once for both the shapes and the loop

    def advance(progress: _Progress) -> _Progress:
        position = select(progress.goes_on, step(progress.position, progress.moving), progress.position)
        steps = progress.path.steps + progress.goes_on
        # Waiting a quarter of the steps so far keeps the certificates to a few dozen at most.
        is_waiting = (~progress.moving & ~progress.is_judged).any()
        pause = jnp.where(is_waiting, jnp.minimum(progress.pause, steps + steps // 4), progress.pause)
        path = progress.path._replace(steps=steps, history=progress.path.history.at[steps].set(position.error))
        return progress._replace(position=position, pause=pause, path=path)

    def leg(carry: tuple[_Progress, Array]) -> tuple[_Progress, Array]:
        progress = lax.while_loop(lambda progress: in_any_problem(progress.goes_on), advance, carry[0])
        solution, too_far = certify(progress.position)
        # Aim at twice the improvement that is missing, but trust no estimate for more than four digits.
        stricter = jnp.where(too_far <= 1, jnp.inf, progress.position.steepness / (2 * jnp.fmin(too_far, 1e4)))
        flat_enough = jnp.where(progress.moving, progress.flat_enough, stricter.astype(start.steepness.dtype))
        progress = progress._replace(flat_enough=flat_enough, path=progress.path._replace(solution=solution))
        progress = progress._replace(is_judged=~progress.moving, pause=jnp.int32(max_steps))
        return progress, in_any_problem(progress.goes_on)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(certify, start)[0])
    path = Path(nothing, jnp.int32(0), jnp.full(max_steps + 1, start.error))
    begin = _Progress(start, jnp.full_like(start.steepness, flat_enough), start.is_stuck, jnp.int32(max_steps), path)
    (position, *_, path), _ = lax.while_loop(lambda carry: carry[1], leg, (begin, jnp.ones((), bool)))
    return path._replace(history=jnp.where(jnp.arange(max_steps + 1) > path.steps, position.error, path.history))
