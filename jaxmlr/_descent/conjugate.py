"""The default descent: conjugate gradients for each row, on standardised columns, in float64."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._descent.certificate import Tolerance, certify
from jaxmlr._descent.landscape import NO_DERIVATIVE, Landscape
from jaxmlr._descent.walk import Path, Position, walk
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.linalg import one_if_zero, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.seal import restore, sealed
from jaxmlr._solve.options import Settings
from jaxmlr._solve.refine import evaluate
from jaxmlr._solve.report import Solution


class _State(NamedTuple):
    point: Array
    gradient: Array
    direction: Array


@sealed(NO_DERIVATIVE)
def conjugate_gradients(
    machine: Machine,
    landscape: Landscape,
    start: tuple[Numbers | None, Numbers | None],
    tol: Numbers | None,
    *,
    max_steps: int,
    settings: Settings,
) -> Path:
    landscape, eps = restore(landscape, machine), float(jnp.finfo(settings.dtype).eps)
    # By default, aim at the results' last digit; but a gradient can vouch for only half the digits of the arithmetic.
    usual = Tolerance(max(eps / 4, float(jnp.finfo(machine.widest).eps) ** 0.5), 4 * eps)
    tolerance = usual if tol is None else Tolerance(*[tol.astype(machine.widest)] * 2)

    def arrive(point: Array, is_stuck: Array) -> Position[_State]:
        gradient = landscape.gradient(point)
        errors = evaluate(landscape.moments, landscape.norms, landscape.coef_of(point)).residual_norm ** 2
        error = jnp.where(landscape.valid, errors, jnp.nan).sum().astype(settings.dtype)
        return Position(_State(point, gradient, -gradient), landscape.steepness(point, gradient), is_stuck, error)

    def step(position: Position[_State], moving: Array) -> Position[_State]:
        old = position.state
        length = -_dot(old.gradient, old.direction) / (2 * (curvature := landscape.curvature(old.direction)))
        is_stuck = position.is_stuck | (moving & ~(curvature > 0))  # only rounding is left in that direction
        moves = (moving & ~is_stuck)[:, None]
        position = arrive(jnp.where(moves, old.point + length[:, None] * old.direction, old.point), is_stuck)
        # Polak and Ribière's choice restarts by itself when rounding has spoilt the conjugacy.
        new = position.state
        memory = _dot(new.gradient, new.gradient - old.gradient) / one_if_zero(_dot(old.gradient, old.gradient))
        direction = jnp.where(moves, new.direction + jnp.maximum(memory, 0)[:, None] * old.direction, old.direction)
        return position._replace(state=new._replace(direction=direction))

    def judge(position: Position[_State]) -> tuple[Solution, Array]:
        coef, is_flat = landscape.coef_of(position.state.point), position.steepness == 0
        return certify(landscape, coef, None, is_flat, tolerance, settings, machine)

    coef = jnp.zeros((len(landscape.valid), len(landscape.norms.x))) if start[0] is None else start[0]
    first = arrive(landscape.point_of(zero_if_bad(coef.astype(machine.widest))), ~landscape.valid)
    # The distance is the steepness times up to the squared condition number. By default, allow for 100 at once.
    return walk(step, judge, first, eps / 4e4 if tol is None else tolerance.of_point, max_steps)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(1)
