"""The inverse Cholesky factor, which turns every later solve into a matrix product."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._machine import Machine
from jaxmlr._products.nvidia import inverse_cholesky_kernel

# From this size LAPACK starts threads, which spin long after the call and take the cores from XLA.
_THREADED = 32
_LARGEST_ELIMINATION = 160


def inverse_cholesky(gram: Array, machine: Machine) -> Array:
    """The upper triangular F with F Fᴴ = gram⁻¹. Not finite unless `gram` is positive definite."""
    n = len(gram)
    if n <= 4 and machine.members > 1:
        return _eliminate(gram)
    if machine.platform == "cpu" and n >= _THREADED:
        return _eliminate(gram) if n <= _LARGEST_ELIMINATION else _by_halves(gram, machine)
    kernel = inverse_cholesky_kernel(n, machine) if gram.dtype == jnp.float64 else None
    if kernel is not None:
        return kernel(gram)
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    return lax.linalg.triangular_solve(lower, jnp.eye(n, dtype=gram.dtype), left_side=True, lower=True).conj().T


def _by_halves(gram: Array, machine: Machine) -> Array:
    half = len(gram) // 2
    first = inverse_cholesky(gram[:half, :half], machine)
    coupling = gram[half:, :half] @ first
    second = inverse_cholesky(gram[half:, half:] - coupling @ coupling.conj().T, machine)
    corner = -(first @ coupling.conj().T) @ second
    return jnp.block([[first, corner], [jnp.zeros_like(coupling), second]])


@jax.jit
def _eliminate(gram: Array) -> Array:
    """Gaussian elimination by columns, in place: finished rows hold F, and the diagonal the pivots."""
    n = len(gram)
    index = jnp.arange(n)

    def step(p: Array, matrix: Array) -> Array:
        multiples = jnp.where(index > p, matrix[p] / matrix[p, p].real, 0)
        return jnp.where((index == p)[:, None] & (index > p), -multiples, matrix - matrix[:, p, None] * multiples)

    matrix = lax.fori_loop(0, n - 1, step, gram, unroll=n <= 4)
    return (jnp.triu(matrix, 1) + jnp.eye(n, dtype=gram.dtype)) * lax.rsqrt(matrix.diagonal().real)
