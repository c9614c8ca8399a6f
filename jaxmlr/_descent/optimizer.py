"""Descent with the caller's Optax optimiser, in the caller's units and precision."""

import inspect
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._descent.certificate import Tolerance, certify
from jaxmlr._descent.landscape import NO_DERIVATIVE, Landscape
from jaxmlr._descent.walk import Path, Position, walk
from jaxmlr._jax.batching import select
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.dtypes import is_single
from jaxmlr._jax.linalg import squares, zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.seal import restore, sealed
from jaxmlr._solve.options import Settings
from jaxmlr._solve.quadratic import stowed_errors
from jaxmlr._solve.report import Solution

Params = tuple[Array, Array | None]  # coef (m, n), and the intercept (m,) if there is one
Start = tuple[Numbers | None, Numbers | None]


class Optimizer(Protocol):
    """As much of an Optax optimiser as is used."""

    @property
    def init(self) -> Any: ...
    @property
    def update(self) -> Any: ...


class _State(NamedTuple):
    params: Params
    gradient: Params
    errors: Array
    loss: Array
    optimizer_state: object


def follow_optimizer(
    landscape: Landscape, start: Start, tol: Numbers | None, *, optimizer: Optimizer, max_steps: int, settings: Settings
) -> Path:
    dtype, ridges = settings.dtype, landscape.ridges.astype(settings.dtype)
    # Small updates are lost in the parameters' rounding, so an optimiser stalls tens of roundings from the minimum.
    usual = Tolerance(1e-4 if is_single(dtype) else 1e-9, 64 * float(jnp.finfo(dtype).eps))
    tolerance = usual if tol is None else Tolerance(*[tol.astype(dtype)] * 2)

    def loss(params: Params) -> tuple[Array, Array]:
        coef, intercept = params
        intercept = jnp.zeros_like(coef[:, 0]) if intercept is None else intercept
        errors = jnp.where(landscape.valid, stowed_errors(landscape.moments, coef, intercept, dtype), jnp.nan)
        return jnp.where(landscape.valid, errors + ridges * squares(coef).sum(1), 0).sum(), errors

    def arrive(params: Params, optimizer_state: object) -> Position[_State]:
        (value, errors), gradient = jax.value_and_grad(loss, has_aux=True)(params)
        state = _State(params, gradient, errors, value, optimizer_state)
        return Position(state, _steepness(landscape, params, settings=settings), ~landscape.valid, errors.sum())

    def step(position: Position[_State], moving: Array) -> Position[_State]:
        old = position.state
        extras = {"value": old.loss, "grad": old.gradient, "value_fn": lambda params: loss(params)[0]}
        if not inspect.getfullargspec(optimizer.update).varkw:
            extras = {}
        updates, optimizer_state = optimizer.update(old.gradient, old.optimizer_state, old.params, **extras)
        new = arrive(select(moving, jax.tree.map(jnp.add, old.params, updates), old.params), optimizer_state)
        # A row that diverges stays where its error was last finite.
        moved = moving & jnp.isfinite(new.state.errors)
        (params, gradient, errors), steepness = select(
            moved, (new.state[:3], new.steepness), (old[:3], position.steepness)
        )
        state = new.state._replace(params=params, gradient=gradient, errors=errors)
        return Position(state, steepness, position.is_stuck | (moving & ~moved), errors.sum())

    def judge(position: Position[_State]) -> tuple[Solution, Array]:
        return _certify(landscape, position.state.params, position.steepness == 0, tolerance, settings=settings)

    params = _first_params(landscape, start, settings=settings)
    return walk(step, judge, arrive(params, optimizer.init(params)), tolerance.of_point, max_steps)


@sealed(NO_DERIVATIVE)
def _first_params(machine: Machine, landscape: Landscape, start: Start, *, settings: Settings) -> Params:
    """Zero, or the given start; coefficients that come alone get their best intercept."""
    moments = restore(landscape.moments, machine)
    (m,), (n,), (given, intercept) = moments.y_mean.shape, moments.x_mean.shape, start
    coef = jnp.zeros((m, n), settings.dtype) if given is None else zero_if_bad(given.astype(settings.dtype))
    if intercept is None:
        intercept = jnp.zeros(m) if given is None else -moments.bias(coef, jnp.zeros(m))
    return coef, zero_if_bad(intercept.astype(settings.dtype)) if settings.fit_intercept else None


@sealed(NO_DERIVATIVE)
def _steepness(machine: Machine, landscape: Landscape, params: Params, *, settings: Settings) -> Array:
    landscape, (coef, intercept) = restore((landscape, params), machine)
    point, eps = landscape.point_of(coef), float(jnp.finfo(settings.dtype).eps)
    bias = 0.0 if intercept is None else landscape.excess_bias(coef, intercept, eps)
    return landscape.steepness(point, landscape.gradient(point), bias).astype(settings.dtype)


@sealed(NO_DERIVATIVE)
def _certify(
    machine: Machine, landscape: Landscape, params: Params, is_flat: Array, tolerance: Tolerance, *, settings: Settings
) -> tuple[Solution, Array]:
    landscape, params = restore((landscape, params), machine)
    return certify(landscape, *params, is_flat, tolerance, settings, machine)
