"""The way from JAX into a CPU kernel, and the rule that carries it through `vmap`."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Slopes, Sums
from jaxmlr._backends.cpu import layout, native, processor
from jaxmlr._backends.cpu.layout import Borrowed, Stored
from jaxmlr._backends.cpu.panel import Form
from jaxmlr._backends.cpu.slopes import SlopesKernel
from jaxmlr._backends.cpu.sums import SumsKernel
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.linalg import power_of_two
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.unstable import custom_vmap


def kernel_sums(samples: Samples, machine: Machine) -> Sums:
    _, n, m = samples.shape
    sums = _launch(SumsKernel(_form(samples)), samples)
    x, y = (None, None) if samples.x_origin is None else (sums[-2, :n], sums[-2, n : n + m])
    return Sums(x, y, sums[:n, :n], sums[:n, n : n + m], sums[-1, n : n + m])


def kernel_slopes(samples: Samples, model: Array, lengths: Array, exactly: Array | bool, machine: Machine) -> Slopes:
    (_, n, m), kernel = samples.shape, SlopesKernel(_form(samples))
    lines = np.r_[:n, kernel.half - 1]
    anchors = jnp.concatenate([lengths[:n], jnp.ones(kernel.half - 1 - n), lengths[n:]])
    model = jnp.pad(model, ((0, 0), (0, kernel.shape[1] - m)))
    sums = _launch(kernel, samples, model, 1.5 * 64 * power_of_two(anchors), jnp.asarray(exactly, jnp.int64))[:, :m]
    return Slopes(sums[lines].T, sums[kernel.half + lines].T, sums[-1])


def _form(samples: Samples) -> Form:
    def stored(values: Numbers | Borrowed) -> Stored:
        return values.stored if isinstance(values, Borrowed) else Stored(math.prod(values.shape[1:]), values.dtype)

    target, weights = processor.current(), None if samples.weights is None else stored(samples.weights)
    assert target is not None
    return Form(stored(samples.x), stored(samples.y), weights, plan.samples_per_panel(*samples.shape[1:]), target)


def _launch(kernel: native.Kernel, samples: Samples, *own: Array) -> Array:
    """The kernel's sums for one problem."""
    d, n, m = samples.shape

    def call(table: Array | np.ndarray, problems: int, threads: int, operands: Sequence[Array]) -> Array:
        shapes = (problems, *kernel.shape), (threads, native.scratch_per_thread(kernel))
        results = [jax.ShapeDtypeStruct(shape, np.float64) for shape in shapes]
        return jax.ffi.ffi_call(native.target(kernel, len(operands)), results)(table, *operands)[0]

    @custom_vmap
    def run(*operands: Array) -> Array:
        """Each operand leads with an axis for the problems, of length 1 if they share it."""
        (problems,) = jnp.broadcast_shapes(*(operand.shape[:1] for operand in operands))
        schedule = layout.Schedule(*plan.threads_and_slabs(problems, d, n, m), problems, d)
        return call(layout.table(schedule, *map(_place, operands)), problems, schedule.threads, operands)

    @run.def_vmap
    def run_batch(size: int, batched: list[bool], *operands: Array) -> tuple[Array, bool]:
        operands = tuple(a if is_batched else a[None] for a, is_batched in zip(operands, batched, strict=True))
        lead = jnp.broadcast_shapes(*(operand.shape[:2] for operand in operands))

        def flat(operand: Array) -> Array:
            own = (1, 1) if operand.shape[:2] == (1, 1) else lead
            return jnp.broadcast_to(operand, own + operand.shape[2:]).reshape(math.prod(own), *operand.shape[2:])

        return run(*map(flat, operands)).reshape(*lead, *kernel.shape), True

    origin = jnp.concatenate(jax.tree.leaves(samples[3:]) or [jnp.zeros(n + m)])
    if isinstance(samples.x, Borrowed):  # any array stands in for what the table points to
        return call(samples.x.table, 1, processor.cores(), [origin] * 4 + list(own))[0]
    weights = origin if samples.weights is None else samples.weights
    return run(*(leaf[None] for leaf in jax.tree.leaves((samples.x, samples.y, weights, origin, own))))[0]


def _place(operand: Array) -> layout.Place:
    per_problem, per_sample = (operand.dtype.itemsize * math.prod(operand.shape[axis:]) for axis in (1, 2))
    return layout.Place(0, per_problem * (len(operand) > 1), per_sample, 0)
