"""Two forms for the second moments of the rows [x y], with one interface.

A Gram holds the cross products themselves. A Root holds a few rows that have the same cross products,
which keeps the digits that squaring would lose.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._linalg import column_norms, finite, qr, squares


class Gram(NamedTuple):
    """xx = XᴴX (n, n), xy = XᴴY (n, m), and yy, the diagonal of YᴴY (m,)."""

    xx: Array
    xy: Array
    yy: Array

    def x_norms(self) -> Array:
        return jnp.sqrt(jnp.maximum(self.xx.diagonal().real, 0))

    def y_squares(self) -> Array:
        return jnp.maximum(self.yy, 0)

    def finite_outputs(self) -> Array:
        return jnp.isfinite(self.xx.diagonal()).all() & jnp.isfinite(self.yy)

    def errors(self, coef: Array) -> Array:
        """|X a_k - y_k|² for each row a_k of `coef`. Rounding can leave it just below zero."""
        return self.yy + (coef.conj() * (coef @ self.xx.T - 2 * self.xy.T)).real.sum(1)

    def with_row(self, x: Array, y: Array) -> "Gram":
        return self.plus(Gram(jnp.outer(x.conj(), x), jnp.outer(x.conj(), y), squares(y)))

    def plus(self, other: "Gram") -> "Gram":
        return Gram(self.xx + other.xx, self.xy + other.xy, self.yy + other.yy)

    def without_y(self) -> "Gram":
        """The same x against zeros, whose `errors` are the curvature |X a_k|²."""
        return Gram(self.xx, jnp.zeros_like(self.xy[:, :1]), jnp.zeros_like(self.yy[:1]))

    def compact(self) -> "Gram":
        return self

    def as_gram(self) -> "Gram":
        return self


class Root(NamedTuple):
    """Rows x (k, n) and y (k, m), and `rest` (m,), the squares of y that no column of x can explain."""

    x: Array
    y: Array
    rest: Array

    def x_norms(self) -> Array:
        return column_norms(self.x)

    def y_squares(self) -> Array:
        return squares(self.y).sum(0) + self.rest

    def finite_outputs(self) -> Array:
        return jnp.isfinite(self.x).all() & jnp.isfinite(self.y).all(0)

    def errors(self, coef: Array) -> Array:
        return squares(self.x @ coef.T - self.y).sum(0) + self.rest

    def with_row(self, x: Array, y: Array) -> "Root":
        return self.plus(Root(x[None], y[None], jnp.zeros_like(self.rest)))

    def plus(self, other: "Root") -> "Root":
        x, y = jnp.concatenate([self.x, other.x]), jnp.concatenate([self.y, other.y])
        return Root(x, y, self.rest + other.rest)

    def without_y(self) -> "Root":
        return Root(self.x, jnp.zeros_like(self.y[:, :1]), jnp.zeros_like(self.rest[:1]))

    def compact(self) -> "Root":
        """The same moments in at most n rows, with x a triangle."""
        (k, n), m = self.x.shape, self.y.shape[1]
        if 2 * m <= n <= k:  # reflecting a few outputs along with x is cheaper than forming Q
            bad = jnp.where(jnp.isfinite(self.y).all(0), 0, jnp.nan)  # kept out, or it would spread to later columns
            triangle = qr(jnp.concatenate([self.x, finite(self.y)], 1))[1]
            return Root(triangle[:n, :n], triangle[:n, n:] + bad, self.rest + squares(triangle[n:, n:]).sum(0))
        q, triangle = qr(self.x)
        explained = q.conj().T @ self.y
        return Root(triangle, explained, self.rest + squares(self.y - q @ explained).sum(0))

    def as_gram(self) -> Gram:
        return Gram(self.x.conj().T @ self.x, self.x.conj().T @ self.y, self.y_squares())
