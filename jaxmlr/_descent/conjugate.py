"""The default descent: conjugate gradients for each row, on standardised columns, in float64."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._descent.landscape import NO_DERIVATIVE, Landscape, Path, walk
from jaxmlr._linalg import finite, nonzero
from jaxmlr._machine import Machine
from jaxmlr._seal import restore, sealed, stow
from jaxmlr._solve.types import Settings


class _State(NamedTuple):
    coef: Array
    gradient: Array
    downhill: Array  # minus the gradient, as standardised columns would see it
    direction: Array
    active: Array
    error: Array


@sealed(NO_DERIVATIVE)
def conjugate_gradients(
    machine: Machine, landscape: Landscape, coef: Any, _: Any, tol: Any, *, max_steps: int, settings: Settings
) -> Path:
    landscape = restore(landscape, machine)
    scatter, units = landscape.moments.scatter, landscape.units()
    m, n = len(landscape.valid), units.shape[1]
    coef = jnp.zeros((m, n), machine.widest) if coef is None else finite(coef.astype(machine.widest))
    # Standardising changes which solution is the smallest, unless we can project or a ridge settles it.
    scales = units if landscape.factored is not None else jnp.where(landscape.ridge[:, None] > 0, units, 1)
    tol = jnp.finfo(settings.dtype).eps / 4 if tol is None else tol
    of_coef, of_residual = landscape.blur()

    def arrive(coef: Array) -> _State:
        gradient = jax.grad(landscape.loss)(coef)
        downhill = -landscape.project(landscape.project(gradient) / scales / scales)
        errors = jnp.maximum(scatter.errors(coef), 0)
        goal = jnp.maximum(tol, of_coef) * landscape.size(coef) + of_residual * jnp.sqrt(errors)
        active = landscape.valid & ~(landscape.distance(gradient) <= goal)
        error = jnp.where(landscape.valid, errors, jnp.nan).sum()
        return _State(coef, gradient, downhill, downhill, active, error.astype(settings.dtype))

    def step(old: _State) -> _State:
        length = -_dot(old.gradient, old.direction) / nonzero(2 * landscape.curvature(old.direction))
        new = arrive(jnp.where(old.active[:, None], old.coef + length[:, None] * old.direction, old.coef))
        # Polak and Ribière's choice restarts by itself when rounding has spoilt the conjugacy.
        memory = _dot(new.downhill, new.gradient - old.gradient) / nonzero(_dot(old.downhill, old.gradient))
        return new._replace(direction=new.downhill + jnp.maximum(memory, 0)[:, None] * old.direction)

    state, steps, history = walk(step, arrive(landscape.project(coef)), max_steps)
    return Path(stow(state.coef), None, ~state.active, steps, history)


def _dot(a: Array, b: Array) -> Array:
    return (a * b).sum(1)
