"""The errors of many samples, and their gradient in the model, in as few passes as the machine allows."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from jaxmlr._backends.contract import Samples
from jaxmlr._backends.routes import fuses_loss, residual_products
from jaxmlr._jax.batching import has_moved, keep_or_redo
from jaxmlr._jax.dtypes import is_single
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.programs import own_numerics
from jaxmlr._jax.seal import sealed
from jaxmlr._loss.row import Loss, errors_of_rows

T = TypeVar("T")
Gradients = tuple[Array, Array, Array | None]  # the errors (m,), and each one's gradient in its row and its intercept


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def large_errors(loss: Loss, precision: PrecisionLike, total: bool) -> Array:
    """`errors_of_rows`, for real numbers."""
    return _hiding_if_needed(functools.partial(errors_of_rows, total=total), loss, precision)


@functools.partial(large_errors.defjvp, symbolic_zeros=True)
@own_numerics()
def _large_errors_jvp(
    precision: PrecisionLike, total: bool, primals: tuple[Loss], tangents: tuple[Loss]
) -> tuple[Array, Array]:
    (loss,), (change,) = primals, tangents
    if has_moved(change[2:]):  # the data
        return _plain_jvp(functools.partial(errors_of_rows, total=total), precision, primals, tangents)
    errors, in_coef, in_intercept = _gradients(loss, precision)
    rise = (in_coef * change.coef).sum(1) if has_moved(change.coef) else jnp.zeros_like(errors)
    if in_intercept is not None and change.intercept is not None and has_moved(change.intercept):
        rise += in_intercept * change.intercept
    return (errors.sum(), rise.sum()) if total else (errors, rise)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gradients(loss: Loss, precision: PrecisionLike) -> Gradients:
    return _routed_gradients(loss, precision=precision)


@sealed("the gradient of the errors has its own rule")
def _routed_gradients(machine: Machine, loss: Loss, *, precision: PrecisionLike) -> Gradients:
    (m, n), dtype = loss.coef.shape, loss.coef.dtype
    samples = Samples(loss.x, loss.y, None if loss.weights is None else loss.weights[:, 0])
    if (loss.weights is not None and loss.weights.shape[1] > 1) or not fuses_loss(samples, machine):
        return _hiding_if_needed(_plain_gradients, loss, precision)
    model = jnp.vstack([loss.coef.T, jnp.zeros(m) if loss.intercept is None else loss.intercept, jnp.ones(m)])
    model = model.astype(dtype if is_single(loss.x.dtype) and is_single(loss.y.dtype) else machine.widest)
    heads, tails, errors = residual_products(samples, model, jnp.ones(n + 1), False, machine)
    results = jnp.column_stack([errors, -2 * (heads + tails)]).astype(dtype)
    if samples.weights is not None:
        results = jnp.where((samples.weights.astype(machine.widest) >= 0).all(), results, jnp.nan)
    return results[:, 0], results[:, 1:-1], None if loss.intercept is None else results[:, -1]


def _plain_gradients(loss: Loss, precision: PrecisionLike, hides: bool = True) -> Gradients:
    def errors_of(coef: Array, intercept: Array | None) -> Array:
        return errors_of_rows(loss._replace(coef=coef, intercept=intercept), precision, hides=hides)

    errors, pull_back = jax.vjp(errors_of, loss.coef, loss.intercept)
    in_coef, in_intercept = pull_back(jnp.ones_like(errors))
    return errors, in_coef, in_intercept


def _hiding_if_needed(function: Callable[..., T], loss: Loss, precision: PrecisionLike) -> T:
    """Hiding costs a copy of x and of the residuals. A bad value that was not hidden shows in the results."""
    results = function(loss, precision, hides=False)
    if loss.weights is None:
        return results
    is_finite = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(results)]).all()
    return keep_or_redo(is_finite, results, lambda: function(loss, precision))


@own_numerics()
def _plain_jvp(
    function: Callable[..., T], precision: PrecisionLike, primals: tuple[Loss], tangents: tuple[Loss]
) -> tuple[T, T]:
    moved = {name: tangent for name, tangent in tangents[0]._asdict().items() if has_moved(tangent)}
    point = {name: getattr(primals[0], name) for name in moved}
    return jax.jvp(lambda arrays: function(primals[0]._replace(**arrays), precision), (point,), (moved,))


_gradients.defjvp(functools.partial(_plain_jvp, _plain_gradients), symbolic_zeros=True)
