"""The way from JAX into a CPU kernel, and the rule that carries it through `vmap`."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Slopes, Sums, Triangle, WithOutputs
from jaxmlr._backends.cpu import layout, native, processor
from jaxmlr._backends.cpu.elimination import EliminationKernel
from jaxmlr._backends.cpu.kernel import Kernel
from jaxmlr._backends.cpu.layout import Borrowed, Schedule, Stored
from jaxmlr._backends.cpu.narrow_sums import NarrowSumsKernel
from jaxmlr._backends.cpu.panel import Form
from jaxmlr._backends.cpu.slopes import SlopesKernel
from jaxmlr._backends.cpu.sums import SumsKernel
from jaxmlr._backends.cpu.triangle import TriangleKernel
from jaxmlr._jax.batching import flatten_problems
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.linalg import power_of_two
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.unstable import custom_vmap


def kernel_sums(samples: Samples, machine: Machine) -> Sums:
    _, n, m = samples.shape
    form, centred = _form(samples, machine.widest), samples.x_origin is not None
    is_narrow = plan.unrolls_products(n, m, form.processor.lanes) and not (form.x.is_strided or form.y.is_strided)
    sums = _over_samples((NarrowSumsKernel if is_narrow else SumsKernel)(form, centred), samples)
    x, y = (sums[-2, :n], sums[-2, n : n + m]) if centred else (None, None)
    return Sums(x, y, sums[:n, :n], sums[:n, n : n + m], sums[-1, n : n + m])


def kernel_products_with_outputs(samples: Samples, machine: Machine) -> WithOutputs:
    (_, n, m), centred = samples.shape, samples.x_origin is not None
    kernel = SumsKernel(_form(samples, machine.widest), centred, gram=False)
    sums = _over_samples(kernel, samples)[:, n - kernel.first_column :][:, :m]
    return sums[-2] if centred else None, sums[:n], sums[-1]


def kernel_slopes(samples: Samples, model: Array, lengths: Array, exactly: Array | bool, machine: Machine) -> Slopes:
    (_, n, m), kernel = samples.shape, SlopesKernel(_form(samples, model.dtype))
    lines = np.r_[:n, kernel.half - 1]
    anchors = jnp.concatenate([lengths[:n], jnp.ones(kernel.half - 1 - n), lengths[n:]])
    model = jnp.pad(model, ((0, 0), (0, kernel.shape[1] - m)))
    anchors, flag = 1.5 * 64 * power_of_two(anchors).astype(model.dtype), jnp.asarray(exactly, jnp.int64)
    sums = _over_samples(kernel, samples, model, anchors, flag)[:, :m]
    return Slopes(sums[lines].T, sums[kernel.half + lines].T, sums[-1])


def kernel_triangle(samples: Samples, inputs: int, machine: Machine) -> Triangle:
    (_, n, m), centred = samples.shape, samples.x_origin is not None
    form, k = _form(samples, machine.widest)._replace(depth=plan.SAMPLES_PER_REFLECTION), centred + inputs
    lines = _over_samples(TriangleKernel(form, centred, k), samples)[:, : centred + n + m]
    return lines[:k, :k], lines[:k, k:], lines[k, k:]


def kernel_inverse_cholesky(gram: Array) -> Array:
    n, target = len(gram), processor.current()
    assert target is not None
    kernel = EliminationKernel(n, target)
    return _launch(kernel, lambda count: Schedule(plan.threads_of_elimination(count, n), 1, count, n), gram).T


def _form(samples: Samples, working: np.dtype) -> Form:
    def stored(values: Numbers | Borrowed) -> Stored:
        return values.stored if isinstance(values, Borrowed) else Stored(math.prod(values.shape[1:]), values.dtype)

    target, weights = processor.current(), None if samples.weights is None else stored(samples.weights)
    assert target is not None
    target = target._replace(lanes=target.lanes * 8 // working.itemsize)
    depth = plan.samples_per_panel(*samples.shape[1:])
    return Form(stored(samples.x), stored(samples.y), weights, depth, target, working)


def _over_samples(kernel: Kernel, samples: Samples, *own: Array) -> Array:
    """The sums of a kernel that reads a `Slab`."""
    d, n, m = samples.shape
    origin = jnp.concatenate(jax.tree.leaves(samples[3:]) or [jnp.zeros(n + m)])
    if isinstance(samples.x, Borrowed):  # any array stands in for what the table points to
        return _call(kernel, samples.x.table, 1, processor.cores(), [origin] * 4 + list(own))[0]
    weights = origin if samples.weights is None else samples.weights
    operands = jax.tree.leaves((samples.x, samples.y, weights, origin, own))
    return _launch(kernel, lambda count: Schedule(*plan.threads_and_slabs(count, d, n, m), count, d), *operands)


def _launch(kernel: Kernel, schedule_for: Callable[[int], Schedule], *operands: Array) -> Array:
    """The kernel's result for one problem. Under `vmap`, all the problems share one call."""

    @custom_vmap
    def run(*operands: Array) -> Array:
        """Each operand leads with an axis for the problems, of length 1 if they share it."""
        schedule = schedule_for(*jnp.broadcast_shapes(*(operand.shape[:1] for operand in operands)))
        table = layout.table(schedule, *map(_place, operands))
        return _call(kernel, table, schedule.problems, schedule.threads, operands)

    @run.def_vmap
    def run_batch(size: int, batched: list[bool], *operands: Array) -> tuple[Array, bool]:
        operands = tuple(a if is_batched else a[None] for a, is_batched in zip(operands, batched, strict=True))
        lead = jnp.broadcast_shapes(*(operand.shape[:2] for operand in operands))
        return run(*flatten_problems(operands, lead)).reshape(*lead, *kernel.shape), True

    return run(*(operand[None] for operand in operands))[0]


def _call(kernel: Kernel, table: Array | np.ndarray, problems: int, threads: int, operands: Sequence[Array]) -> Array:
    shapes = (problems, *kernel.shape), (threads, native.scratch_per_thread(kernel))
    results = [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes]
    return jax.ffi.ffi_call(native.target(kernel, len(operands)), results)(table, *operands)[0]


def _place(operand: Array) -> layout.Place:
    per_problem, per_sample = (operand.dtype.itemsize * math.prod(operand.shape[axis:]) for axis in (1, 2))
    return layout.Place(0, per_problem * (len(operand) > 1), per_sample, 0)
