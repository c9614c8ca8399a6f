"""Sums over the samples in plain XLA: widen one cache-sized block of samples at a time, and multiply."""

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Slopes, Sums, WithOutputs
from jaxmlr._backends.samples import counted, root_weigh, sum_over_samples, weigh
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.linalg import round_to, split_product, squares, zero_if_bad
from jaxmlr._jax.machine import Machine


def xla_sums(samples: Samples, machine: Machine) -> Sums:
    m = samples.shape[2]
    outputs = plan.outputs_per_pass(m, machine)
    if outputs == m:
        return _products(samples, machine, gram=True)

    def output_block(start: Index) -> WithOutputs:
        y, xy, yy = xla_products_with_outputs(samples.outputs(start, outputs), machine)
        return y, xy.T, yy

    of_x = _products(samples.outputs(0, 1), machine, gram=True)
    y, yx, yy = map_blocks(output_block, m, outputs)
    return Sums(of_x.x, y, of_x.xx, yx.T, yy)


def xla_products_with_outputs(samples: Samples, machine: Machine) -> WithOutputs:
    sums = _products(samples, machine, gram=False)
    return sums.y, sums.xy, sums.yy


def xla_slopes(samples: Samples, model: Array, lengths: Array, exactly: Array | bool, machine: Machine) -> Slopes:
    _, n, m = samples.shape
    size, bits = plan.outputs_per_pass(m, machine), jnp.finfo(machine.widest).nmant - 7  # seven bits to spare
    if exactly is not False and plan.always_sums_exactly(*samples.shape, machine):
        exactly = True

    def output_block(start: Index) -> Slopes:
        lines = take_block(model, start, size, axis=1)

        def term(u: Array, v: Array, w: Array | None) -> Slopes:
            # x is cleaned and not masked, so that outputs with their own weights still share one matrix product.
            u = u if w is None else zero_if_bad(u)
            r = counted((v - u @ lines[:n] - lines[n]) * lines[n + 1], w)
            weighed = weigh(r, w)
            # Residuals often share a sign for long runs, so their own sum is always split.
            sums = split_product(weighed.T, u.conj(), exactly), _split_sum(weighed)
            head, tail = map(jnp.column_stack, zip(*sums, strict=True))
            coarse = round_to(head, lengths, bits)
            return Slopes(coarse, (head - coarse) + tail, (weighed * r.conj()).real.sum(0))

        return sum_over_samples(term, samples.outputs(start, size), machine, short_sums=True)

    return map_blocks(output_block, m, size)


def as_laid_out(matrix: Array, width: int) -> Array:
    """A factor or the result of a product this wide. If XLA folds a transpose into one, it runs at half speed."""
    return lax.optimization_barrier(matrix) if width >= plan.WIDTH_WORTH_A_COPY else matrix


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


def _split_sum(values: Array) -> tuple[Array, Array]:
    """Two terms of `values.sum(0)`, of which the first has no rounding and the second is small."""
    head = round_to(values, jnp.abs(values).max(0), jnp.finfo(values.dtype).nmant - len(values).bit_length() - 1)
    return head.sum(0), (values - head).sum(0)
