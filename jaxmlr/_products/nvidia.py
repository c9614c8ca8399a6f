"""Which route an NVIDIA card takes, for real data in single or half precision."""

import functools
from collections.abc import Callable

from jax import Array

from jaxmlr._kernels import card
from jaxmlr._machine import Machine
from jaxmlr._products.blocked import blocked_sums
from jaxmlr._products.contract import Rows, Sums
from jaxmlr._products.digits import digit_sums
from jaxmlr._products.tiles import tile_sums

Route = Callable[[Rows, Machine], Sums]

_FEWEST_ELEMENTS = 1 << 20  # below this the time goes into launches, and plain XLA compiles soonest
_FEWEST_DIGIT_ROWS = 1024  # below this, recombining the products costs more than the digits save
_FEWEST_ELIMINATIONS = 256

digits_then_tiles: Route = functools.partial(digit_sums, fallback=tile_sums)
digits_then_blocked: Route = functools.partial(digit_sums, fallback=blocked_sums)


def choose_route(rows: Rows, machine: Machine) -> Route:
    """The route for `machine.members` separate problems of this shape, on the card that is present."""
    (d, n), m = rows.x.shape, rows.y.shape[1]
    if machine.members * d * (n + m) < _FEWEST_ELEMENTS:
        return blocked_sums
    present, is_long = card.current(), d >= _FEWEST_DIGIT_ROWS
    if not present.has_fast_float64:
        return digits_then_blocked if is_long else blocked_sums
    if not present.has_kernels:
        # XLA tunes its int8 product for many seconds, which only a very wide problem wins back.
        return digits_then_blocked if is_long and n > 512 else blocked_sums
    if n <= 4 and d <= 64:  # a tile would be nearly all padding
        return blocked_sums
    return digits_then_tiles if is_long and n > 128 else tile_sums


def inverse_cholesky_kernel(n: int, machine: Machine) -> Callable[[Array], Array] | None:
    """A function from a float64 Gram matrix (n, n) to the upper triangular F with F Fᵀ its inverse.

    F holds a NaN if the matrix is not positive definite. The answer is None except for large batches of
    small matrices, where cuSOLVER's Cholesky would cost more than the cross products did.
    """
    suits = machine.platform == "cuda" and machine.members >= _FEWEST_ELIMINATIONS and 4 < n <= 32
    if not (suits and card.current().has_kernels):
        return None

    from jaxmlr._kernels.elimination import inverse_cholesky

    return inverse_cholesky
