"""The inverse Cholesky factor, which turns every later solve into a matrix product."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.xla import as_laid_out
from jaxmlr._jax.machine import Machine


def inverse_cholesky(gram: Array, machine: Machine) -> Array:
    """The upper triangular F with F Fᴴ = gram⁻¹. Not finite unless `gram` is positive definite."""
    n = len(gram)
    match plan.cholesky(n, gram.dtype == jnp.float64, machine):
        case plan.Cholesky.ELIMINATION:
            return _eliminate(gram)
        case plan.Cholesky.HALVES:
            return _by_halves(gram, machine)
        case plan.Cholesky.CPU_KERNEL:
            from jaxmlr._backends.cpu.launch import kernel_inverse_cholesky

            return kernel_inverse_cholesky(gram)
        case plan.Cholesky.GPU_KERNEL:
            from jaxmlr._backends.cuda import elimination

            return elimination.inverse_cholesky(gram)
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    return lax.linalg.triangular_solve(lower, jnp.eye(n, dtype=gram.dtype), left_side=True, lower=True).conj().T


def _by_halves(gram: Array, machine: Machine) -> Array:
    half = len(gram) // 2
    first = inverse_cholesky(gram[:half, :half], machine)
    coupling = gram[half:, :half] @ first
    adjoint = as_laid_out(coupling.conj().T, half)
    second = inverse_cholesky(gram[half:, half:] - coupling @ adjoint, machine)
    corner = -(first @ adjoint) @ second
    return jnp.block([[first, corner], [jnp.zeros_like(coupling), second]])


@jax.jit
def _eliminate(gram: Array) -> Array:
    """Gaussian elimination by columns, in place: the finished triangle holds F, and the diagonal the pivots."""
    n = len(gram)
    index = jnp.arange(n)

    def step(p: Array, matrix: Array) -> Array:
        multiples = jnp.where(index > p, matrix[p] / matrix[p, p].real, 0)
        return jnp.where((index == p)[:, None] & (index > p), -multiples, matrix - matrix[:, p, None] * multiples)

    matrix = lax.fori_loop(0, n - 1, step, gram, unroll=n <= plan.UNROLLED_ELIMINATION)
    return (jnp.triu(matrix, 1) + jnp.eye(n, dtype=gram.dtype)) * lax.rsqrt(matrix.diagonal().real)
