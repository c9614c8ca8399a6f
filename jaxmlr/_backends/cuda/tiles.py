"""Cross products on a GPU's float64 matrix units, straight from the narrow floats in memory."""

import functools
from collections.abc import Callable

from jaxmlr._backends.contract import Samples, Sums
from jaxmlr._jax.machine import Machine


def tile_sums(samples: Samples, machine: Machine) -> Sums:
    """Take the sums in one pass over the samples if they fit in a program's registers, or else in two."""
    from jaxmlr._backends.cuda.tile_product import TILE, tile_product

    one_pass: Callable[..., tuple] = functools.partial(tile_product, members=machine.members)
    if max(samples.x.shape[1], samples.y.shape[1]) <= TILE:
        return Sums(*one_pass(*samples, gram=True))
    xx = Sums(*one_pass(samples.x, None, samples.weights, samples.x_origin, None, gram=True)).xx
    return Sums(*one_pass(*samples, gram=False))._replace(xx=xx)
