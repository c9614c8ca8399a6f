"""Moments: all that least squares needs to know about the rows, and three ways to get them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._linalg import nonzero, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import is_complex, is_single
from jaxmlr._products.blocked import blocked_sums
from jaxmlr._products.contract import Rows, Sums
from jaxmlr._products.nvidia import choose_route
from jaxmlr._products.orthogonal import triangle
from jaxmlr._products.rows import read, root_weigh, totals, weigh
from jaxmlr._products.scatter import Gram, Root


class Moments(NamedTuple):
    """Weighted means, and the scatter about them. Without centring, origins and means are zero.

    Attributes:
        weight: the total weight; NaN if a weight was invalid.
        row_count: the number of rows of positive weight.
        x_origin: (n,) a point near the data. Means are kept apart from it, so an offset costs no digits.
        y_origin: (m,) likewise.
        x_mean: (n,) the mean of x - x_origin.
        y_mean: (m,) the mean of y - y_origin.
        scatter: a Gram or a Root.
    """

    weight: Array
    row_count: Array
    x_origin: Array
    y_origin: Array
    x_mean: Array
    y_mean: Array
    scatter: Any

    def valid_outputs(self) -> Array:
        return jnp.isfinite(self.weight) & self.scatter.finite_outputs()

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of rows: the scatters add, with one more row for the gap in the means."""
        weight = self.weight + other.weight
        own, others = self.weight / nonzero(weight), other.weight / nonzero(weight)

        def combine(origin: Array, mean: Array, other_origin: Array, other_mean: Array) -> tuple[Array, ...]:
            gap = (other_origin - origin) + (other_mean - mean)
            # Start from the heavier side, so that an empty or distant light one costs no digits.
            return (
                jnp.where(own >= others, origin, other_origin),
                jnp.where(own >= others, mean + others * gap, other_mean - own * gap),
                jnp.sqrt(self.weight * others) * gap,
            )

        x_origin, x_mean, x_gap = combine(self.x_origin, self.x_mean, other.x_origin, other.x_mean)
        y_origin, y_mean, y_gap = combine(self.y_origin, self.y_mean, other.y_origin, other.y_mean)
        scatter = self.scatter.plus(other.scatter).with_row(x_gap, y_gap).compact()
        return Moments(weight, self.row_count + other.row_count, x_origin, y_origin, x_mean, y_mean, scatter)

    def uncentred(self) -> "Moments":
        x, y = self.x_origin + self.x_mean, self.y_origin + self.y_mean
        scatter = self.scatter.with_row(jnp.sqrt(self.weight) * x, jnp.sqrt(self.weight) * y)
        return _uncentred(self.weight, self.row_count, scatter)

    def errors(self, coef: Array, intercept: Array) -> Array:
        """Σ w |coef·x + intercept - y|² for each output."""
        return self.scatter.errors(coef) + self.weight * squares(self.miss(coef, intercept))

    def miss(self, coef: Array, intercept: Array) -> Array:
        """The mean prediction less the mean of y."""
        return (intercept + coef @ self.x_origin - self.y_origin) + (coef @ self.x_mean - self.y_mean)


def cross_products(rows: Rows, machine: Machine) -> Sums:
    """The Sums of this device's rows, by the fastest route that meets the contract."""
    narrow = all(is_single(a.dtype) and not is_complex(a.dtype) for a in rows[:2])
    if machine.platform != "cuda" or not narrow:
        return blocked_sums(rows, machine)
    weights = None if rows.weights is None else rows.weights.astype(rows.weights.dtype)  # unpacks
    rows = rows._replace(weights=weights)
    return choose_route(rows, machine)(rows, machine)


def gram_moments(rows: Rows, machine: Machine, sums: Sums | None = None) -> Moments:
    """Moments with a Gram, from `sums` if this device's are already known."""
    sums = machine.add_shards(cross_products(rows, machine) if sums is None else sums)
    weight, count = totals(rows, machine)
    gram = Gram(sums.xx, sums.xy, sums.yy)
    if sums.x is None or sums.y is None:
        return _uncentred(weight, count, gram)
    x_mean, y_mean = sums.x / nonzero(weight), sums.y / nonzero(weight)
    x_sum = sums.x.conj()
    of_means = Gram(-jnp.outer(x_sum, x_mean), -jnp.outer(x_sum, y_mean), -weight * squares(y_mean))
    return _centred(rows, weight, count, x_mean, y_mean, gram.plus(of_means))


def triangle_moments(rows: Rows, machine: Machine) -> Moments:
    """Moments with a Root of n rows."""
    root, (weight, count) = triangle(rows, machine), totals(rows, machine)
    if rows.x_origin is None:
        return _uncentred(weight, count, root)
    # Eliminating the column of ones leaves the means in the first row, and centres the others.
    x_mean, y_mean = root.x[0, 1:] / nonzero(root.x[0, 0]), root.y[0] / nonzero(root.x[0, 0])
    return _centred(rows, weight, count, x_mean, y_mean, Root(root.x[1:, 1:], root.y[1:], root.rest))


def row_moments(rows: Rows, machine: Machine) -> Moments:
    """Moments whose Root is the d rows themselves, for data too wide for an n×n matrix."""
    (u, v, w), (weight, count) = read(rows, machine), totals(rows, machine)

    def root(u: Array, v: Array) -> Root:
        return Root(root_weigh(u, w), root_weigh(v, w), jnp.zeros(v.shape[1], machine.widest))

    if rows.x_origin is None:
        return _uncentred(weight, count, root(u, v))
    x_mean, y_mean = (weigh(values, w).sum(0) / nonzero(weight) for values in (u, v))
    return _centred(rows, weight, count, x_mean, y_mean, root(u - x_mean, v - y_mean))


def _centred(rows: Rows, weight: Array, count: Array, x_mean: Array, y_mean: Array, scatter: Any) -> Moments:
    x_origin, y_origin = jnp.asarray(rows.x_origin, x_mean.dtype), jnp.asarray(rows.y_origin, y_mean.dtype)
    return Moments(weight, count, x_origin, y_origin, x_mean, y_mean, scatter)


def _uncentred(weight: Array, count: Array, scatter: Any) -> Moments:
    x, y = (jnp.zeros(part.shape[1], part.dtype) for part in scatter[:2])
    return Moments(weight, count, x, y, x, y, scatter)
