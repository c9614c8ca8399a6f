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
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.backend import get_backend
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec

from jaxmlr._bits import is_packed, pack
from jaxmlr._machine import Machine


@contextlib.contextmanager
def own_numerics() -> Iterator[None]:
    """Trace under the library's arithmetic rules, whatever the caller has configured."""
    with (
        jax.default_matmul_precision("highest"),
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
            shapes = _result_shapes(body, [jax.typeof(leaf) for leaf in leaves])
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return call

    return decorate


def stow(tree: Any) -> Any:
    """Working-precision arrays in a form that can leave a sealed call."""
    return jax.tree.map(lambda leaf: pack(leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree)


def restore(tree: Any, machine: Machine) -> Any:
    """Undo `stow`, for real arrays, inside another sealed call."""

    def widen(leaf: Any) -> Array:
        return leaf.astype(machine.widest) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(widen, tree, is_leaf=is_packed)


def default_machine(operands: Sequence[Any] = ()) -> Machine:
    """The machine that computations go to unless their data is elsewhere."""
    backend = get_backend()
    if backend.platform != "gpu":
        return machine_for(backend.platform, operands)
    return machine_for("cuda" if "cuda" in backend.platform_version else "rocm", operands)


def machine_for(platform: str, arrays: Sequence[Any]) -> Machine:
    """A TPU only emulates float64, so there it is used only by a caller who computes in it too."""
    return Machine(platform, platform != "tpu" or any(a.dtype in ("float64", "complex128", "int64") for a in arrays))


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


@contextlib.contextmanager
def _inside(machine: Machine) -> Iterator[None]:
    with jax.enable_x64(machine.has_float64), own_numerics(), jax.disable_jit(False):
        yield


def _result_shapes(body: _Body, avals: Sequence[Any]) -> Any:
    machine = default_machine(avals)
    with _inside(machine):
        return jax.eval_shape(_jitted(body, machine), *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in avals))


def _abstract_eval(*avals: ShapedArray, body: _Body) -> list[ShapedArray]:
    # The results are replicated over the operands' mesh. Inside a caller's shard_map, they vary as those do.
    mesh = max((aval.sharding.mesh for aval in avals), key=lambda mesh: len(mesh.axis_names))
    varying = ManualAxisType(varying=frozenset().union(*(aval.manual_axis_type.varying for aval in avals)))
    return [
        ShapedArray(s.shape, s.dtype, sharding=NamedSharding(mesh, PartitionSpec()), manual_axis_type=varying)
        for s in jax.tree.leaves(_result_shapes(body, avals))
    ]


def _run(machine: Machine, body: _Body, *leaves: Any) -> list[Any]:
    with _inside(machine):
        return jax.tree.leaves(_jitted(body, machine)(*leaves))


def _lower(platform: str, context: Any, *operands: Any, body: _Body) -> Any:
    def plain(avals: Sequence[ShapedArray]) -> list[ShapedArray]:
        return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

    machine = machine_for(platform, [*context.avals_in, *context.avals_out])
    context = context.replace(avals_in=plain(context.avals_in), avals_out=plain(context.avals_out))
    with _inside(machine):  # some lowering rules trace again
        return mlir.lower_fun(functools.partial(_run, machine, body))(context, *operands)


def _batch(leaves: Sequence[Any], axes: Sequence[int | None], *, body: _Body) -> tuple[list[Any], list[int]]:
    size = next(leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None)
    results = _sealed_p.bind(*leaves, body=body._replace(vmaps=(*body.vmaps, (tuple(axes), size))))
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, body: _Body) -> None:
    raise TypeError(body.no_derivative)


_sealed_p = Primitive("jaxmlr_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_impl(lambda *leaves, body: _run(default_machine(leaves), body, *leaves))
_sealed_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[_sealed_p] = _batch
ad.primitive_jvps[_sealed_p] = _refuse_derivative
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_sealed_p, functools.partial(_lower, _platform), platform=_platform)
