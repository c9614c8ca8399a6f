"""Cross products in plain XLA: widen one cache-sized block of samples at a time, and multiply."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Sums
from jaxmlr._backends.samples import root_weigh, sum_over_samples
from jaxmlr._jax.blocks import Index, map_blocks
from jaxmlr._jax.linalg import squares
from jaxmlr._jax.machine import Machine


def xla_sums(samples: Samples, machine: Machine) -> Sums:
    m = samples.shape[2]
    outputs = plan.outputs_per_pass(m, machine)
    if outputs == m:
        return _products(samples, machine, gram=True)

    def output_block(start: Index) -> tuple[Array | None, Array, Array]:
        sums = _products(samples.outputs(start, outputs), machine, gram=False)
        return sums.y, sums.xy.T, sums.yy

    of_x = _products(samples.outputs(0, 1), machine, gram=True)
    y, yx, yy = map_blocks(output_block, m, outputs)
    return Sums(of_x.x, y, of_x.xx, yx.T, yy)


def as_laid_out(matrix: Array, outputs: int) -> Array:
    """A factor or the result of a product with y. If XLA folds a transpose into a large one, it runs at half speed."""
    return lax.optimization_barrier(matrix) if outputs >= plan.OUTPUTS_WORTH_A_COPY else matrix


def _products(samples: Samples, machine: Machine, gram: bool) -> Sums:
    """The Sums; xx only if `gram`, and then from the tiles of one triangle."""
    n = samples.shape[1]
    width = plan.gram_tile(n)

    def term(u: Array, v: Array, w: Array | None) -> tuple:
        u, v = root_weigh(u, w), root_weigh(v, w)  # √W X and √W Y, so XᴴWX = uᴴu and XᴴWY = uᴴv
        panels = [u[:, at : at + width] for at in range(0, n, width)]
        lefts = [panel.conj().T for panel in panels]
        if plan.transposes_first(machine):
            lefts = lax.optimization_barrier(lefts)
        tiles = [[left @ panel for panel in panels[: i + 1]] for i, left in enumerate(lefts)] if gram else None
        xy, yy = [left @ v for left in lefts], squares(v).sum(0)
        if samples.x_origin is None:
            return None, None, tiles, xy, yy
        roots = jnp.ones((1, 1), u.dtype) if w is None or w.dtype == bool else jnp.sqrt(w)[None]
        return [(left * roots).sum(1).conj() for left in lefts], (v * roots.T).sum(0), tiles, xy, yy

    x, y, tiles, xy, yy = sum_over_samples(term, samples, machine)
    return Sums(x and jnp.concatenate(x), y, tiles and _mirror(tiles), jnp.concatenate(xy), yy)


def _mirror(tiles: list[list[Array]]) -> Array:
    """The Hermitian matrix with these tiles in its lower triangle."""
    return jnp.block([[*left, *(below[i].conj().T for below in tiles[i + 1 :])] for i, left in enumerate(tiles)])
