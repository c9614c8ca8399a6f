"""The inverse Cholesky factor, which turns every later solve into a matrix product."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._machine import Machine
from jaxmlr._products.nvidia import inverse_cholesky_kernel

_LEAF = 192  # above this, matrix products beat the library's factorisation


def inverse_cholesky(gram: Array, machine: Machine) -> Array:
    """The upper triangular F with F Fᴴ = gram⁻¹. Not finite unless `gram` is positive definite."""
    n = len(gram)
    if n <= 4 and machine.members > 1:
        return _eliminate(gram)
    if machine.platform == "cuda" and gram.dtype == jnp.float64:
        kernel = inverse_cholesky_kernel(n, machine)
        if kernel is not None:
            return kernel(gram)
    if n <= _LEAF or machine.platform != "cpu":
        lower = lax.linalg.cholesky(gram, symmetrize_input=False)
        identity = jnp.eye(n, dtype=gram.dtype)
        return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True).conj().T
    half = n // 2
    first = inverse_cholesky(gram[:half, :half], machine)
    coupling = gram[half:, :half] @ first
    second = inverse_cholesky(gram[half:, half:] - coupling @ coupling.conj().T, machine)
    corner = -(first @ coupling.conj().T) @ second
    return jnp.block([[first, corner], [jnp.zeros_like(coupling), second]])


def _eliminate(gram: Array) -> Array:
    """Unrolled elimination, which a large batch of tiny problems runs as a few fused loops."""
    n = len(gram)
    factor, pivots = jnp.eye(n, dtype=gram.dtype), []
    for p in range(n):
        pivots.append(gram[p, p].real)
        multiples = jnp.where(jnp.arange(n) > p, gram[p] / pivots[p], 0)
        gram, factor = (matrix - matrix[:, p, None] * multiples for matrix in (gram, factor))
    return factor * lax.rsqrt(jnp.stack(pivots))
