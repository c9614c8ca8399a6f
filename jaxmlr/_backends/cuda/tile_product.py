# mypy: allow-untyped-defs
"""Float64 cross products of narrow floats, widened and shifted in registers.

A program owns one tile of the result and one slab of the samples. Slabs exist only to fill the card, so
their number, and with it the scratch memory, does not depend on how many samples there are.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from jaxmlr._backends.cuda.launch import Launch, launch, locate, problem_and_program, tile_width, widened

TILE = 64
_WARPS_TO_FILL_A_CARD = 8192
_SUMS_IN_A_WARP = 2048  # half of its registers
_SHORTEST_SLAB = 256


def tile_product(
    x: Array,
    y: Array | None,
    weights: Array | None,
    x_origin: Array | None,
    y_origin: Array | None,
    *,
    gram: bool,
    members: int,
) -> tuple[Any, ...]:
    """One pass over the samples, which returns the weighted sums (x, y, xx, xy, yy), or None for some.

    `xx` comes if `gram` is set. The others come if `y` is given, the first two only with origins. To
    ask for both, x and y must each fit in a tile.
    """
    (d, n), m = x.shape, 0 if y is None else y.shape[1]
    height = tile_width(n, 16, TILE)
    width = tile_width(m, 8, TILE) if m else height
    down, across = triton.cdiv(n, height), triton.cdiv(m or n, width)
    step = 32 if height + width <= 32 else 16
    running_sums = height * (width + height * (gram and m > 0)) + step * (height + 2 * width)
    warps = triton.next_power_of_2(triton.cdiv(running_sums, _SUMS_IN_A_WARP))

    busy_tiles = down * across if m else down * (down + 1) // 2
    slabs = triton.cdiv(_WARPS_TO_FILL_A_CARD, members * busy_tiles * warps)
    slab = step * triton.cdiv(max(triton.cdiv(d, slabs), min(d, _SHORTEST_SLAB)), step)
    slabs = triton.cdiv(d, slab)

    def partial(wanted: object, *shape: int) -> jax.ShapeDtypeStruct | None:
        return jax.ShapeDtypeStruct((slabs, *shape), jnp.float64) if wanted else None

    centred = y_origin is not None
    plan = Launch(
        _tile_product,
        (partial(centred, n), partial(centred, m), partial(gram, n, n), partial(m, n, m), partial(m, m)),
        programs=slabs * down * across,
        warps=warps,
        stages=3,
        constants=dict(
            D=d, N=n, M=m, SLAB=slab, STEP=step,
            HEIGHT=height, WIDTH=width, DOWN=down, ACROSS=across,
        ),
    )  # fmt: skip
    return jax.tree.map(lambda parts: parts.sum(0), launch(plan, x, y, weights, x_origin, y_origin))


@triton.jit
def _tile_product(
    x, y, weights, x_origin, y_origin,
    x_out, y_out, xx_out, xy_out, yy_out,
    PROGRAMS: tl.constexpr, LAYOUTS: tl.constexpr,
    D: tl.constexpr, N: tl.constexpr, M: tl.constexpr, SLAB: tl.constexpr, STEP: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share a slab, so all but the first find it in the cache.
    problem, program = problem_and_program(PROGRAMS)
    slab, down, across = program // (DOWN * ACROSS), program // ACROSS % DOWN, program % ACROSS
    if y is None and across > down:
        return
    i = down * HEIGHT + tl.arange(0, HEIGHT)
    j = across * WIDTH + tl.arange(0, WIDTH)

    x = locate(x, problem, LAYOUTS[0])
    if y is not None:
        y = locate(y, problem, LAYOUTS[1])
    if weights is not None:
        weights = locate(weights, problem, LAYOUTS[2])
    i_origin = _origin(x_origin, problem, LAYOUTS[3], i, N)
    if y is None:
        j_origin = _origin(x_origin, problem, LAYOUTS[3], j, N)
    else:
        j_origin = _origin(y_origin, problem, LAYOUTS[4], j, M)

    # Column sums are folded only after the loop, which spares it any traffic between threads.
    xx, xy = tl.zeros((HEIGHT, HEIGHT), tl.float64), tl.zeros((HEIGHT, WIDTH), tl.float64)
    x_sum = tl.zeros((STEP, HEIGHT), tl.float64)
    y_sum, yy = tl.zeros((STEP, WIDTH), tl.float64), tl.zeros((STEP, WIDTH), tl.float64)
    for offset in range(0, SLAB, STEP):
        index = slab * SLAB + offset + tl.arange(0, STEP)
        samples = index[:, None]
        live = samples < D
        if weights is not None:
            w = widened(tl.load(weights + index, index < D, 0))[:, None]
            live = w != 0
        u = _shifted(x, samples, i, i_origin, live, D, N)
        wu = u if weights is None else w * u
        if xx_out is not None:
            other = u if DOWN == 1 else _shifted(x, samples, j, j_origin, live, D, N)
            xx = tl.dot(tl.trans(wu), other, xx, out_dtype=tl.float64)
        if y is not None:
            v = _shifted(y, samples, j, j_origin, live, D, M)
            wv = v if weights is None else w * v
            xy = tl.dot(tl.trans(wu), v, xy, out_dtype=tl.float64)
            x_sum += wu
            y_sum += wv
            yy += wv * v

    part = problem * (PROGRAMS // (DOWN * ACROSS)) + slab
    if xx_out is not None:
        line, column = i[:, None], (i if DOWN == 1 else j)[None, :]
        tl.store(xx_out + (part * N + line) * N + column, xx, (line < N) & (column <= line))
        tl.store(xx_out + (part * N + column) * N + line, xx, (line < N) & (column < line))
    if y is not None:
        tl.store(xy_out + (part * N + i[:, None]) * M + j[None, :], xy, (i[:, None] < N) & (j[None, :] < M))
    if yy_out is not None and down == 0:
        tl.store(yy_out + part * M + j, tl.sum(yy, 0), j < M)
    if y_out is not None and down == 0:
        tl.store(y_out + part * M + j, tl.sum(y_sum, 0), j < M)
    if x_out is not None and across == 0:
        tl.store(x_out + part * N + i, tl.sum(x_sum, 0), i < N)


@triton.jit
def _origin(origin, problem, LAYOUT: tl.constexpr, columns, COLUMNS: tl.constexpr):
    """The origin of some columns, as a line; zero when nothing is centred."""
    if origin is None:
        return tl.zeros((1, columns.shape[0]), tl.float64)
    else:
        return tl.load(locate(origin, problem, LAYOUT) + columns, columns < COLUMNS, 0.0)[None, :]


@triton.jit
def _shifted(matrix, samples, columns, origin, live, D: tl.constexpr, COLUMNS: tl.constexpr):
    """A window of `matrix - origin` in float64, with zeros in the samples that are not live."""
    # The load must not wait for the weights, or it could not be started ahead of time.
    window = tl.load(matrix + samples * COLUMNS + columns[None, :], (samples < D) & (columns[None, :] < COLUMNS), 0.0)
    return tl.where(live, widened(window) - origin, 0.0)
