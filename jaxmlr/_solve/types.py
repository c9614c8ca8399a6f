"""What goes into a solve and what comes out."""

import enum
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._precision import is_single, result_dtype


class Status(enum.IntEnum):
    """How far to trust one row of a result."""

    OK = 0
    RANK_DEFICIENT = 1
    """The data leave a direction undetermined; the coefficients are the smallest that fit."""
    NOT_CONVERGED = 2
    """Gradient descent stopped early or diverged; allow more steps, or lower the learning rate."""
    INVALID_INPUT = 3
    """A NaN, an infinity, or a negative weight or ridge touches this output, and its results are NaN."""


class Problem(NamedTuple):
    """The arrays of a fit. An axis marked 1|m has length 1 when all outputs share it.

    Attributes:
        x: (..., d, n).
        y: (..., d, m).
        weights: (..., d, 1|m), or None.
        ridge: (..., 1|m), or None for zero.
        rcond: (...), or None for the default.
    """

    x: Any
    y: Any
    weights: Any = None
    ridge: Any = None
    rcond: Any = None

    def single_outputs(self) -> tuple["Problem", "Problem"]:
        """One problem with weights (d, m) as m problems of one output, and the `in_axes` that map over them."""
        own_ridge = self.ridge is not None and self.ridge.shape[0] > 1
        ridge = self.ridge[:, None] if own_ridge else self.ridge
        columns = self._replace(y=self.y[:, :, None], weights=self.weights[:, :, None], ridge=ridge)
        return columns, Problem(None, 1, 1, 0 if own_ridge else None)


class Settings(NamedTuple):
    """The static choices of a fit.

    Attributes:
        fit_intercept: whether to centre.
        dtype: the type of the results.
        x_is_finer: whether x has more digits than single precision.
        with_inverse: whether to return what derivatives need.
        with_spread: whether to return what standard errors need.
        sample_axes: the mesh axes over which the samples are sharded.
    """

    fit_intercept: bool
    dtype: Any
    x_is_finer: bool
    with_inverse: bool = False
    with_spread: bool = False
    sample_axes: tuple[str, ...] = ()

    @classmethod
    def of(cls, x_dtype: Any, y_dtype: Any, fit_intercept: bool) -> "Settings":
        return cls(fit_intercept, result_dtype(x_dtype, y_dtype), not is_single(x_dtype))


class Factored(NamedTuple):
    """The centred Gram matrix G, factored once for every output and ridge.

    On the range of G, (G + ridge)⁻¹ = factor · diag(gains(ridge)) · factorᴴ.

    Attributes:
        factor: (n, k).
        share: (k,) see `gains`.
        softness: (k,) see `gains`; zero when the one ridge is already in the factor.
        targets: (m, k) factorᴴ Xᴴ y_k.
        basis: (n, k) an orthonormal basis of the range, padded with zero columns.
        identified: (n,) which coefficients the data determine on their own.
        rank: the dimension of the range.
        lost: the ridge above which the directions outside the range are truly zero.
    """

    factor: Array
    share: Array
    softness: Array
    targets: Array
    basis: Array
    identified: Array
    rank: Array
    lost: Array

    def gains(self, ridge: Array) -> Array:
        """(len(ridge), k)."""
        return 1 / (self.share + ridge[:, None] * self.softness)

    def rank_under(self, ridge: Array | None, count: Array) -> Array:
        """(1|m,) the rank to report: a ridge settles every direction, if there are any rows."""
        if ridge is None:
            return self.rank[None]
        return jnp.where((ridge > self.lost) & (count > 0), len(self.identified), self.rank)

    def coef(self, ridge: Array) -> Array:
        return (self.gains(ridge) * self.targets) @ self.factor.T

    def apply(self, vectors: Array, ridge: Array) -> Array:
        """(G + ridge_k)⁻¹ times each row of (m, n) `vectors`."""
        return (self.gains(ridge) * (vectors @ self.factor.conj())) @ self.factor.T

    def project(self, vectors: Array) -> Array:
        """The part of each row of (m, n) `vectors` that lies in the range."""
        return (vectors @ jnp.conj(self.basis)) @ self.basis.T


class Inverse(NamedTuple):
    """What the derivative rule keeps of a factorisation; see `derivative.py`.

    All of it describes the problem with weights and ridge multiplied by `scale`, which has the same
    solution and keeps the intermediate values within the range of single precision.

    Attributes:
        scale: (1|m,).
        factor: (1|m, n, k).
        basis: (1|m, n, k).
        gains: (1|m, k) for the inverse of G + ridge.
        bare_gains: (1|m, k) for the pseudo-inverse of G; zero where there is no null space to follow.
        free: (1|m,) whether a ridge, and not the rule for ties, decides the null-space part.
    """

    scale: Array
    factor: Array
    basis: Array
    gains: Array
    bare_gains: Array
    free: Array


class Spread(NamedTuple):
    """What standard errors need. The last of the n + 1 entries is the intercept's.

    Attributes:
        deviations: (1|m, n + 1) standard errors for a unit noise; finite even where not identified.
        identified: (1|m, n + 1).
        dof: (1|m,) residual degrees of freedom.
    """

    deviations: Array
    identified: Array
    dof: Array


class Solution(NamedTuple):
    """The answer to a Problem. After any leading axes, every array has an axis for the outputs.

    Attributes:
        coef: (m, n).
        intercept: (m,).
        level: (m,) the prediction at the centre.
        errors: (m,).
        r2: (m,).
        rank: (m,).
        status: (m,).
        residual_norms: (m,) the roots of the errors, which stay in range, if a Spread was asked for.
        centre: (1|m, terms, n) the mean of x, rounded to a sum of terms; None without an intercept.
        origin: (1, terms, n) likewise one point for all outputs, if an Inverse was asked for.
        multiplier: (m, n) z with coef = G z, if an Inverse was asked for.
        inverse: if asked for.
        spread: if asked for.
    """

    coef: Array
    intercept: Array
    level: Array
    errors: Array
    r2: Array
    rank: Array
    status: Array
    residual_norms: Array | None = None
    centre: Array | None = None
    origin: Array | None = None
    multiplier: Array | None = None
    inverse: Inverse | None = None
    spread: Spread | None = None
