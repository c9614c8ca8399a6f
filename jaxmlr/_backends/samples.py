"""Reading stored samples as shifted, widened numbers, a block at a time, and weighing them."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._jax.bits import Numbers, minus
from jaxmlr._jax.blocks import Index, sum_blocks, take_block
from jaxmlr._jax.machine import Machine

T = TypeVar("T")
Block = tuple[Array, Array, Array | None]  # u = x - x_origin, v = y - y_origin, and the weights


def read(samples: Samples, machine: Machine) -> Block:
    """All the samples, in the working type. A mask stays boolean."""
    dtype = machine.working_dtype(samples.x.dtype, samples.y.dtype)
    u, v = (
        values.astype(dtype) if origin is None else minus(values, (origin,), dtype)
        for values, origin in ((samples.x, samples.x_origin), (samples.y, samples.y_origin))
    )
    return u, v, None if samples.weights is None else read_weights(samples.weights, machine)


def read_block(samples: Samples, start: Index, size: int, fresh: Array | None, machine: Machine) -> Block:
    """`read` for one block. Samples that are not fresh get weight zero."""
    x, y, weights = take_block((samples.x, samples.y, samples.weights), start, size)
    return read(
        samples._replace(x=x, y=y, weights=fresh if weights is None else read_weights(weights, machine, fresh)), machine
    )


def read_weights(weights: Numbers, machine: Machine, fresh: Array | None = None) -> Array:
    w = weights.astype(bool if weights.dtype == bool else machine.widest)
    return w if fresh is None else jnp.where(fresh if w.ndim == 1 else fresh[:, None], w, jnp.zeros_like(w))


def sum_over_samples(term: Callable[..., T], samples: Samples, machine: Machine, short_sums: bool = False) -> T:
    """Add up `term(u, v, w)` over blocks of this device's samples."""
    size, lanes = plan.sample_blocks(*samples.shape, short_sums, machine)

    def block(start: Index, fresh: Array | None) -> T:
        data = read_block(samples, start, size, fresh, machine)
        if lanes == 1:
            return term(*data)
        return jax.vmap(term)(*jax.tree.map(lambda a: a.reshape(lanes, -1, *a.shape[1:]), data))

    sums = sum_blocks(block, samples.shape[0], size)
    return sums if lanes == 1 else jax.tree.map(lambda a: a.sum(0), sums)


def counted(values: Array, weights: Array | None) -> Array:
    """(d, ·) `values`, with zero in the samples of weight zero, whatever those held."""
    return values if weights is None else jnp.where(weights[:, None] > 0, values, 0)


def weigh(values: Array, weights: Array | None) -> Array:
    """`counted(values)`, with each sample times its weight."""
    return counted(values, weights) * (1 if weights is None or weights.dtype == bool else weights[:, None])


def root_weigh(values: Array, weights: Array | None) -> Array:
    """The samples whose plain products are the weighted products of `values`."""
    return weigh(values, weights if weights is None or weights.dtype == bool else jnp.sqrt(weights))
