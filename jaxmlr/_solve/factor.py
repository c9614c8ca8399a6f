"""The Factor: the work on x, done once for every output and for a range of ridges."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Norms, Residuals, Root
from jaxmlr._moments.source import Source


class Columns(NamedTuple):
    """An (n, k) matrix: `mix` itself, or samplesᴴ · mix, which wide data never has to multiply out."""

    mix: Array
    samples: Array | None = None

    def times(self, vectors: Array) -> Array:
        """The matrix times each of (..., k) `vectors`."""
        mixed = vectors @ self.mix.T
        return mixed if self.samples is None else mixed @ self.samples.conj()

    def adjoint_times(self, vectors: Array) -> Array:
        """Its adjoint times each of (..., n) `vectors`."""
        return (vectors if self.samples is None else vectors @ self.samples.T) @ self.mix.conj()

    def dense(self) -> Array:
        return self.mix if self.samples is None else self.samples.conj().T @ self.mix


class Factor(NamedTuple):
    """The centred Gram matrix G = XᴴWX, factored so that in the directions that are kept

        (G + λ)⁻¹ = F · diag(gains(λ)) · Fᴴ

    Usually F is the inverse of the Cholesky factor of G + λ, and the gains are 1.

    Attributes:
        columns: F, (n, k). Columns past the rank are zero.
        targets: (k, m) Fᴴ XᴴW y for each output: the right-hand sides of the normal equations.
        ridge: the ridge that is already in F.
        largest_ridge: the largest that F serves too; below `ridge` if F cannot be trusted at all.
        lengths: (k,) those of F's columns, if they are orthogonal. If None, F serves its own ridge alone.
        basis: (n, k) an orthonormal basis of the kept directions.
        rank: how many they are.
        identified: (n,) which coefficients the data determine on their own.
        is_smallest: whether ties go to the smallest coefficients in the caller's units. If not, `basis` is unusable.
        dropped_size: a ridge above its square makes the dropped directions too small to matter.
        norms: those of the data, in range even where their squares are not.
    """

    columns: Columns
    targets: Array
    ridge: Array
    largest_ridge: Array
    lengths: Array | None
    basis: Columns
    rank: Array
    identified: Array
    is_smallest: Array
    dropped_size: Array
    norms: Norms

    @property
    def is_trusted(self) -> Array:
        """False only for a fast factor that was not followed by a careful one."""
        return self.serves(self.ridge)

    @property
    def can_be_corrected(self) -> bool:
        """Whether F's columns may be mixed. Those that serve several ridges must stay orthogonal."""
        return self.lengths is None

    def serves(self, ridges: Array) -> Array:
        """Whether F can be trusted for these ridges, which are no less than its own."""
        return ridges <= self.largest_ridge

    def gains(self, ridge: Array) -> Array:
        """(..., k) for (...) ridges."""
        if self.lengths is None:
            return jnp.ones((*ridge.shape, 1), ridge.dtype)
        return 1 / (1 + (ridge - self.ridge)[..., None] * self.lengths * self.lengths)

    def invert(self, vectors: Array, ridge: Array) -> Array:
        """(G + ridge)⁻¹ times each of (..., n) `vectors`, in the directions that are kept."""
        return self.columns.times(self.gains(ridge) * self.columns.adjoint_times(vectors))

    def correction(self, overlaps: Array) -> Array:
        """What to multiply F by, so that Fᴴ (G + ridge) F is the identity, given (X F)ᴴ (X F) as measured."""
        identity, of_ridge = jnp.eye(len(overlaps), dtype=overlaps.dtype), jnp.sqrt(self.ridge) * self.columns.mix
        excess = overlaps + of_ridge.conj().T @ of_ridge - identity
        return identity - excess / 2 + 3 / 8 * excess @ excess

    def outside(self, vectors: Array) -> Array:
        """The part of each of (..., n) `vectors` that lies in the dropped directions."""
        return jnp.where(self.is_smallest, vectors - self.basis.times(self.basis.adjoint_times(vectors)), 0)

    def is_settled_by(self, ridge: Array) -> Array:
        """Whether the ridge, and not the rule for ties, decides the dropped directions."""
        return jnp.sqrt(ridge) > self.dropped_size


class FactoredSource(Source):
    """Samples that come with their Factor, whose targets were measured by projecting y on X F.

    Attributes:
        overlaps: (k, k) the cross products of X F; None if F has had its `correction`.
        root: reads the samples, as their own Root.
    """

    def __init__(self, moments: Moments, factor: Factor, overlaps: Array | None, root: Callable[[], Root]) -> None:
        self.moments, self.factor, self.overlaps, self.root = moments, factor, overlaps, root

    def residuals(self, coef: Array, unit: Array, exactly: Array | bool) -> Residuals:
        return self.root().residuals(coef, unit, exactly)
