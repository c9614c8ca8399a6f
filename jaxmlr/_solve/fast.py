"""The fast solves: factor the normal equations, or their dual, and say whether that can be trusted."""

import jax.numpy as jnp
from jax import Array

from jaxmlr._linalg import eigh, nonzero, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import Precision
from jaxmlr._products.moments import Moments
from jaxmlr._solve.cholesky import inverse_cholesky
from jaxmlr._solve.rank import input_noise, shifted_norms
from jaxmlr._solve.types import Factored

# An eigendecomposition errs in proportion to the largest eigenvalue, whatever the columns' units.
_NORMWISE_LIMIT = 1e-9


def factor_gram(
    moments: Moments, ridge: Array, rcond: Array | None, precision: Precision, machine: Machine, spectral: bool
) -> tuple[Factored, Array]:
    """Factor XᴴX + ridge. A `spectral` factorisation also serves every larger ridge."""
    gram, norms = moments.scatter, shifted_norms(moments)
    limit = precision.gram_limit(len(norms))
    noise = jnp.maximum(input_noise(moments, rcond, precision) ** 2, limit * norms**2)
    return _factor(gram.xx, gram.xy, ridge, noise, norms == 0, limit, machine, spectral)


def factor_dual(
    moments: Moments,
    null_row: Array | None,
    ridge: Array,
    rcond: Array | None,
    precision: Precision,
    machine: Machine,
    spectral: bool,
) -> tuple[Factored, Array]:
    """Factor X Xᴴ + ridge, for moments that hold the d < n rows of X themselves.

    `null_row` (d,) is the unit vector that centring has removed from every column, if any.
    """
    x, y = moments.scatter.x, moments.scatter.y
    kernel = x @ x.conj().T
    sizes = kernel.diagonal().real
    if null_row is not None:
        kernel += sizes.max() * jnp.outer(null_row, null_row)
    limit = max(precision.gram_limit(len(x)), _NORMWISE_LIMIT)
    column_noise = jnp.maximum(input_noise(moments, rcond, precision), precision.root_noise * shifted_norms(moments))
    noise = jnp.maximum(column_noise.max() ** 2, limit * kernel.diagonal().real)
    dead = sizes == 0 if null_row is None else null_row == 0
    dual, trusted = _factor(kernel, y, ridge, noise, dead, limit, machine, spectral)
    in_range = (sizes > jnp.finfo(sizes.dtype).tiny / limit) | (x == 0).all(1)
    rank = jnp.maximum(dual.rank - (null_row is not None), 0)
    return dual._replace(rank=rank), trusted & in_range.all()


def primal_of(dual: Factored, moments: Moments) -> Factored:
    """The factored XᴴX, from a spectral factorisation of X Xᴴ that has no ridge in it."""
    basis = moments.scatter.x.conj().T @ dual.factor
    root = jnp.sqrt(dual.softness)
    identified = jnp.zeros(len(basis), bool)
    return dual._replace(factor=basis * root, targets=dual.targets / root, basis=basis, identified=identified)


def _factor(
    gram: Array,
    right_sides: Array,
    ridge: Array,
    noise: Array,
    dead: Array,
    limit: float,
    machine: Machine,
    spectral: bool,
) -> tuple[Factored, Array]:
    """Factor gram + ridge, and test that it exceeds diag(noise). Dead rows and columns are left out."""
    n, largest = len(gram), nonzero(gram.diagonal().real.max())
    diagonal = jnp.eye(n, dtype=bool)
    gram = jnp.where(diagonal & dead, largest, gram)
    if spectral:
        values, vectors = eigh(gram)
        softness = 1 / (values + ridge)
        factor, share = vectors * jnp.sqrt(softness), values * softness
        noise = jnp.maximum(noise, max(limit, _NORMWISE_LIMIT) * values[0] * ~dead)
        noise = jnp.where(jnp.isfinite(gram.diagonal()), noise, jnp.nan)
    else:
        factor = inverse_cholesky(jnp.where(diagonal, gram + ridge, gram), machine)
        share, softness = jnp.ones_like(noise), jnp.zeros_like(noise)
    factor = jnp.where(dead[:, None], 0, factor)
    # The trace of noise · inverse bounds its largest eigenvalue, and costs no second factorisation.
    trusted = (noise * squares(factor).sum(1)).sum() < 1
    basis, rank = (diagonal & ~dead).astype(gram.dtype), (~dead).sum(dtype=jnp.int32)
    targets = right_sides.T @ factor.conj()
    return Factored(factor, share, softness, targets, basis, ~dead, rank, jnp.zeros_like(largest)), trusted
