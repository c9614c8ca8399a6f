"""The one way into the routes."""

import functools
from collections.abc import Callable, Iterable

import numpy as np
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Slopes, Sums, Triangle, WithOutputs
from jaxmlr._backends.cpu import processor
from jaxmlr._backends.cpu.layout import Borrowed
from jaxmlr._backends.cuda.digits import digit_sums
from jaxmlr._backends.cuda.tiles import tile_sums
from jaxmlr._backends.xla import xla_products_with_outputs, xla_slopes, xla_sums
from jaxmlr._jax.bits import Numbers, Packed
from jaxmlr._jax.dtypes import is_single
from jaxmlr._jax.machine import Machine

ROUTES: dict[plan.Route, Callable[[Samples, Machine], Sums]] = {
    plan.Route.XLA: xla_sums,
    plan.Route.TILES: tile_sums,
    plan.Route.DIGITS_THEN_TILES: functools.partial(digit_sums, fallback=tile_sums),
    plan.Route.DIGITS_THEN_XLA: functools.partial(digit_sums, fallback=xla_sums),
}


def cross_products(samples: Samples, machine: Machine) -> Sums:
    """The Sums of this device's samples, by the fastest route that meets the contract."""
    if _uses_cpu_kernel(samples, machine):
        from jaxmlr._backends.cpu.launch import kernel_sums

        return kernel_sums(samples, machine)
    route = _route(samples, machine)
    if route is not plan.Route.XLA and samples.weights is not None and not _is_plain(samples.weights):
        samples = samples._replace(weights=samples.weights.astype(machine.widest))
    return ROUTES[route](samples, machine)


def route_name(samples: Samples, machine: Machine) -> str:
    """The route that `cross_products` takes, for people to read."""
    return "CPU kernel" if _uses_cpu_kernel(samples, machine) else _route(samples, machine).value


def products_with_outputs(samples: Samples, machine: Machine) -> WithOutputs:
    """The same without the work on x alone."""
    if _uses_cpu_kernel(samples, machine):
        from jaxmlr._backends.cpu.launch import kernel_products_with_outputs

        return kernel_products_with_outputs(samples, machine)
    return xla_products_with_outputs(samples, machine)


def residual_products(
    samples: Samples, model: Array, lengths: Array, exactly: Array | bool, machine: Machine
) -> Slopes:
    """The Slopes of this device's samples, likewise. A kernel multiplies in the type of the `model`."""
    if _uses_cpu_kernel(samples, machine):
        from jaxmlr._backends.cpu.launch import kernel_slopes

        return kernel_slopes(samples, model, lengths, exactly, machine)
    return xla_slopes(samples, model, lengths, exactly, machine)


def triangle_by_kernel(samples: Samples, inputs: int, machine: Machine) -> Triangle | None:
    """That of this device's samples, if a kernel can find it. Inputs past the first `inputs` count as outputs."""
    is_too_wide = inputs > plan.MOST_REFLECTED_INPUTS and not isinstance(samples.x, Borrowed)
    if is_too_wide or not _uses_cpu_kernel(samples, machine):
        return None
    from jaxmlr._backends.cpu.launch import kernel_triangle

    return kernel_triangle(samples, inputs, machine)


def fuses_loss(samples: Samples, machine: Machine) -> bool:
    """Whether `residual_products` gives the loss and its gradient sooner than two separate products."""
    return plan.fuses_loss(*samples.shape[1:], machine) and _uses_cpu_kernel(samples, machine)


def can_borrow(d: int, n: int, m: int, dtypes: Iterable[np.dtype], machine: Machine) -> bool:
    """Whether host arrays of these types are best read where they lie."""
    is_readable = plan.has_cpu_kernel(n, m, machine) and all(map(processor.can_read, dtypes))
    return is_readable and not plan.projects_outputs(d, n, m, machine)


def _route(samples: Samples, machine: Machine) -> plan.Route:
    is_real_single = all(is_single(values.dtype) and _is_plain(values) for values in (samples.x, samples.y))
    return plan.route(*samples.shape, is_real_single, machine)


def _is_plain(values: Numbers) -> bool:
    """Whether any kernel can load these numbers, as it cannot packed, complex or 8-bit floats."""
    return not isinstance(values, Packed) and processor.can_read(values.dtype)


def _uses_cpu_kernel(samples: Samples, machine: Machine) -> bool:
    is_readable = all(processor.can_read(values.dtype) for values in samples[:3] if values is not None)
    return isinstance(samples.x, Borrowed) or (is_readable and plan.uses_cpu_kernel(*samples.shape, machine))
