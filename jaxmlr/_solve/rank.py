"""Where the data end and the noise begins."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._jax.linalg import column_norms, eigh, one_if_zero, squares, svd
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import Gram, Norms
from jaxmlr._solve.options import Options

# Columns that users compute carry a few roundings each. And in a direction 16 roundings long, rounding the
# coefficients adds under 1% of what that direction explains to the error; at 2 it could add nearly all.
USUAL_ROUNDINGS, _FEWEST_ROUNDINGS = 16, 2


def column_noise(moments: Moments, norms: Norms, ridge: Array, options: Options) -> Array:
    """(n,) how far each centred column of x may be from the truth, or from what rounded coefficients can use.

    Centring cannot rescue a column whose offset has swallowed its variation. That matters only without a ridge,
    since a ridge makes the answer unique for the values as they are stored.
    """
    precision = options.precision
    relative = USUAL_ROUNDINGS * jnp.maximum(precision.stored, precision.result)
    if options.rcond is not None:
        relative = jnp.maximum(options.rcond, _FEWEST_ROUNDINGS * precision.result)
    offset = jnp.sqrt(moments.weight) * jnp.abs(moments.centre)
    return jnp.hypot(relative * norms.x, jnp.where(ridge > 0, 0, precision.stored * offset))


class Spectrum(NamedTuple):
    """The SVD U diag(s) Vᴴ of `root / unit`, where `root` has the cross products of X, and which of it is kept."""

    root: Array
    unit: Array
    u: Array
    s: Array
    v: Array
    kept: Array


class Verdict(NamedTuple):
    """What the rank test has found.

    Attributes:
        identified: (n,) the columns that take no part in a dependency.
        tied: (n,) those that do. A column of zeros is neither.
        dropped_size: the noise in the tied columns, which no dropped direction exceeds.
        is_settled: whether the ridge outweighs that.
    """

    spectrum: Spectrum
    identified: Array
    tied: Array
    dropped_size: Array
    is_settled: Array


def judge_rank(moments: Moments, norms: Norms, ridge: Array, options: Options) -> Verdict:
    """Measure every column in units of its own noise, so that the caller's cannot matter, and keep what exceeds 1."""
    is_gram, precision = isinstance(moments.scatter, Gram), options.precision
    relative = precision.gram_noise(len(norms.x)) ** 0.5 if is_gram else precision.root_noise
    of_arithmetic, of_data = relative * moments.as_multiplied(norms).x, column_noise(moments, norms, ridge, options)
    # A ridge bounds the coefficients, so only the noise that it does not outweigh is a reason to drop.
    # A ten-thousandth always stays, since the SVD loses as many digits as the columns then differ in length.
    beyond_ridge = of_data * jnp.sqrt(jnp.maximum(1 - (jnp.sqrt(ridge) / one_if_zero(of_data)) ** 2, 1e-8))
    alive = of_arithmetic > 0
    # Without a ridge, false noise can only veto a way to break ties, so a third of the bound is margin enough.
    unseen = of_arithmetic / jnp.where(ridge > 0, 1, 3)
    spectrum = _spectrum_of(moments, jnp.where(alive, jnp.maximum(of_arithmetic, beyond_ridge), 1), unseen)
    tied = alive & ~_outside_null_space(spectrum)
    dropped_size = jnp.where(tied, jnp.maximum(of_arithmetic, of_data), 0).max()
    is_settled = jnp.sqrt(ridge) > dropped_size
    if options.has_ridge and not is_gram:
        # A ridge that settles the weak directions also gives them small coefficients, as QR would. It is better
        # to leave those out only if they are exact dependencies, which QR has moved by two roundings at most.
        most = jnp.minimum(alive.sum(), moments.largest_rank(options.settings.fit_intercept))
        possible = jnp.arange(len(spectrum.s)) < most
        one_rounding = jnp.where(tied, of_arithmetic / spectrum.unit, 1).min() * precision.working / relative
        is_weak = possible & ~spectrum.kept & (spectrum.s >= 2 * one_rounding)
        keeps_all = is_settled & is_weak.any()
        spectrum = spectrum._replace(kept=spectrum.kept | (keeps_all & possible))
        # Ridge coefficients leave the true null space alone, so it must not be blurred by directions that are weak
        # only without the ridge. A few roundings still count as noise, which keeps exact ties exact.
        lifted = jnp.sqrt(ridge) * column_norms(spectrum.v / spectrum.unit[:, None])
        lifted = jnp.minimum(lifted, spectrum.s[0] / 8)  # the SVD's own error, a few ε of s[0], must still show
        under_ridge = spectrum._replace(s=jnp.hypot(spectrum.s, lifted))
        tied = jnp.where(is_settled, alive & ~_outside_null_space(under_ridge, 2 * one_rounding), tied)
    return Verdict(spectrum, alive & ~tied, tied, dropped_size, is_settled)


def _spectrum_of(moments: Moments, unit: Array, of_arithmetic: Array) -> Spectrum:
    scatter, alive = moments.scatter, of_arithmetic > 0
    if isinstance(scatter, Gram):
        values, v = eigh(scatter.xx / unit[:, None] / unit)
        s = jnp.sqrt(jnp.maximum(values, 0))  # what is below zero is below the noise too
        # The arithmetic's noise is not in the samples. Left in the root, it would act as a ridge on large columns.
        is_real = s > jnp.linalg.norm((of_arithmetic / unit)[:, None] * v, axis=0)
        root, u = (s * is_real)[:, None] * v.conj().T * unit, jnp.eye(len(s), dtype=v.dtype)
    else:
        root, (u, s, v) = scatter.x, svd(scaled := scatter.x / unit)
        # V errs in proportion to the longest column. A column shorter than s gives its own entries more precisely.
        is_short = (jnp.linalg.norm(scaled, axis=0)[:, None] < s) & (s > 1)
        v = jnp.where(is_short, scaled.conj().T @ u / s, v)
    return Spectrum(root, unit, u, s, v * alive[:, None], s > 1)


def _outside_null_space(spectrum: Spectrum, noise: Array | float = 1.0) -> Array:
    """Which columns take no part in a dependency, beyond what this much noise could make it seem."""
    _, _, _, s, v, _ = spectrum
    (n, k), weights = v.shape, squares(v)
    in_null_space = (weights * ~spectrum.kept).sum(1)
    if k < n:
        # A thin V leaves out most of the null space. One minus a column's weight cancels for the heaviest ones,
        # so for those the part that V misses is formed.
        heaviest = lax.top_k(weights.sum(1), k)[1]
        missed = (jnp.arange(n)[:, None] == heaviest) - v @ v[heaviest].conj().T
        in_null_space += (1 - weights.sum(1)).at[heaviest].set(squares(missed).sum(0))
    from_noise = jnp.where(spectrum.kept, weights * (noise / s) ** 2, 0).sum(1)
    return in_null_space <= jnp.minimum(from_noise, 0.01 / n)  # all of them together hold 1% of it at most
