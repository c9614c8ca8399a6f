"""Moments: all that least squares needs to know about the samples."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._jax.linalg import one_if_zero
from jaxmlr._moments.scatter import Gram, Norms, Root


class Moments(NamedTuple):
    """Weighted means, and the scatter about them. Without centring, origins and means are zero.

    Attributes:
        weight: the total weight; NaN if a weight was invalid.
        sample_count: the number of samples of positive weight.
        x_origin: (n,) a point near the data. Means are kept apart from it, so an offset costs no digits.
        y_origin: (m,) likewise.
        x_mean: (n,) the mean of x - x_origin.
        y_mean: (m,) the mean of y - y_origin.
        scatter: the second moments about the means.
    """

    weight: Array
    sample_count: Array
    x_origin: Array
    y_origin: Array
    x_mean: Array
    y_mean: Array
    scatter: Gram | Root

    @classmethod
    def about_zero(cls, weight: Array, sample_count: Array, scatter: Gram | Root) -> "Moments":
        x, y = (jnp.zeros(part.shape[1], part.dtype) for part in scatter[:2])
        return cls(weight, sample_count, x, y, x, y, scatter)

    @property
    def centre(self) -> Array:
        """(n,) the mean of x."""
        return self.x_origin + self.x_mean

    def largest_rank(self, centred: bool) -> Array:
        """At this rank the samples are independent: each can be fitted exactly, and no change can raise it."""
        return self.sample_count - centred

    def valid_outputs(self, norms: Norms) -> Array:
        """(m,) the outputs that no bad value touches, given the scatter's norms."""
        return jnp.isfinite(self.weight) & jnp.isfinite(norms.x).all() & jnp.isfinite(norms.y)

    def as_multiplied(self, norms: Norms) -> Norms:
        """The norms as the columns were multiplied: shifted, but not yet centred. Rounding scales with these."""
        root = jnp.sqrt(self.weight)
        return Norms(jnp.hypot(norms.x, root * jnp.abs(self.x_mean)), jnp.hypot(norms.y, root * jnp.abs(self.y_mean)))

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both sets of samples: the scatters add, with one more sample for the gap in the means."""
        weight = self.weight + other.weight
        own, others = self.weight / one_if_zero(weight), other.weight / one_if_zero(weight)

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
        same_form = type(self.scatter) is type(other.scatter)
        a: Any
        a, b = (self.scatter, other.scatter) if same_form else (self.scatter.as_gram(), other.scatter.as_gram())
        scatter = a.plus(b).with_sample(x_gap, y_gap).compact()
        return Moments(weight, self.sample_count + other.sample_count, x_origin, y_origin, x_mean, y_mean, scatter)

    def uncentred(self) -> "Moments":
        root = jnp.sqrt(self.weight)
        scatter = self.scatter.with_sample(root * self.centre, root * (self.y_origin + self.y_mean))
        return Moments.about_zero(self.weight, self.sample_count, scatter)

    def bias(self, coef: Array, intercept: Array) -> Array:
        """The mean prediction less the mean of y."""
        return (intercept + coef @ self.x_origin - self.y_origin) + (coef @ self.x_mean - self.y_mean)
