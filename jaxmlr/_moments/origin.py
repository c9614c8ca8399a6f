"""Making the Samples of a problem, and choosing the point by which they are shifted."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.routes import triangle_by_kernel
from jaxmlr._backends.samples import read_weights, sum_over_samples, weigh
from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.blocks import Index, fold_blocks, take_block
from jaxmlr._jax.dtypes import is_single
from jaxmlr._jax.linalg import round_to, zero_if_bad
from jaxmlr._jax.machine import Machine

_HEAVY = 0.25  # the share of the largest weight, low enough that evenly spread weights mostly have it
_PLACES = (0.236, 0.528, 0.809)  # of three samples: away from the ends and from round fractions, where padding sits


def samples_of(
    problem: Problem, centred: bool, machine: Machine, x_origin: Array | None = None, y_origin: Array | None = None
) -> Samples:
    """The Samples of one problem with weights (d, 1) or None. If centred, the origins not given are chosen."""
    x, y, weights, *_ = at_least_one_sample(problem)
    if centred:
        x_origin = choose_origin(x, weights, machine) if x_origin is None else x_origin
        y_origin = choose_origin(y, weights, machine) if y_origin is None else y_origin
    return Samples(x, y, None if weights is None else weights[:, 0], x_origin, y_origin)


def at_least_one_sample(problem: Problem) -> Problem:
    """Stand one sample of weight zero in for none, so that nothing else meets an empty axis."""
    x, y, weights, *options = problem
    if x.shape[-2]:
        return problem
    arrays, axis = (x, y, jnp.zeros((*x.shape[:-1], 1), bool) if weights is None else weights), x.ndim - 2
    x, y, weights = jax.tree.map(lambda a: jnp.zeros((*a.shape[:axis], 1, *a.shape[axis + 1 :]), a.dtype), arrays)
    return Problem(x, y, weights, *options)


def choose_origin(values: Numbers, weights: Numbers | None, machine: Machine) -> Array:
    """A point for each column of (d, k) `values` that lies among the samples that weigh most.

    Shifting by it removes an offset before anything is squared, and turns a constant column into exact
    zeros. It is the median of three samples, which costs no pass over the data and ignores one outlier.
    The weights are (d, 1|k), or None.
    """
    d, dtype = values.shape[0], machine.working_dtype(values.dtype)
    if weights is None:
        heaviest = jnp.ones((), machine.widest)
        a, b, c = (values[sample].astype(dtype) for sample in _spread(0, d))
    else:
        heaviest, picks = _heavy_samples(weights, machine)
        a, b, c = values[picks, jnp.arange(values.shape[1])].astype(dtype)

    def median(a: Array, b: Array, c: Array) -> Array:
        low, high = jnp.fmin(a, b), jnp.fmax(a, b)
        middle = jnp.where(heaviest > 0, zero_if_bad(jnp.fmax(low, jnp.fmin(high, c))), 0)
        if not (is_single(values.dtype) and machine.has_float64):  # where subtracting is exact
            middle = _without_low_bits(middle, jnp.fmax(high, c) - jnp.fmin(low, c))
        if not machine.sample_axes:
            return middle
        leads = heaviest == lax.pmax(heaviest, machine.sample_axes)
        return lax.pmax(jnp.where(leads, middle, -jnp.inf), machine.sample_axes)

    if jnp.iscomplexobj(a):
        return lax.complex(median(a.real, b.real, c.real), median(a.imag, b.imag, c.imag))
    return median(a, b, c)


def about_means(samples: Samples, machine: Machine) -> Samples:
    """The same samples with their origins moved to their means, at the cost of a pass.

    A mean is rounded in proportion to its distance from the origin. Every sample shares that error, so it does not
    average out as QR's do, and moments that outlive their samples cannot be corrected for it.
    """
    if samples.x_origin is None or samples.y_origin is None:
        return samples
    (weight, totals, spreads), n = machine.add_shards(_first_moments(samples, machine)), samples.shape[1]
    origin = jnp.concatenate([samples.x_origin, samples.y_origin]) + zero_if_bad(totals / weight)
    origin = _without_low_bits(origin, spreads / weight)
    return samples._replace(x_origin=origin[:n], y_origin=origin[n:])


def _first_moments(samples: Samples, machine: Machine) -> tuple[Array, Array, Array]:
    """Σ w, and for each column z of [u v], Σ w z and about Σ w |z|."""
    if found := triangle_by_kernel(samples, 0, machine):
        root, totals, rest = found[0][0, 0], found[1][0], found[2]
        return root * root, root * totals, root * jnp.hypot(totals, rest)

    def term(u: Array, v: Array, w: Array | None) -> tuple[Array, Array, Array]:
        z, ones = jnp.concatenate([u, v], 1), jnp.ones((len(u), 1), machine.widest)
        return weigh(ones, w).sum(), weigh(z, w).sum(0), weigh(jnp.abs(z), w).sum(0)

    return sum_over_samples(term, samples, machine)


def _without_low_bits(origin: Array, spread: Array) -> Array:
    """Subtracting would round those away alike in every sample, and such an error does not average out."""
    rounded = round_to(origin, spread, 12)
    return jnp.where(jnp.abs(rounded - origin) < zero_if_bad(spread), rounded, origin)


def _heavy_samples(weights: Numbers, machine: Machine) -> tuple[Array, Array]:
    """For each column of (d, k) `weights`: the largest, and three samples, well apart, that come near it."""
    d, k = weights.shape
    size = plan.samples_per_scan(d, k, machine)

    def extreme(reduce: Callable[[Array, int], Array], term: Callable[[Array, Array], Array], initial: Array) -> Array:
        def step(best: Array, start: Index, _: Array | None) -> Array:
            w = read_weights(take_block(weights, start, size), machine)
            index = jnp.arange(size, dtype=jnp.uint32)[:, None] + jnp.uint32(start)
            return reduce(jnp.stack([best, reduce(term(w if w.dtype == bool else zero_if_bad(w), index), 0)]), 0)

        return fold_blocks(step, initial, d, size)

    def heavy(w: Array) -> Array:
        return w if w.dtype == bool else w >= _HEAVY * heaviest

    top, bottom = jnp.zeros(k, jnp.uint32), jnp.full(k, d - 1, jnp.uint32)
    heaviest = extreme(jnp.max, lambda w, _: w, jnp.zeros(k, machine.widest))
    first = extreme(jnp.min, lambda w, i: jnp.where(heavy(w), i, bottom), bottom)
    last = extreme(jnp.max, lambda w, i: jnp.where(heavy(w), i, top), top)
    starts = (first + (last + 1 - first) * jnp.array(_PLACES, machine.widest)[:, None]).astype(jnp.uint32)

    def from_starts(w: Array, i: Array) -> Array:
        return jnp.where(heavy(w)[:, None] & (i[:, None] >= starts), i[:, None], last)

    return heaviest, extreme(jnp.min, from_starts, jnp.tile(last, (3, 1)))


def heavy_samples_on_host(d: int, weights: np.ndarray | None) -> tuple[float, int, list[int]]:
    """The same three samples, after the total weight (NaN if one is invalid) and the number of samples that count."""
    if weights is None:
        return d, d, _spread(0, d)
    with np.errstate(all="ignore"):
        weight = float(weights.sum(dtype=np.float64)) if weights.min() >= 0 else np.nan
        heavy = weights > _HEAVY * weights.max()
    starts = _spread(int(heavy.argmax()), max(heavy.tobytes().rfind(1), 0) + 1)
    return weight, int(np.count_nonzero(weights != 0)), [start + int(heavy[start:].argmax()) for start in starts]


def _spread(start: int, stop: int) -> list[int]:
    return [start + int((stop - start) * place) for place in _PLACES]
