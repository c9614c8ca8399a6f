"""Descent with the caller's Optax optimiser, in the caller's units and precision."""

import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._descent.landscape import NO_DERIVATIVE, Landscape, Path, walk
from jaxmlr._linalg import finite, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import is_single
from jaxmlr._quadratic import stowed_errors
from jaxmlr._seal import restore, sealed
from jaxmlr._solve.types import Settings

Params = tuple[Array, Array | None]  # coef (m, n), and the intercept (m,) if there is one


class _State(NamedTuple):
    params: Params
    optimizer_state: Any
    loss: Array
    gradient: Params
    errors: Array
    converged: Array
    active: Array

    @property
    def error(self) -> Array:
        return self.errors.sum()


def follow_optimizer(
    landscape: Landscape, coef: Any, intercept: Any, tol: Any, *, optimizer: Any, max_steps: int, settings: Settings
) -> Path:
    dtype, ridge = settings.dtype, landscape.ridge.astype(settings.dtype)
    tol = (1e-4 if is_single(dtype) else 1e-9) if tol is None else tol

    def loss(params: Params) -> tuple[Array, Array]:
        coef, intercept = params
        errors = stowed_errors(
            landscape.moments, coef, jnp.zeros_like(coef[:, 0]) if intercept is None else intercept, dtype
        )
        errors = jnp.where(landscape.valid, errors, jnp.nan)
        return jnp.where(landscape.valid, errors + ridge * squares(coef).sum(1), 0).sum(), errors

    def arrive(params: Params, optimizer_state: Any) -> _State:
        (value, errors), gradient = jax.value_and_grad(loss, has_aux=True)(params)
        converged = _is_near(landscape, params, tol)
        return _State(params, optimizer_state, value, gradient, errors, converged, landscape.valid & ~converged)

    def step(old: _State) -> _State:
        extras = {"value": old.loss, "grad": old.gradient, "value_fn": lambda params: loss(params)[0]}
        if not inspect.getfullargspec(optimizer.update).varkw:
            extras = {}
        updates, optimizer_state = optimizer.update(old.gradient, old.optimizer_state, old.params, **extras)
        new = arrive(_by_row(old.active, jax.tree.map(jnp.add, old.params, updates), old.params), optimizer_state)
        # A row that diverges stays where its error was last finite.
        moved = old.active & jnp.isfinite(new.errors)
        params, gradient, errors, converged = _by_row(
            moved,
            (new.params, new.gradient, new.errors, new.converged),
            (old.params, old.gradient, old.errors, old.converged),
        )
        return _State(params, optimizer_state, new.loss, gradient, errors, converged, moved & ~converged)

    params = _start(landscape, coef, intercept, settings=settings)
    state, steps, history = walk(step, arrive(params, optimizer.init(params)), max_steps)
    coef, intercept = state.params
    return Path(coef, intercept, state.converged, steps, history)


def _by_row(chosen: Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(chosen, a.T, b.T).T, new, old)


@sealed(NO_DERIVATIVE)
def _start(machine: Machine, landscape: Landscape, coef: Any, intercept: Any, *, settings: Settings) -> Params:
    """Zero, or the given start; coefficients that come alone get their best intercept."""
    moments = restore(landscape.moments, machine)
    zero = jnp.zeros(len(moments.y_mean))
    if coef is None:
        coef, intercept = jnp.outer(zero, jnp.zeros(len(moments.x_mean))), zero
    coef = finite(coef.astype(settings.dtype))
    intercept = -moments.miss(coef, zero) if intercept is None else intercept
    return coef, finite(intercept.astype(settings.dtype)) if settings.fit_intercept else None


@sealed(NO_DERIVATIVE)
def _is_near(machine: Machine, landscape: Landscape, params: Params, tol: Any) -> Array:
    landscape, (coef, intercept) = restore((landscape, params), machine)
    moments = landscape.moments
    distance, size = landscape.distance(jax.grad(landscape.loss)(coef)), landscape.size(coef)
    if intercept is not None:
        distance = jnp.hypot(distance, jnp.sqrt(moments.weight) * moments.miss(coef, intercept))
        size = jnp.hypot(size, jnp.sqrt(moments.weight) * (moments.y_origin + moments.y_mean))
    return distance <= tol * size
