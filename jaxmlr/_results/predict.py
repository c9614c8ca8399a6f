"""Predictions that follow a Fit's public fields, and are as accurate as the fit however large the offset of x."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._inputs.arrays import accept, device_dtype
from jaxmlr._inputs.problem import drop_outputs
from jaxmlr._jax.bits import Numbers, minus
from jaxmlr._jax.blocks import Index, take_block
from jaxmlr._jax.dtypes import result_dtype
from jaxmlr._jax.linalg import zero_if_bad
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.programs import ALIGNMENT, aligned_copy, aligned_empty, program
from jaxmlr._jax.seal import sealed

# A rounded intercept cannot absorb a large offset. So a Fit also keeps a centre for x (..., 1|m, terms, n), the
# prediction there, and the coef and intercept for which that holds. It is a plain tuple so that pickles name no type.
Anchor = tuple[Array, Array, Array, Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """Samples of this `shape`, at an `offset` within an aligned run of memory, which XLA reads in place."""

    run: Numbers
    offset: Index
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})

    def read(self) -> Numbers:
        samples = take_block(self.run, self.offset, self.shape[0] * self.shape[1])
        return jax.tree.map(lambda leaf: leaf.reshape(*self.shape, *leaf.shape[1:]), samples)


@program
def predict(
    coef: Numbers, intercept: Numbers, anchor: Anchor | None, x: Numbers | Window, *, depth: int, is_as_traced: bool
) -> Array:
    x = x.read() if isinstance(x, Window) else x
    lead, n = coef.shape[:depth], coef.shape[-1]
    if x.ndim != depth + 2 or x.shape[:depth] != lead or x.shape[-1] != n:
        expected = ", ".join(map(str, (*lead, "k", n)))
        raise ValueError(f"x has shape {x.shape}, but must be ({expected}) for coef of shape {coef.shape}.")
    dtype, one_output = result_dtype(x.dtype, coef.dtype), coef.ndim == depth + 1
    if anchor is not None and anchor[2].shape != coef.shape:
        anchor = None

    def by_row(values: Numbers) -> Array:
        return jnp.expand_dims(values.astype(dtype), depth) if one_output else values.astype(dtype)

    a, level = by_row(coef), by_row(jnp.broadcast_to(intercept.astype(dtype), coef.shape[:-1]))
    if anchor is None:
        return drop_outputs(x.astype(dtype) @ a.mT + level[..., None, :], -1, one_output)
    centre, (known_level, known_coef, known_intercept) = anchor[0].astype(dtype), map(by_row, anchor[1:])
    if is_as_traced:  # the level has its own derivative, in which no offset cancels
        level = known_level
    else:
        # A map over the whole Fit changes the known fields too, so the known level must also agree with them.
        terms = a * centre.sum(-2)
        rounding = (n + 4) * jnp.finfo(anchor[1].dtype).eps * (jnp.abs(terms).sum(-1) + jnp.abs(level))
        agrees = jnp.abs(level + terms.sum(-1) - known_level) <= rounding
        unedited = (a == known_coef).all(-1) & (level == known_intercept) & agrees
        centre = lax.stop_gradient(jnp.where(unedited.any(-1)[..., None, None, None], centre, 0))
        level = level + (a * centre.sum(-2)).sum(-1)
        level = jnp.where(unedited, _with_value(lax.stop_gradient(known_level), level), level)

    if centre.shape[-3] == 1:
        shift = tuple(centre[..., term, :] for term in range(centre.shape[-2]))
        return drop_outputs(minus(x, shift, dtype) @ a.mT + level[..., None, :], -1, one_output)
    # Outputs that were fitted on their own samples have no common centre to take from x. So the value comes
    # from wider arithmetic, and only the derivative from the results' own.
    exact = _widely(*lax.stop_gradient((a, centre, level, x)), dtype=dtype)
    return _with_value(exact, _about_own_centres(a, centre, level, x, dtype))


def in_blocks(model: Callable[[Window], Array], x: np.ndarray, m: int) -> Array:
    """`model(x)` for a host array (k, n), in padded blocks, so that few lengths compile and x is not copied whole."""
    size = plan.samples_per_prediction(len(x), x.shape[1], m)

    def block(start: int) -> np.ndarray:
        return np.asarray(model(_window(x, start, size)))[: len(x) - start]

    first = block(0)
    outputs = aligned_empty((len(x), *first.shape[1:]), first.dtype)
    for start in range(0, len(x), size):
        outputs[start : start + size] = block(start) if start else first
    return jax.device_put(outputs)


def _window(x: np.ndarray, start: int, size: int) -> Window:
    """These samples where they lie, or if that cannot be, a padded copy of them."""
    n, dtype = x.shape[1], device_dtype(x.dtype)
    offset, length = x[start:].ctypes.data % ALIGNMENT // dtype.itemsize, size * n + ALIGNMENT
    first = start * n - offset
    if x.dtype == dtype and x.flags.c_contiguous and 0 <= first <= x.size - length:
        return Window(accept("x", x.reshape(-1)[first : first + length]), offset, (size, n))
    padded = aligned_copy(x[start : start + size], dtype, size + ALIGNMENT)
    return Window(accept("x", padded.reshape(-1)[:length]), 0, (size, n))


def _with_value(value: Array, function: Array) -> Array:
    """`value`, with the derivatives of `function`."""
    return value + zero_if_bad(function - lax.stop_gradient(function))


def _about_own_centres(coef: Array, centre: Array, level: Array, x: Numbers, dtype: np.dtype) -> Array:
    coef, centre = coef.astype(dtype), centre.astype(dtype).sum(-2)
    # This removes an offset that all the centres share, and never adds one that only another output has.
    nearby = jnp.clip(0, centre.real.min(-2, keepdims=True), centre.real.max(-2, keepdims=True))
    return minus(x, (nearby,), dtype) @ coef.mT + (level - (coef * (centre - nearby)).sum(-1))[..., None, :]


@sealed("the wide prediction only corrects a value")
def _widely(machine: Machine, coef: Array, centre: Array, level: Array, x: Numbers, *, dtype: np.dtype) -> Array:
    return _about_own_centres(coef, centre, level, x, machine.working_dtype(dtype)).astype(dtype)
