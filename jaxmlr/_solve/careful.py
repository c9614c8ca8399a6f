"""The careful solve: drop the directions that are noise, and take the smallest solution in the rest.

Rank is judged with every column measured in units of its own noise, so the caller's units cannot change
it. Ties and the ridge are in the caller's units, so the range is carried back to those.
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._linalg import column_norms, eigh, nonzero, qr, squares, svd
from jaxmlr._machine import Machine
from jaxmlr._precision import Precision
from jaxmlr._products.moments import Moments
from jaxmlr._products.scatter import Gram
from jaxmlr._solve.rank import input_noise, shifted_norms
from jaxmlr._solve.types import Factored


def factor_carefully(
    moments: Moments, ridge: Array | None, rcond: Array | None, precision: Precision, machine: Machine
) -> Factored:
    """Factor moments of any rank, for the ridges in `ridge` (1|m,); None stands for zero."""
    scatter, norms = moments.scatter, shifted_norms(moments)
    n, is_gram = len(norms), isinstance(scatter, Gram)
    arithmetic_noise = norms * (precision.gram_noise(n) ** 0.5 if is_gram else precision.root_noise)
    noise = jnp.maximum(arithmetic_noise, input_noise(moments, rcond, precision))
    if ridge is not None:  # a ridge makes the answer unique, so the input's own noise is no reason to drop
        noise = jnp.where(ridge.min() > 0, arithmetic_noise, noise)
    alive = norms > 0
    unit = jnp.where(alive, noise, 1)[:, None]

    # X / unit = U diag(s) Vᴴ, and `targets` is UᴴY.
    if is_gram:
        values, v = eigh(scatter.xx / unit / unit.T)
        s = jnp.sqrt(jnp.maximum(values, 0))
        targets = (scatter.xy / unit).T @ v.conj() / nonzero(s)
    else:
        u, s, v = svd(scatter.x / unit.T)
        targets = scatter.y.T @ u.conj()
    kept = s > 1
    s = jnp.where(kept, s, 1)
    identified = alive & _outside_null_space(v, s, kept)
    v, targets = v * (kept & alive[:, None]), jnp.where(kept, targets, 0)

    rank = kept.sum(dtype=jnp.int32)
    basis = _range_basis(v, unit, identified, rank)
    pseudo_inverse = basis @ (basis.conj().T @ (v / s / unit))
    lost = jnp.where(alive & ~identified, noise, 0).max() ** 2
    plain = Factored(pseudo_inverse, jnp.ones_like(s), jnp.zeros_like(s), targets, basis, identified, rank, lost)
    if ridge is None:
        return plain
    return lax.cond(
        ridge.max() > 0,
        lambda: _for_ridges(plain, (v * s * unit).conj().T @ basis, ridge.min(), machine),
        lambda: plain,
    )


def _outside_null_space(v: Array, s: Array, kept: Array) -> Array:
    """Which columns take no part in a dependency, beyond what a unit of noise would feign."""
    n, k = v.shape
    weights = squares(v)
    in_null_space = (weights * ~kept).sum(1)
    if k < n:
        # A thin V leaves out most of the null space. One minus a row's weight cancels for the heaviest rows,
        # so for those the part that V misses is formed.
        heaviest = lax.top_k(weights.sum(1), k)[1]
        missed = (jnp.arange(n)[:, None] == heaviest) - v @ v[heaviest].conj().T
        in_null_space += (1 - weights.sum(1)).at[heaviest].set(squares(missed).sum(0))
    feigned = (weights * kept / s**2).sum(1)
    return in_null_space <= jnp.minimum(feigned, 0.01 / n)


def _range_basis(v: Array, unit: Array, identified: Array, rank: Array) -> Array:
    """An orthonormal basis of the span of unit · V, in which each identified column is its own vector.

    The exact zeros matter: noise that leaks from a large column into a small one would swamp it.
    """
    position, tied_count = jnp.arange(v.shape[1]), rank - identified.sum()
    tied = jnp.where(identified[:, None], 0, v)
    directions = eigh(tied.conj().T @ tied)[1]
    spanning = unit * (tied @ directions) * (position < tied_count)
    # With the largest rows first, Householder's method keeps small rows accurate to their own size.
    order = jnp.argsort(-jnp.abs(spanning).max(1))
    orthonormal = jnp.zeros_like(spanning).at[order].set(qr(spanning[order])[0], unique_indices=True)
    own_position = tied_count + jnp.cumsum(identified) - 1
    own = identified[:, None] & (position == own_position[:, None])
    return jnp.where(position < tied_count, orthonormal, own)


def _for_ridges(plain: Factored, reduced: Array, ridge: Array, machine: Machine) -> Factored:
    """Diagonalise `reduced`, which is X in the basis of its range, for `ridge` and every larger one."""
    sizes = column_norms(reduced)
    order = jnp.argsort(-sizes)
    reduced = reduced[:, order]
    # Only QR iteration finds the small singular values of badly scaled columns to their own size.
    iterated = functools.partial(svd, algorithm=None if machine.platform == "tpu" else lax.linalg.SvdAlgorithm.QR)
    is_graded = sizes.max() > 1e3 * jnp.where(sizes > 0, sizes, jnp.inf).min()
    u, s, v = iterated(reduced) if machine.members > 1 else lax.cond(is_graded, iterated, svd, reduced)
    kept = jnp.arange(len(s)) < plain.rank
    size = jnp.where(kept, nonzero(jnp.hypot(s, jnp.sqrt(ridge))), jnp.inf)
    return plain._replace(
        factor=plain.basis[:, order] @ v / size,
        share=jnp.where(kept, (s / size) ** 2, 1),
        softness=size**-2,
        targets=plain.targets @ u.conj() * (s / size),
    )
