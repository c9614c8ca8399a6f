"""The careful factorisation: drop the directions that are noise, and solve again in a basis of the rest.

Rank is judged in units of the noise, but ties and the ridge are in the caller's, so the basis is carried back to those.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.linalg import column_norms, eigh, qr
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Gram
from jaxmlr._solve.factor import Columns, Factor
from jaxmlr._solve.options import Options
from jaxmlr._solve.rank import USUAL_ROUNDINGS, Verdict, judge_rank

# The smallest solution leans on the largest columns. Where singular values fade with no gap, that is no tie but
# another model, and a worse one. So these limits on the ratio between the units of tied columns are tried in turn:
# none; one that spans the dummies of levels a thousand times as frequent; and equal units, which is the truncated
# SVD and always fits.
_UNIT_RATIOS = (float("inf"), 32.0, 1.0)
_HEAVY_RIDGE = 100  # beside unit images, penalty terms this long cost the QR two digits, the most that is spared


class _Choice(NamedTuple):
    """One way to break the ties.

    Attributes:
        basis: (n, k) of the solutions that it allows.
        columns: (n, k) another basis of them: F.
        image: X F.
        attempt: its place in `_UNIT_RATIOS`.
        fits: whether it fits as well as the truncated SVD.
    """

    basis: Array
    columns: Array
    image: Array
    attempt: Array
    fits: Array


def factor_carefully(moments: Moments, ridge: Array, options: Options) -> Factor:
    """Factor moments of any rank."""
    scatter, norms = moments.scatter, moments.scatter.norms()
    verdict = judge_rank(moments, norms, ridge, options)
    choice, rank = _break_ties(verdict, ridge, options), verdict.spectrum.kept.sum(dtype=jnp.int32)
    is_smallest, is_independent = choice.attempt == 0, rank >= moments.largest_rank(options.settings.fit_intercept)
    drops_nothing = ~verdict.tied.any() | (is_independent & is_smallest)
    # A larger ridge keeps no more of a Root, but it lets Cholesky's method keep all of a Gram.
    serves_larger = drops_nothing | (verdict.is_settled & (not isinstance(scatter, Gram)))
    return Factor(
        columns=Columns(choice.columns),
        targets=choice.columns.conj().T @ scatter.xy
        if isinstance(scatter, Gram)
        else choice.image.conj().T @ scatter.y,
        ridge=ridge,
        largest_ridge=jnp.where(serves_larger, jnp.inf, ridge),
        lengths=None,
        basis=Columns(choice.basis),
        rank=rank,
        identified=verdict.identified,
        is_smallest=is_smallest,
        dropped_size=jnp.where(drops_nothing, 0, verdict.dropped_size),
        norms=norms,
    )


def _break_ties(verdict: Verdict, ridge: Array, options: Options) -> _Choice:
    (root, unit, u, s, v, kept), identified, tied, _, is_settled = verdict
    v, inverse_s, rank = v * kept, jnp.where(kept, 1 / s, 0), kept.sum()
    v_tied = jnp.where(tied[:, None], v, 0)
    v_tied = v_tied @ eigh(v_tied.conj().T @ v_tied)[1]  # whose leading columns now span it
    # The truncated SVD fits each kept singular vector with coefficients 1 / s long, in units of the noise. A choice
    # may be four times as long, or as far off, which everyday designs in like units need. Beyond that, its rounding
    # may cost 10 ε of y's squares, and where the tie is inexact it may miss by 1e-4, which even a close fit hides.
    precision = options.precision
    costs_eps = max(USUAL_ROUNDINGS, precision.root_noise / precision.result) * 4 * precision.result**0.5
    farthest, longest = (
        jnp.where(kept, jnp.maximum(4 * inverse_s, most), jnp.inf) for most in (min(costs_eps, 1e-4), 4 * costs_eps)
    )

    def choose(attempt: Array) -> _Choice:
        ratio = jnp.array(_UNIT_RATIOS, unit.dtype)[attempt]
        # Columns on which the ridge outweighs the noise always keep the caller's units, since the penalty is in those.
        metric = jnp.minimum(unit, jnp.maximum(ratio * jnp.where(tied, unit, jnp.inf).min(), jnp.sqrt(ridge)))[:, None]
        orthonormal = _range_basis(metric * v_tied, identified, rank)
        basis = metric / unit[:, None] * orthonormal
        # X takes these to nearly orthonormal vectors, so that QR has little to do and loses no digits.
        start = basis @ (orthonormal.conj().T @ (v * inverse_s / metric))
        if options.has_ridge:
            # But they mix inputs of all sizes, so a heavy ridge on some would cost the rest digits. And a direction
            # that only the ridge keeps may have no singular vector among the columns that are alive.
            is_light = jnp.sqrt(ridge) * jnp.abs(start).max() < _HEAVY_RIDGE
            start = jnp.where(is_light & (inverse_s < 1).all(), start, basis)
        image = jnp.concatenate([jnp.sqrt(ridge) * start, root @ start]) if options.has_ridge else root @ start
        columns, image = _orthonormalise(start, image, rank)
        image = image[-len(root) :]
        overlaps = image.conj().T @ u
        missed = jnp.where(ridge > 0, 0, column_norms(u - image @ overlaps))
        fits = ((missed <= farthest) & (column_norms(unit[:, None] * columns @ overlaps) <= longest)).all()
        must_do = ~tied.any() | is_settled | (attempt == len(_UNIT_RATIOS) - 1)
        return _Choice(basis, columns, image, attempt, fits | must_do)

    nothing = _Choice(jnp.zeros_like(v), jnp.zeros_like(v), jnp.zeros_like(u), jnp.int32(-1), jnp.zeros((), bool))
    return lax.while_loop(lambda choice: ~choice.fits, lambda choice: choose(choice.attempt + 1), nothing)


def _range_basis(spanning: Array, identified: Array, rank: Array) -> Array:
    """An orthonormal basis of the leading columns of `spanning`, and then each identified column as its own vector.

    The exact zeros matter: noise that leaks from a large column into a small one would swamp it.
    """
    position, tied_rank = jnp.arange(spanning.shape[1]), rank - identified.sum()
    spanning = jnp.where(position < tied_rank, spanning, 0)
    # With the largest entries first, Householder's method keeps the small ones accurate to their own size.
    order = jnp.argsort(-jnp.abs(spanning).max(1))
    orthonormal = jnp.zeros_like(spanning).at[order].set(qr(spanning[order])[0], unique_indices=True)
    own = identified[:, None] & (position == (tied_rank + jnp.cumsum(identified) - 1)[:, None])
    return jnp.where(position < tied_rank, orthonormal, own)


def _orthonormalise(columns: Array, image: Array, rank: Array) -> tuple[Array, Array]:
    """Mix the first `rank` of `columns` so that their `image`, mixed alike, is orthonormal. The others are zero."""
    k = columns.shape[1]
    q, r = qr(jnp.concatenate([jnp.diag(jnp.arange(k) >= rank).astype(image.dtype), image]))
    # Solved from the other side, the inverse would leave the image far from orthonormal.
    return columns @ lax.linalg.triangular_solve(r, jnp.eye(k, dtype=r.dtype), left_side=True), q[k:]
