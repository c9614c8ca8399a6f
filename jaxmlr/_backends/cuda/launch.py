# mypy: allow-untyped-defs
"""The one way from JAX into a Triton kernel, and the rule that carries it through `vmap`.

A kernel is written for one problem. Under `vmap` the grid grows to hold every problem's programs,
and each program finds its own data through `locate`. An operand that is not batched is shared, never
copied.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jax_triton
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmlr._backends.cuda import card
from jaxmlr._jax.unstable import custom_vmap

# Triton writes the newest PTX that it knows, but JAX's assembler has to read it. These are CUDA 12.8's and 12.9's.
_PTX_VERSIONS = dict.fromkeys((80, 86, 89, 90, 100, 120), 87) | dict.fromkeys((103, 121), 88)


class Launch(NamedTuple):
    """A kernel and everything about its call but the inputs.

    The kernel's parameters are its inputs, its outputs, `PROGRAMS`, `LAYOUTS` and then `constants`.

    Attributes:
        kernel: the `triton.jit` function.
        outputs: the results for one problem; None for any that is not wanted.
        programs: how many programs one problem takes.
        warps: warps in a program.
        stages: how many loads a loop keeps in flight.
        constants: the kernel's own compile-time arguments.
    """

    kernel: Any
    outputs: tuple[ShapeDtypeStruct | None, ...]
    programs: int
    warps: int
    stages: int
    constants: dict[str, Any]


class _Axis(NamedTuple):
    """One enclosing `vmap`: its size, and which inputs it maps over."""

    size: int
    batched: list[bool | None]


def launch(plan: Launch, *inputs: Array | None) -> Any:
    """Run a kernel on one problem's inputs, and return a tuple like `plan.outputs`."""
    return _launch_over((), plan, inputs)


def _launch_over(axes: tuple[_Axis, ...], plan: Launch, inputs: tuple[Array | None, ...]) -> Any:
    """Launch on inputs that lead with those of `axes`, outermost first, that they are batched over."""

    @custom_vmap
    def run(*inputs: Array | None) -> Any:
        batch = tuple(axis.size for axis in axes)
        layouts = tuple(_layout(axes, index, array) for index, array in enumerate(inputs))
        whole_batch = plan._replace(
            outputs=jax.tree.map(lambda out: ShapeDtypeStruct(batch + out.shape, out.dtype), plan.outputs),
            programs=math.prod(batch) * plan.programs,
            constants={"PROGRAMS": plan.programs, "LAYOUTS": layouts, **plan.constants},
        )
        if whole_batch.programs == 0:  # CUDA refuses an empty grid
            return jax.tree.map(jnp.zeros_like, whole_batch.outputs)
        return call(whole_batch, inputs)

    @run.def_vmap
    def run_batch(size: int, batched: list[bool | None], *inputs: Array | None) -> Any:
        outputs = _launch_over((_Axis(size, batched), *axes), plan, inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return run(*inputs)


def _layout(axes: tuple[_Axis, ...], index: int, array: Array | None) -> tuple[tuple[int, int, int], ...]:
    """For each batch axis of an input: (problems to a step along it, its size, elements to a step)."""
    if array is None:
        return ()
    own = [level for level, axis in enumerate(axes) if axis.batched[index]]
    sizes = [axis.size for axis in axes]
    return tuple(
        (math.prod(sizes[level + 1 :]), sizes[level], math.prod(array.shape[position + 1 :]))
        for position, level in enumerate(own)
    )


@triton.jit
def locate(array, problem, LAYOUT: tl.constexpr):
    """Where an input starts for one problem of the batch."""
    for axis in tl.static_range(len(LAYOUT)):
        array += problem // LAYOUT[axis][0] % LAYOUT[axis][1] * LAYOUT[axis][2]
    return array


@triton.jit
def widened(values):
    """`values` in float64."""
    if values.dtype.primitive_bitwidth < 32:
        # Triton 3.6 cannot lay out a float64 dot whose operands were loaded narrower. A sum of one term hides that.
        values = tl.sum(tl.expand_dims(values.to(tl.float32), 0), 0)
    return values.to(tl.float64)


@triton.jit
def problem_and_program(PROGRAMS: tl.constexpr):
    """This program's problem and its place in it, in 64 bits so that every offset made from them is."""
    index = tl.program_id(0).to(tl.int64)
    return index // PROGRAMS, index % PROGRAMS


def call(plan: Launch, inputs: tuple[Array | None, ...]) -> Any:
    """Hand a launch to jax-triton. The grid has one axis, because the other two stop at 65,535."""
    names = plan.kernel.arg_names[len(inputs) :]
    unwanted = {name: None for name, output in zip(names, plan.outputs, strict=False) if output is None}
    return jax_triton.triton_call(
        *inputs,
        kernel=plan.kernel,
        out_type=plan.outputs,
        grid=plan.programs,
        name=plan.kernel.__name__,
        backend_options=compiler_options(plan),
        compute_capability=card.current().capability,
        **unwanted,
        **compiler_constants(plan),
    )


def compiler_constants(plan: Launch) -> dict[str, Any]:
    """Those of the plan, with the layouts marked one by one, since Triton 3.6 does not look inside a tuple."""
    return plan.constants | {"LAYOUTS": tuple(map(tl.constexpr, plan.constants["LAYOUTS"]))}


def compiler_options(plan: Launch) -> dict[str, Any]:
    """What Triton's compiler is told."""
    options = {"num_warps": plan.warps, "num_stages": plan.stages, "enable_fp_fusion": True}
    if version := _PTX_VERSIONS.get(card.current().capability):
        options["ptx_version"] = version
    return options


def tile_width(length: int, least: int, most: int) -> int:
    """The power of two between `least` and `most` that best covers `length`."""
    return min(most, max(least, triton.next_power_of_2(length)))
