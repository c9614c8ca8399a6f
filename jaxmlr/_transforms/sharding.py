"""Sharded arrays: each device runs the whole computation on its shard, and adds up only small sums."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.unstable import Tracer

T = TypeVar("T")
Axes = tuple[str, ...]


class Layout(NamedTuple):
    """The mesh axes over which each leading axis, the samples and the outputs are split."""

    mesh: Mesh | AbstractMesh
    problems: tuple[Axes, ...]
    samples: Axes
    outputs: Axes

    def spec(self, *axes: Axes) -> PartitionSpec:
        """For an array with the leading axes, and then these."""
        return PartitionSpec(*(names or None for names in (*self.problems, *axes)))

    def run(self, local: Callable[[Problem], T], problem: Problem, out_specs: object) -> T:
        """`local` on each device's shard of a checked problem."""

        def outputs_of(values: Numbers | None) -> Axes:
            return self.outputs if values is not None and values.shape[-1] > 1 else ()

        specs = (
            self.spec(self.samples),
            self.spec(self.samples, self.outputs),
            self.spec(self.samples, outputs_of(problem.weights)),
            PartitionSpec(outputs_of(problem.ridge) or None),
            PartitionSpec(),
        )
        return self.map(local, problem, Problem._make(specs), out_specs)

    def map(self, local: Callable[[Problem], T], problem: Problem, specs: Problem, out_specs: object) -> T:
        problem = jax.tree.map(lambda spec, tree: self.place(tree, spec), specs, problem)
        used = {name for names in (*self.problems, self.samples, self.outputs) for name in names}
        return jax.shard_map(
            local, mesh=self.mesh, in_specs=(specs,), out_specs=out_specs, axis_names=used, check_vma=False
        )(problem)

    def place(self, tree: T, spec: PartitionSpec) -> T:
        """`tree` typed with this spec, as Explicit axes demand. Auto axes are left to the compiler."""
        explicit = {
            n for n, t in zip(self.mesh.axis_names, self.mesh.axis_types, strict=True) if t == AxisType.Explicit
        }
        if not explicit:
            return tree
        spec = PartitionSpec(*(tuple(n for n in _names(entry) if n in explicit) or None for entry in spec))
        return jax.tree.map(lambda leaf: jax.reshard(leaf, NamedSharding(self.mesh, spec)), tree)


def layout_of(problem: Problem) -> Layout | None:
    """How the data is sharded, or None if it is not. Call it before `jit`, which hides Auto axes."""
    depth = problem.x.ndim - 2
    splits: list[Axes] = [()] * (depth + 2)
    mesh = None
    for values, length in ((problem.x, depth + 1), (problem.y, depth + 2), (problem.weights, depth + 2)):
        if not isinstance(values, jax.Array):
            continue
        sharding = jax.typeof(values).sharding if isinstance(values, Tracer) else values.sharding
        if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
            continue
        mesh = sharding.mesh
        for axis, entry in enumerate(tuple(sharding.spec)[:length]):
            used = {name for names in splits for name in names}
            splits[axis] = splits[axis] or tuple(name for name in _names(entry) if name not in used)
    return None if mesh is None or depth < 0 else Layout(mesh, tuple(splits[:depth]), *splits[depth:])


def on_member_shards(function: Callable[[Problem], T], problem: Problem) -> T | None:
    """`function` on each device's part of the first axis, if an Explicit mesh splits it; otherwise None.

    The arrays' first axes have one length, or length 1.
    """
    shardings = [jax.typeof(leaf).sharding for leaf in jax.tree.leaves(problem)]
    sharding = next((s for s in shardings if s.spec and s.spec[0]), None)
    if sharding is None:
        return None
    layout = Layout(sharding.mesh, (_names(sharding.spec[0]),), (), ())
    specs = jax.tree.map(lambda leaf: layout.spec() if len(leaf) > 1 else PartitionSpec(), problem)
    return layout.map(function, problem, specs, layout.spec())


def _names(entry: str | Axes | None) -> Axes:
    return () if entry is None else (entry,) if isinstance(entry, str) else tuple(entry)
