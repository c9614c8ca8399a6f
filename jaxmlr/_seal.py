"""Sealed calls: float64 and per-device code inside a program that knows of neither.

A sealed function is one opaque operation to the caller's `jit`, `vmap` and `scan`. Its body is traced
when the program is lowered, with x64 on and for the platform that it will run on. So no float64 value
ever meets a transformation that would round it, and a CPU never traces the routes of a GPU.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.backend import get_backend
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType

from jaxmlr._machine import Machine


@contextlib.contextmanager
def own_numerics(matmul_precision: str | None = "highest") -> Iterator[None]:
    """Trace under the library's arithmetic rules, whatever the caller has configured."""
    with (
        jax.default_matmul_precision(matmul_precision),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def sealed(no_derivative: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Seal `function(machine, *arrays, **static)`, which is then called without `machine`.

    With x64 off, only 32-bit and `Packed` arrays may go in and out. Differentiating the call raises a
    TypeError that says `no_derivative`.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arrays: Any, **static: Any) -> Any:
            leaves, tree = jax.tree.flatten(arrays)
            body = _Body(function, tree, tuple(static.items()), no_derivative)
            results = _sealed_p.bind(*leaves, body=body)
            return jax.tree.structure(_result_shapes(body, map(jax.typeof, leaves))).unflatten(results)

        return call

    return decorate


def default_machine() -> Machine:
    """The machine that computations go to unless their data is elsewhere."""
    backend = get_backend()
    if backend.platform != "gpu":
        return Machine(backend.platform)
    return Machine("cuda" if "cuda" in backend.platform_version else "rocm")


class _Body(NamedTuple):
    function: Callable[..., Any]
    tree: Any
    static: tuple[tuple[str, Any], ...]
    no_derivative: str
    vmaps: tuple[tuple[tuple[int | None, ...], int], ...] = ()  # (in_axes, size), innermost first


@functools.lru_cache(maxsize=256)
def _jitted(body: _Body, machine: Machine) -> Callable[..., Any]:
    for _, size in body.vmaps:
        machine = machine.times(size)

    def run(*leaves: Any) -> Any:
        return body.function(machine, *body.tree.unflatten(leaves), **dict(body.static))

    for in_axes, _ in body.vmaps:
        run = jax.vmap(run, in_axes)
    return jax.jit(run)


def _result_shapes(body: _Body, avals: Any) -> Any:
    with jax.enable_x64(True), own_numerics():
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        return jax.eval_shape(_jitted(body, default_machine()), *shapes)


def _abstract_eval(*avals: ShapedArray, body: _Body) -> list[ShapedArray]:
    # Inside a caller's shard_map, the results vary over every mesh axis that an operand varies over.
    varying = ManualAxisType(varying=frozenset().union(*(aval.manual_axis_type.varying for aval in avals)))
    shapes = jax.tree.leaves(_result_shapes(body, avals))
    return [ShapedArray(shape.shape, shape.dtype, manual_axis_type=varying) for shape in shapes]


def _run(machine: Machine, body: _Body, *leaves: Any) -> list[Any]:
    with jax.enable_x64(True), own_numerics(), jax.disable_jit(False):
        return jax.tree.leaves(_jitted(body, machine)(*leaves))


def _lower(platform: str, context: Any, *operands: Any, body: _Body) -> Any:
    def plain(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

    context = context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))
    # Some lowering rules trace again, so x64 has to stay on until they are done.
    with jax.enable_x64(True), own_numerics():
        return mlir.lower_fun(functools.partial(_run, Machine(platform), body))(context, *operands)


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], *, body: _Body) -> tuple[list[Any], list[int]]:
    size = next(leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None)
    results = _sealed_p.bind(*leaves, body=body._replace(vmaps=(*body.vmaps, (tuple(axes), size))))
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, body: _Body) -> None:
    raise TypeError(body.no_derivative)


_sealed_p = Primitive("jaxmlr_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_impl(lambda *leaves, body: _run(default_machine(), body, *leaves))
_sealed_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[_sealed_p] = _batch
ad.primitive_jvps[_sealed_p] = _refuse_derivative
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_sealed_p, functools.partial(_lower, _platform), platform=_platform)
