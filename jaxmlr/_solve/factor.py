"""The Factor: the work on x, done once for every output and for a range of ridges."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.batching import in_any_problem, select
from jaxmlr._moments.scatter import Norms

T = TypeVar("T")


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

    def gains(self, ridge: Array) -> Array:
        """(..., k) for (...) ridges."""
        if self.lengths is None:
            return jnp.ones((*ridge.shape, 1), ridge.dtype)
        return 1 / (1 + (ridge - self.ridge)[..., None] * self.lengths * self.lengths)

    def invert(self, vectors: Array, ridge: Array) -> Array:
        """(G + ridge)⁻¹ times each of (..., n) `vectors`, in the directions that are kept."""
        return self.columns.times(self.gains(ridge) * self.columns.adjoint_times(vectors))

    def outside(self, vectors: Array) -> Array:
        """The part of each of (..., n) `vectors` that lies in the dropped directions."""
        return jnp.where(self.is_smallest, vectors - self.basis.times(self.basis.adjoint_times(vectors)), 0)

    def is_settled_by(self, ridge: Array) -> Array:
        """Whether the ridge, and not the rule for ties, decides the dropped directions."""
        return jnp.sqrt(ridge) > self.dropped_size


def for_every_ridge(solve: Callable[[Array], tuple[T, Array]], ridges: Array) -> T:
    """Results for all `ridges`, from as few factors as will serve: usually one.

    `solve(least)` factors for that ridge, and returns results that lead with an axis for the ridges, and which of
    them its factor serves. The rest are solved again, so no ridge changes what another one gets.
    """
    if len(ridges) == 1:
        return solve(ridges[0])[0]
    solve = jax.jit(solve, inline=True)  # traced once for both the shapes and the loop

    def solve_next(state: tuple[T, Array]) -> tuple[T, Array]:
        results, pending = state
        least = jnp.where(pending, ridges, ridges.max()).min()
        new, served = solve(least)
        served = pending & (served | (ridges == least))
        merged = jax.tree.map(lambda a, b: select(served, a, b) if len(a) == len(ridges) else a, new, results)
        return merged, pending & ~served

    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(solve, ridges[0])[0]), jnp.ones(len(ridges), bool)
    return lax.while_loop(lambda state: in_any_problem(state[1]), solve_next, start)[0]
