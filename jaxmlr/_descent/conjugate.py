"""The default descent: conjugate gradients for each row, on standardised columns, in float64."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._descent.certificate import Tolerance, certify
from jaxmlr._descent.landscape import NO_DERIVATIVE, Landscape
from jaxmlr._descent.walk import Path, Position, walk
from jaxmlr._jax.batching import select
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

    def arrive(point: Array, is_stuck: Array, foreseen: Array | None = None) -> Position[_State]:
        model = evaluate(landscape.moments, landscape.norms, landscape.coef_of(point))
        error = jnp.where(landscape.valid, model.residual_norm**2, jnp.nan).sum().astype(settings.dtype)
        gradient, finer = landscape.gradient(point), jnp.ones(len(point))
        if foreseen is not None:
            # Near an exact fit, a new gradient is mostly the rounding of the residual. The one that the last step
            # foresaw has no such noise, and can be followed for another third of the digits.
            is_exact = model.residual_norm < eps**0.5 * model.term_size
            gradient, finer = select(is_exact, (foreseen, finer * eps ** (1 / 3)), (gradient, finer))
        steepness = landscape.steepness(point, gradient, noise_ratio=finer)
        return Position(_State(point, gradient, -gradient), steepness, is_stuck, error)

    def step(position: Position[_State], moving: Array) -> Position[_State]:
        old = position.state
        curvature, bend = landscape.curvature(old.direction)
        length = -_dot(old.gradient, old.direction) / (2 * curvature)
        is_stuck = position.is_stuck | (moving & ~(curvature > 0))  # only rounding is left in that direction
        moves = (moving & ~is_stuck)[:, None]
        point, foreseen = (
            jnp.where(moves, a + length[:, None] * b, a) for a, b in ((old.point, old.direction), (old.gradient, bend))
        )
        position = arrive(point, is_stuck, foreseen if settings.dtype == machine.widest else None)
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
