# mypy: allow-untyped-defs
"""The inverse Cholesky factor of a small matrix, by elimination in the registers of one warp."""

import jax
import triton
import triton.language as tl
from jax import Array

from jaxmlr._backends.cuda.launch import Launch, launch, locate, problem_and_program, tile_width


def inverse_cholesky(gram: Array) -> Array:
    """The upper triangular F with F Fᵀ = gram⁻¹, for n up to 32; it holds NaN if there is none."""
    n = len(gram)
    plan = Launch(
        _inverse_cholesky,
        (jax.ShapeDtypeStruct(gram.shape, gram.dtype),),
        programs=1,
        warps=1,
        stages=1,
        constants=dict(N=n, WIDTH=tile_width(n, 8, 32)),
    )
    return launch(plan, gram)[0]


@triton.jit
def _inverse_cholesky(gram, out, PROGRAMS: tl.constexpr, LAYOUTS: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr):
    # With gram = L D Lᵀ, the steps that clear the lower triangle turn I into L⁻¹. Each column
    # of I moves in as the same column of gram is cleared, so one matrix holds both. Then F = L⁻ᵀ D^-½.
    problem, _ = problem_and_program(PROGRAMS)
    index = tl.arange(0, WIDTH)
    i, j = index[:, None], index[None, :]
    inside = (i < N) & (j < N)
    work = tl.load(locate(gram, problem, LAYOUTS[0]) + i * N + j, inside, 0.0)
    pivots = tl.full((WIDTH,), 1.0, tl.float64)
    for p in range(N):
        line = tl.sum(tl.where(i == p, work, 0.0), 0)
        pivot = tl.sum(tl.where(index == p, line, 0.0), 0)
        pivots = tl.where(index == p, pivot, pivots)
        # What is left to eliminate is symmetric, so the pivot's line serves as its column.
        multipliers = tl.where(index > p, line / pivot, 0.0)
        work = tl.where(j == p, (i == p).to(tl.float64), work)
        work -= multipliers[:, None] * tl.where(index == p, 1.0, line)[None, :]
    scale = tl.sqrt(pivots) / pivots  # NaN for an infinite pivot too
    tl.store(out + (problem * N + j) * N + i, tl.where(j <= i, work * scale[:, None], 0.0), inside)
