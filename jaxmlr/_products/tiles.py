"""Cross products on a GPU's float64 matrix units, straight from the narrow floats in memory."""

import functools

from jaxmlr._machine import Machine
from jaxmlr._products.contract import Rows, Sums


def tile_sums(rows: Rows, machine: Machine) -> Sums:
    """Take the sums in one pass over the rows if they fit in a program's registers, or else in two."""
    from jaxmlr._kernels.tile_product import TILE, tile_product

    one_pass = functools.partial(tile_product, members=machine.members)
    if max(rows.x.shape[1], rows.y.shape[1]) <= TILE:
        return Sums(*one_pass(*rows, gram=True))
    inputs_alone = rows._replace(y=None, y_origin=None)
    xx = Sums(*one_pass(*inputs_alone, gram=True)).xx
    return Sums(*one_pass(*rows, gram=False))._replace(xx=xx)
