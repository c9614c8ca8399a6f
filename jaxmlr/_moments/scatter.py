"""Two forms for the second moments of the samples [x y], with one interface.

A Gram holds the cross products themselves. A Root holds a few samples that have the same cross products,
which keeps the digits that squaring would lose.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.xla import as_laid_out
from jaxmlr._jax.linalg import column_norms, qr, split_product, squares, sum_lines, zero_if_bad

# A sum over a few thousand samples errs by up to about ten roundings, and three such sums cancel in an error.
GRAM_ROUNDINGS = 32


class Norms(NamedTuple):
    """The length of each column of x (n,) and of y (m,). It is not finite where a bad value is."""

    x: Array
    y: Array


class Residuals(NamedTuple):
    """Sums over the residuals r = y - A x - b of each row of A, with r measured in a given unit.

    Attributes:
        slope: (m, n) Σ w r x̄, with x centred: half the downhill gradient of the error.
        squares: (m,) Σ w |r|², with r centred.
        noise: how far rounding may have moved `squares`, over the square of the terms that cancel in r.
        mean: (m,) the weighted mean of r.
    """

    slope: Array
    squares: Array
    noise: float
    mean: Array | float = 0.0


class Gram(NamedTuple):
    """xx = XᴴX (n, n), xy = XᴴY (n, m), and yy, the diagonal of YᴴY (m,)."""

    xx: Array
    xy: Array
    yy: Array

    def norms(self) -> Norms:
        # Centring can leave a square just below zero. The rank test and the errors allow for that much noise.
        return Norms(*(jnp.sqrt(jnp.maximum(values, 0)) for values in (self.xx.diagonal().real, self.yy)))

    def residuals(self, coef: Array, unit: Array) -> Residuals:
        coef, xy = coef.T / unit, self.xy / unit
        slope = xy - self.xx @ coef
        noise = GRAM_ROUNDINGS * float(jnp.finfo(unit.dtype).eps)
        return Residuals(slope.T, self.yy / unit / unit - sum_lines((coef.conj() * (xy + slope)).real), noise)

    def with_sample(self, x: Array, y: Array) -> Self:
        return self.plus(type(self)(jnp.outer(x.conj(), x), jnp.outer(x.conj(), y), squares(y)))

    def plus(self, other: Self) -> Self:
        return type(self)(self.xx + other.xx, self.xy + other.xy, self.yy + other.yy)

    def without_y(self) -> "Gram":
        """The same x against zeros, whose error is the curvature |X a_k|²."""
        return Gram(self.xx, jnp.zeros_like(self.xy[:, :1]), jnp.zeros_like(self.yy[:1]))

    def compact(self) -> "Gram":
        return self

    def as_gram(self) -> "Gram":
        return self


class Root(NamedTuple):
    """Samples x (k, n) and y (k, m), and `rest` (m,), the length of the part of y that x cannot explain."""

    x: Array
    y: Array
    rest: Array

    def norms(self) -> Norms:
        return Norms(column_norms(self.x), jnp.hypot(column_norms(self.y), self.rest))

    def residuals(self, coef: Array, unit: Array, exactly: Array | bool = False) -> Residuals:
        r = (self.y - self.x @ coef.T) * (1 / unit)
        head, tail = split_product(as_laid_out(self.x.conj().T, len(coef)), r, exactly)
        slope = as_laid_out(head + tail, len(coef))
        errors = squares(r).sum(0) + (self.rest / unit) ** 2
        return Residuals(slope.T, errors, float(jnp.finfo(r.dtype).eps) ** 2)

    def with_sample(self, x: Array, y: Array) -> Self:
        return self.plus(type(self)(x[None], y[None], jnp.zeros_like(self.rest)))

    def plus(self, other: Self) -> Self:
        x, y = jnp.concatenate([self.x, other.x]), jnp.concatenate([self.y, other.y])
        return type(self)(x, y, jnp.hypot(self.rest, other.rest))

    def without_y(self) -> "Root":
        return Root(self.x, jnp.zeros_like(self.y[:, :1]), jnp.zeros_like(self.rest[:1]))

    def compact(self) -> "Root":
        """The same moments in at most n samples, with x a triangle."""
        (k, n), m = self.x.shape, self.y.shape[1]
        if plan.reflects_outputs(k, n, m):
            bad = jnp.where(jnp.isfinite(self.y).all(0), 0, jnp.nan)  # kept out, or it would spread to later columns
            triangle = qr(jnp.concatenate([self.x, zero_if_bad(self.y)], 1))[1]
            triangle, explained, unexplained = triangle[:n, :n], triangle[:n, n:] + bad, triangle[n:, n:]
        else:
            q, triangle = qr(self.x)
            explained = q.conj().T @ self.y
            unexplained = self.y - q @ explained
        return Root(triangle, explained, jnp.hypot(self.rest, column_norms(unexplained)))

    def as_gram(self) -> Gram:
        return Gram(self.x.conj().T @ self.x, self.x.conj().T @ self.y, self.norms().y ** 2)
