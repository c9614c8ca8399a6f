# mypy: allow-untyped-defs
"""Exact products of int8 digits, every place of one number against every place of the other.

The three places are read as one matrix, three times as tall, so that a single launch covers all nine
pairs and they share what is in the cache.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jaxmlr._backends.cuda import card
from jaxmlr._backends.cuda.launch import Launch, launch, locate, problem_and_program, tile_width
from jaxmlr._backends.plan import DIGIT_STEP

_STAGES = 3


def digit_product(left: Sequence[Array], right: Sequence[Array], *, lower: bool) -> Array:
    """Multiply three (chunks, p, k) arrays by three (chunks, q, k), into (chunks, 3p, 3q) int32.

    k is a multiple of 128. With `lower`, what lies above the diagonal is left undefined.
    """
    (chunks, p, k), q = left[0].shape, right[0].shape[1]
    present = card.current()
    has_room = present.shared_bytes >= _STAGES * DIGIT_STEP * (128 + 256)
    # Where operands pass through registers, Triton prefetches a loop's only dot, byte by byte, and spills.
    dots = 1 if present.capability in (90, 100) else 2
    height, width = tile_width(3 * p, 64, 128), tile_width(3 * q, 32, 256 if has_room else 128)
    down, across = triton.cdiv(3 * p, height), triton.cdiv(3 * q, width)
    plan = Launch(
        _digit_product,
        (jax.ShapeDtypeStruct((chunks, 3 * p, 3 * q), jnp.int32),),
        programs=chunks * down * across,
        warps=8 if height * width > 128 * 128 else 4,
        stages=_STAGES,
        constants=dict(
            P=p, Q=q, K=k, STEP=DIGIT_STEP // dots, DOTS=dots, LOWER=lower,
            HEIGHT=height, WIDTH=width, DOWN=down, ACROSS=across,
        ),
    )  # fmt: skip
    return launch(plan, *left, *right)[0]


@triton.jit
def _digit_product(
    left_high, left_middle, left_low, right_high, right_middle, right_low,
    out,
    PROGRAMS: tl.constexpr, LAYOUTS: tl.constexpr,
    P: tl.constexpr, Q: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr, DOTS: tl.constexpr,
    LOWER: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    problem, program = problem_and_program(PROGRAMS)
    chunk, tile = program // (DOWN * ACROSS), program % (DOWN * ACROSS)

    # Sweep bands of eight tiles' height, so that the programs running together read few distinct lines.
    top, within = tile // (8 * ACROSS) * 8, tile % (8 * ACROSS)
    band = tl.minimum(DOWN - top, 8)
    down, across = top + within % band, within // band
    if LOWER and across * WIDTH >= (down + 1) * HEIGHT:
        return
    i = down * HEIGHT + tl.arange(0, HEIGHT)
    j = across * WIDTH + tl.arange(0, WIDTH)

    k = tl.arange(0, STEP)
    left_lines = _stacked(left_high, left_middle, left_low, problem, LAYOUTS, 0, chunk, i, P, K)
    right_lines = _stacked(right_high, right_middle, right_low, problem, LAYOUTS, 3, chunk, j, Q, K)
    left, right = left_lines[:, None] + k[None, :], right_lines[None, :] + k[:, None]
    total = tl.zeros((HEIGHT, WIDTH), tl.int32)
    for _ in range(K // (DOTS * STEP)):
        for _dot in tl.static_range(DOTS):
            total = tl.dot(tl.load(left), tl.load(right), total, out_dtype=tl.int32)
            left += STEP
            right += STEP

    part = problem * (PROGRAMS // (DOWN * ACROSS)) + chunk
    inside = (i[:, None] < 3 * P) & (j[None, :] < 3 * Q)
    tl.store(out + (part * 3 * P + i[:, None]) * 3 * Q + j[None, :], total, inside)


@triton.jit
def _stacked(
    high, middle, low, problem, LAYOUTS: tl.constexpr, FIRST: tl.constexpr,
    chunk, lines, LINES: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Where some lines of the stacked places start. Lines past the end wrap round, so loads need no mask."""
    high = locate(high, problem, LAYOUTS[FIRST])
    middle = locate(middle, problem, LAYOUTS[FIRST + 1])
    low = locate(low, problem, LAYOUTS[FIRST + 2])
    place = tl.where(lines < LINES, high, tl.where(lines < 2 * LINES, middle, low))
    # The compiler loses sight of the alignment in that choice, and would load one byte at a time.
    return tl.multiple_of(place + (chunk * LINES + lines % LINES) * K, 16)
