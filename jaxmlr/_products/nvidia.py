"""Which route an NVIDIA card takes, for real data in single or half precision."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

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
    """The route to take for these shapes, on the card that is present."""
    return fastest_route(rows, machine) if machine.members == 1 else _batch_sums


def fastest_route(rows: Rows, machine: Machine) -> Route:
    """The route for `machine.members` separate problems of this shape."""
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


def _batch_sums(rows: Rows, machine: Machine) -> Sums:
    """The sums under `vmap`. Problems that differ only in y become one, with their outputs side by side.

    Then x is read once, and `xx` is not batched, so that it is also factored once.
    """

    def separately(rows: Rows) -> Sums:
        return fastest_route(rows, machine)(rows, machine)

    def together(size: int, in_batched: list[Any], rows: Rows) -> tuple[Sums, Sums]:
        (batched,) = in_batched
        if batched.x or batched.weights or batched.x_origin or not batched.y or size == 0:
            axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, batched)
            sums = jax.vmap(separately, (axes,))(rows)
            return sums, jax.tree.map(lambda _: True, sums)

        _, d, m = rows.y.shape
        merged = rows._replace(
            y=jnp.moveaxis(rows.y, 0, 1).reshape(d, size * m),
            y_origin=jax.tree.map(lambda origin: jnp.broadcast_to(origin, (size, m)).ravel(), rows.y_origin),
        )
        sums = _batch_sums(merged, machine._replace(members=max(machine.members // size, 1)))
        y, xy, yy = jax.tree.map(
            lambda part: jnp.moveaxis(part.reshape(*part.shape[:-1], size, m), -2, 0),
            (sums.y, sums.xy, sums.yy),
        )
        centred = rows.x_origin is not None
        out_batched = (False if centred else None, True if centred else None, False, True, True)
        return sums._replace(y=y, xy=xy, yy=yy), Sums._make(out_batched)

    route = custom_vmap(separately)
    route.def_vmap(together)
    return route(rows)
