"""Three ways to the Moments of some samples: their cross products, their QR triangle, or the samples themselves."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Sums
from jaxmlr._backends.routes import cross_products, triangle_by_kernel
from jaxmlr._backends.samples import read, read_block, read_weights, root_weigh, weigh
from jaxmlr._jax.blocks import Index, fold_blocks, sum_blocks, take_block
from jaxmlr._jax.linalg import column_norms, one_if_zero, squares
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.unstable import MemoryLayout, with_layout_constraint
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Gram, Root

Totals = tuple[Array, Array]  # the total weight, NaN if any weight is invalid, and the number of samples that count


def gram_moments(samples: Samples, machine: Machine, sums: Sums | None = None, totals: Totals | None = None) -> Moments:
    """Moments with a Gram, which holds the normal equations; from this device's `sums`, or the `totals`, if known."""
    sums = machine.add_shards(cross_products(samples, machine) if sums is None else sums)
    weight, count = totals or _totals(samples, machine)
    gram = Gram(sums.xx, sums.xy, sums.yy)
    if sums.x is None or sums.y is None:
        return Moments.about_zero(weight, count, gram)
    x_mean, y_mean = sums.x / one_if_zero(weight), sums.y / one_if_zero(weight)
    x_sum = sums.x.conj()
    of_means = Gram(-jnp.outer(x_sum, x_mean), -jnp.outer(x_sum, y_mean), -weight * squares(y_mean))
    return _centred(samples, weight, count, x_mean, y_mean, gram.plus(of_means))


def triangle_moments(samples: Samples, machine: Machine, totals: Totals | None = None) -> Moments:
    """Moments with a square Root, by blocked Householder QR, for data that cannot afford to be squared."""
    root, (weight, count) = _triangle(samples, machine), totals or _totals(samples, machine)
    if samples.x_origin is None:
        return Moments.about_zero(weight, count, root)
    # Eliminating the column of ones leaves the means in the first line of the triangle, and centres the others.
    x_mean, y_mean = root.x[0, 1:] / one_if_zero(root.x[0, 0]), root.y[0] / one_if_zero(root.x[0, 0])
    return _centred(samples, weight, count, x_mean, y_mean, Root(root.x[1:, 1:], root.y[1:], root.rest))


def sample_moments(samples: Samples, machine: Machine) -> Moments:
    """Moments whose Root is the d samples themselves, for data too wide for an n×n matrix."""
    (u, v, w), (weight, count) = read(samples, machine), _totals(samples, machine)

    def root(u: Array, v: Array) -> Root:
        return Root(root_weigh(u, w), root_weigh(v, w), jnp.zeros(v.shape[1], machine.widest))

    if samples.x_origin is None:
        return Moments.about_zero(weight, count, root(u, v))
    x_mean, y_mean = (weigh(values, w).sum(0) / one_if_zero(weight) for values in (u, v))
    return _centred(samples, weight, count, x_mean, y_mean, root(u - x_mean, v - y_mean))


def _centred(samples: Samples, weight: Array, count: Array, x: Array, y: Array, scatter: Gram | Root) -> Moments:
    x_origin, y_origin = jnp.asarray(samples.x_origin, x.dtype), jnp.asarray(samples.y_origin, y.dtype)
    return Moments(weight, count, x_origin, y_origin, x, y, scatter)


def _totals(samples: Samples, machine: Machine) -> Totals:
    d, weights = samples.shape[0], samples.weights
    if weights is None:
        return machine.add_shards((jnp.asarray(d, machine.widest),) * 2)
    size = plan.samples_per_scan(d, 1, machine)

    def block(start: Index, fresh: Array | None) -> tuple[Array, Array]:
        w = read_weights(take_block(weights, start, size), machine, fresh)
        count = (w if w.dtype == bool else w > 0).sum().astype(machine.widest)
        return count if w.dtype == bool else jnp.where(w >= 0, w, jnp.nan).sum(), count

    return machine.add_shards(sum_blocks(block, d, size))


def _triangle(samples: Samples, machine: Machine) -> Root:
    """The square Root of the samples √w [u v]; if they have an origin, of √w [1 u v]."""
    found = triangle_by_kernel(samples, samples.shape[1], machine)
    root = _triangle_in_blocks(samples, machine) if found is None else Root(*found)
    if not machine.sample_axes:
        return root
    parts = root.x, root.y, root.rest[None]
    x, y, rests = jax.tree.map(lambda a: lax.all_gather(a, machine.sample_axes, tiled=True), parts)
    return Root(x, y, column_norms(rests)).compact()


def _triangle_in_blocks(samples: Samples, machine: Machine) -> Root:
    d, n, m = samples.shape
    centred, size = samples.x_origin is not None, plan.samples_per_qr(d, n, m, machine)

    def absorb(root: Root, start: Index, fresh: Array | None) -> Root:
        u, v, w = read_block(samples, start, size, fresh, machine)
        # Otherwise XLA hands LAPACK's column order back to all the data, and makes a transposed copy of it.
        u, v = with_layout_constraint((u, v), MemoryLayout(major_to_minor=(0, 1)))
        if centred:
            u = jnp.pad(u, ((0, 0), (1, 0)), constant_values=1)
        # The new samples go first: Householder's method is stabler when the zeros of an empty root come last.
        return Root(root_weigh(u, w), root_weigh(v, w), jnp.zeros_like(root.rest)).plus(root).compact()

    k, dtype = n + centred, machine.working_dtype(samples.x.dtype, samples.y.dtype)
    empty = Root(jnp.zeros((k, k), dtype), jnp.zeros((k, m), dtype), jnp.zeros(m, machine.widest))
    return fold_blocks(absorb, empty, d, size)
