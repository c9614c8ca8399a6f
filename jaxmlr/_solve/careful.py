"""The careful factorisation: drop the directions that are noise, and solve again in a basis of the rest.

Rank is judged with every column measured in units of its own noise, so the caller's units cannot change
it. Ties and the ridge are in the caller's units, so the kept directions are carried back to those.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.linalg import column_norms, eigh, one_if_zero, qr, squares, svd
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Gram
from jaxmlr._solve.factor import Columns, Factor
from jaxmlr._solve.options import Options
from jaxmlr._solve.rank import USUAL_ROUNDINGS, column_noise

# The smallest solution leans on the largest columns. Where singular values fade with no gap, that is no tie but
# another model, and a worse one. So these limits on the ratio between the units of tied columns are tried in turn:
# none; one that spans the dummies of levels a thousand times as frequent; and equal units, which is the truncated
# SVD and always fits.
_UNIT_RATIOS = (float("inf"), 32.0, 1.0)


class _Spectrum(NamedTuple):
    """The SVD U diag(s) Vᴴ of `root / unit`, where `root` has the cross products of X, and which of it is kept."""

    root: Array
    unit: Array
    u: Array
    s: Array
    v: Array
    kept: Array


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
    scatter, norms, precision = moments.scatter, moments.scatter.norms(), options.precision
    relative = precision.gram_noise(len(norms.x)) ** 0.5 if isinstance(scatter, Gram) else precision.root_noise
    of_arithmetic, of_data = relative * moments.as_multiplied(norms).x, column_noise(moments, norms, ridge, options)
    # A ridge bounds the coefficients, so only the noise that it does not outweigh is a reason to drop.
    unopposed = of_data * jnp.sqrt(jnp.maximum(1 - (jnp.sqrt(ridge) / one_if_zero(of_data)) ** 2, 0))
    alive = of_arithmetic > 0
    spectrum = _spectrum_of(moments, jnp.where(alive, jnp.maximum(of_arithmetic, unopposed), 1), alive)
    tied = alive & ~_outside_null_space(spectrum)
    dropped_size = jnp.where(tied, jnp.maximum(of_arithmetic, of_data), 0).max()
    is_settled, most = jnp.sqrt(ridge) > dropped_size, moments.sample_count - options.settings.fit_intercept
    if options.has_ridge and not isinstance(scatter, Gram):
        # A ridge that settles the weak directions also gives them a share, as QR would. It is better to
        # leave that out only if they are exact dependencies, which QR has moved by two roundings at most.
        possible = jnp.arange(len(spectrum.s)) < jnp.minimum(alive.sum(), most)
        exact = ~possible | spectrum.kept | (spectrum.s < 2 * precision.working / precision.root_noise)
        spectrum = spectrum._replace(kept=spectrum.kept | (is_settled & ~exact.all() & possible))
        tied &= spectrum.kept.sum() < alive.sum()
    identified, rank = alive & ~tied, spectrum.kept.sum(dtype=jnp.int32)

    basis, columns, image, attempt, _ = _break_ties(spectrum, identified, tied, ridge, is_settled, options)
    targets = columns.conj().T @ scatter.xy if isinstance(scatter, Gram) else image.conj().T @ scatter.y
    nothing_lost = ~tied.any() | ((rank >= most) & (attempt == 0))
    largest_ridge = jnp.where(nothing_lost | (is_settled & (not isinstance(scatter, Gram))), jnp.inf, ridge)
    return Factor(
        Columns(columns), targets, ridge, largest_ridge, None, Columns(basis), rank, identified, attempt == 0,
        jnp.where(nothing_lost, 0, dropped_size), norms,
    )  # fmt: skip


def _spectrum_of(moments: Moments, unit: Array, alive: Array) -> _Spectrum:
    scatter = moments.scatter
    if isinstance(scatter, Gram):
        values, v = eigh(scatter.xx / unit[:, None] / unit)
        s = jnp.sqrt(jnp.maximum(values, 0))  # what is below zero is below the noise too
        root, u = s[:, None] * v.conj().T * unit, jnp.eye(len(s), dtype=v.dtype)
    else:
        root, (u, s, v) = scatter.x, svd(scatter.x / unit)
    return _Spectrum(root, unit, u, s, v * alive[:, None], s > 1)


def _outside_null_space(spectrum: _Spectrum) -> Array:
    """Which columns take no part in a dependency, beyond what a unit of noise could make it seem."""
    _, _, _, s, v, _ = spectrum
    (n, k), weights = v.shape, squares(v)
    in_null_space = (weights * ~spectrum.kept).sum(1)
    if k < n:
        # A thin V leaves out most of the null space. One minus a column's weight cancels for the heaviest ones,
        # so for those the part that V misses is formed.
        heaviest = lax.top_k(weights.sum(1), k)[1]
        missed = (jnp.arange(n)[:, None] == heaviest) - v @ v[heaviest].conj().T
        in_null_space += (1 - weights.sum(1)).at[heaviest].set(squares(missed).sum(0))
    from_noise = jnp.where(spectrum.kept, weights / s**2, 0).sum(1)
    return in_null_space <= jnp.minimum(from_noise, 0.01 / n)  # all of them together hold 1% of it at most


def _break_ties(
    spectrum: _Spectrum, identified: Array, tied: Array, ridge: Array, is_settled: Array, options: Options
) -> _Choice:
    root, unit, u, s, v, kept = spectrum
    v, inverse_s, rank = v * kept, jnp.where(kept, 1 / s, 0), kept.sum()
    v_tied = jnp.where(tied[:, None], v, 0)
    v_tied = v_tied @ eigh(v_tied.conj().T @ v_tied)[1]  # whose leading columns now span it
    # The truncated SVD fits each kept singular vector with coefficients 1 / s long, in units of the noise. A choice may
    # take four times that, which everyday designs in like units need, or so little that it costs ε of y's squares.
    precision = options.precision
    roundings = max(USUAL_ROUNDINGS, precision.root_noise / precision.result)  # in one unit of noise
    allowed = jnp.where(kept, 4 * jnp.maximum(inverse_s, roundings * precision.result**0.5), jnp.inf)

    def choose(attempt: Array) -> _Choice:
        ratio = jnp.array(_UNIT_RATIOS, unit.dtype)[attempt]
        # Columns on which the ridge outweighs the noise always keep the caller's units, since the penalty is in those.
        metric = jnp.minimum(unit, jnp.maximum(ratio * jnp.where(tied, unit, jnp.inf).min(), jnp.sqrt(ridge)))[:, None]
        orthonormal = _range_basis(metric * v_tied, identified, rank)
        basis = metric / unit[:, None] * orthonormal
        # X takes these to nearly orthonormal vectors, so that QR has little to do and loses no digits.
        start = basis @ (orthonormal.conj().T @ (v * inverse_s / metric))
        if options.has_ridge:  # but they mix inputs of all sizes, so a heavy ridge on some would cost the rest digits
            start = jnp.where(jnp.sqrt(ridge) * jnp.abs(start).max() < 100, start, basis)
        image = jnp.concatenate([jnp.sqrt(ridge) * start, root @ start]) if options.has_ridge else root @ start
        columns, image = _orthonormalise(start, image, rank)
        image = image[-len(root) :]
        overlaps = image.conj().T @ u
        missed = jnp.where(ridge > 0, 0, column_norms(u - image @ overlaps))
        fits = (jnp.maximum(column_norms(unit[:, None] * columns @ overlaps), missed) <= allowed).all()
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
