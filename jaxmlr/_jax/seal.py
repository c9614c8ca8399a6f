"""Sealed calls: float64 and per-device code inside a program that knows of neither.

A sealed function is one opaque operation to the caller's `jit`, `vmap` and `scan`. Its body is traced
when the program is lowered, with x64 on and for the platform that it will run on. So no float64 value
ever meets a transformation that would round it, and a CPU never traces the routes of a GPU.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxmlr._jax import machine as machines
from jaxmlr._jax.bits import Numbers, is_packed, pack
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.programs import MAPPINGS_OF_A_SEALED_CALL, ledger, own_numerics
from jaxmlr._jax.unstable import ManualAxisType, Primitive, ShapedArray, ad, batching, devices_of, is_for_export, mlir

P = ParamSpec("P")
T = TypeVar("T")


def sealed(no_derivative: str) -> Callable[[Callable[Concatenate[Machine, P], T]], Callable[P, T]]:
    """Seal `function(machine, *arrays, **static)`, which is then called without `machine`.

    With x64 off, only 32-bit and `Packed` arrays may go in and out. Differentiating the call raises a
    TypeError that says `no_derivative`.
    """

    def decorate(function: Callable[Concatenate[Machine, P], T]) -> Callable[P, T]:
        @functools.wraps(function)
        def call(*arrays: P.args, **static: P.kwargs) -> T:
            leaves, tree = jax.tree.flatten(arrays)
            body = _Body(function, tree, tuple(static.items()), no_derivative)
            results = _sealed_p.bind(*leaves, body=body)
            shapes = _result_shapes(body, [jax.typeof(leaf) for leaf in leaves])
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return call

    return decorate


def stow(tree: T) -> T:
    """Working-precision arrays in a form that can leave a sealed call."""
    return jax.tree.map(lambda leaf: pack(leaf) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf, tree)


def restore(tree: T, machine: Machine) -> T:
    """Undo `stow` inside another sealed call, and widen any other floats."""

    def widen(leaf: Numbers) -> Numbers:
        return leaf.astype(machine.working_dtype(leaf.dtype)) if jnp.issubdtype(leaf.dtype, jnp.inexact) else leaf

    return jax.tree.map(widen, tree, is_leaf=is_packed)


class _Body(NamedTuple):
    function: Callable[..., object]
    tree: jax.tree_util.PyTreeDef
    static: tuple[tuple[str, Hashable], ...]
    no_derivative: str
    vmaps: tuple[tuple[tuple[int | None, ...], int], ...] = ()  # (in_axes, size), innermost first


@functools.cache
def _jitted(body: _Body, machine: Machine) -> Callable[..., object]:
    for _, size in body.vmaps:
        machine = machine.times(size)

    def run(*leaves: Array) -> object:
        return body.function(machine, *body.tree.unflatten(leaves), **dict(body.static))

    for in_axes, _ in body.vmaps:
        run = jax.vmap(run, in_axes)
    return jax.jit(run)


@contextlib.contextmanager
def _inside(machine: Machine) -> Iterator[None]:
    # To jax 0.10.2, no mesh differs from the empty one that it sets for lowering, and the body would be traced twice.
    same_mesh = jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh())
    with jax.enable_x64(machine.has_float64), own_numerics(), jax.disable_jit(False), same_mesh:
        yield


def _result_shapes(body: _Body, avals: Sequence[ShapedArray]) -> object:
    machine = machines.default_machine([aval.dtype for aval in avals])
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


def _run(machine: Machine, body: _Body, *leaves: Array) -> list[Array]:
    with _inside(machine):
        return jax.tree.leaves(_jitted(body, machine)(*leaves))


def _run_eagerly(*leaves: Array, body: _Body) -> list[Array]:
    return _run(machines.default_machine([jax.typeof(leaf).dtype for leaf in leaves]), body, *leaves)


def _lower(platform: str, context: mlir.LoweringRuleContext, *operands: object, body: _Body) -> Any:
    def plain(avals: Sequence[Any]) -> list[ShapedArray]:
        return [ShapedArray(aval.shape, aval.dtype) for aval in avals]

    ledger.mappings += MAPPINGS_OF_A_SEALED_CALL
    avals_in, avals_out = plain(context.avals_in), plain(context.avals_out)
    machine = machines.machine_for(platform, [aval.dtype for aval in avals_in + avals_out])
    machine = machine._replace(is_exported=is_for_export(context), devices=devices_of(context))
    context = context.replace(avals_in=avals_in, avals_out=avals_out)
    with _inside(machine):  # some lowering rules trace again
        return mlir.lower_fun(functools.partial(_run, machine, body))(context, *operands)


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], *, body: _Body) -> tuple[list[Array], list[int]]:
    size = next(leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None)
    results = _sealed_p.bind(*leaves, body=body._replace(vmaps=(*body.vmaps, (tuple(axes), size))))
    return results, [0] * len(results)


def _refuse_derivative(*_: object, body: _Body) -> None:
    raise TypeError(body.no_derivative)


_sealed_p = Primitive("jaxmlr_sealed")
_sealed_p.multiple_results = True
_sealed_p.def_impl(_run_eagerly)
_sealed_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[_sealed_p] = _batch
ad.primitive_jvps[_sealed_p] = _refuse_derivative
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_sealed_p, functools.partial(_lower, _platform), platform=_platform)
ledger.releases.append(_jitted.cache_clear)
