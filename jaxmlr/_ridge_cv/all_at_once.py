"""Held-out errors under every ridge, from products whose number does not grow with the ridges.

The error is |y|² - 2 y·p + |p|², for predictions p = Z diag(g) t with Z = X F and the targets t. Only the gains
g = 1 / (1 + λ l²) depend on the ridge, and in |p|² = Σ_jk g_j g_k t_j t_k H_jk, with H = ZᵀZ, partial fractions
separate them:

    g_j g_k = (l_j² g_j - l_k² g_k) / (l_j² - l_k²)

So |p|² = Σ_j g_j² t_j² H_jj + 2 Σ_j g_j t_j (C t)_j, where C_jk = H_jk l_j² / (l_j² - l_k²) serves all the ridges.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.xla import as_laid_out
from jaxmlr._jax.batching import keep_or_redo
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.linalg import one_if_zero
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.scatter import GRAM_ROUNDINGS
from jaxmlr._ridge_cv.scoring import Scorer
from jaxmlr._solve.factor import Factor


def held_out_errors(scorer: Scorer, run: Array, usual_run: int, moments: Moments, factor: Factor) -> Array:
    """`Scorer.held_out_errors`, by this way where it is quicker and enough digits survive its subtractions."""
    (k, m), gains, precision = factor.targets.shape, factor.gains(scorer.options.ridges), scorer.options.precision
    if factor.lengths is None or not plan.scores_all_at_once(usual_run, k, m, len(gains)):
        return scorer.held_out_errors(run, usual_run, moments, factor)
    targets, size = factor.targets / scorer.unit, plan.samples_per_scoring_product(usual_run)
    outputs = scorer.block_sizes(size, factor)[1]

    def add(sums: tuple[Array, Array, Array], remaining: Array) -> tuple[Array, Array, Array]:
        x, y, _ = scorer.centred(remaining, size, moments)
        design = as_laid_out(factor.columns.adjoint_times(x).T, m)

        def output_block(start: Index) -> tuple[Array, Array]:
            part, t = take_block((y, targets), start, outputs, axis=1)
            return (part**2).sum(0), (gains @ (t * (design @ part))).T

        return jax.tree.map(jnp.add, sums, (design @ design.T, *map_blocks(output_block, m, outputs)))

    zeros = jnp.zeros((k, k), gains.dtype), jnp.zeros(m, gains.dtype), jnp.zeros((m, len(gains)), gains.dtype)
    overlaps, of_y, of_both = scorer.reduce_run(add, zeros, run, size)
    of_predictions, noise = squared_predictions(overlaps, targets, factor.lengths, gains, outputs)
    zero_or_nan = scorer.no_errors(moments, factor)
    errors = zero_or_nan + (of_y - 2 * of_both.T + of_predictions)
    # The residuals themselves would be rounded in proportion to y.
    allowed = jnp.maximum(precision.wanted * errors, precision.result * jnp.sqrt(errors * of_y))
    stands = (noise + GRAM_ROUNDINGS * precision.working * of_y <= allowed) | jnp.isnan(zero_or_nan)
    return keep_or_redo(stands.all(), errors, lambda: scorer.held_out_errors(run, usual_run, moments, factor))


def squared_predictions(
    overlaps: Array, targets: Array, lengths: Array, gains: Array, size: int
) -> tuple[Array, Array]:
    """(ridges, m) |p|², for `size` outputs at a time, and a bound on its error, which near-equal lengths make large."""
    limits, own = jnp.finfo(lengths.dtype), overlaps.diagonal()
    # C_jk + C_kj must be H_jk, so the gaps must be exact. Rounding keeps XLA from fusing the squaring into them.
    squares = lax.reduce_precision((lengths / one_if_zero(lengths.max())) ** 2, limits.nexp, limits.nmant - 1)
    gaps, off_diagonal = squares[:, None] - squares, (overlaps + overlaps.T) / 2 - jnp.diag(own)
    is_tied = jnp.abs(gaps) <= limits.eps * jnp.maximum(squares[:, None], squares)
    coupling = jnp.where(is_tied, 0, off_diagonal * squares[:, None] / gaps)
    # Each term has a few roundings, and a tied pair is left out whole. Cauchy-Schwarz bounds their sum over k.
    noise = jnp.linalg.norm(jnp.where(is_tied, off_diagonal, 4 * limits.eps * coupling), axis=1) + 4 * limits.eps * own

    def block(start: Index) -> tuple[Array, Array]:
        t = take_block(targets, start, size, axis=1)
        sums = (gains**2 * own) @ t**2 + 2 * gains @ (t * (coupling @ t))
        return sums.T, ((gains * noise) @ jnp.abs(t) * jnp.linalg.norm(t, axis=0)).T

    sums, bounds = map_blocks(block, targets.shape[1], size)
    return sums.T, bounds.T
