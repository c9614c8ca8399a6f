"""Run a Method on every problem, and on every output that has its own weights: fast for all, then repair a few."""

import functools
import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Sums
from jaxmlr._backends.masked import masked_sums
from jaxmlr._backends.samples import read_weights
from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.batching import flatten_problems, over_problems, vmap_sharing
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.dtypes import is_complex
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.seal import sealed
from jaxmlr._moments.origin import at_least_one_sample, choose_origin, samples_of
from jaxmlr._moments.source import Source, is_wide, measure
from jaxmlr._solve.factor import Factor
from jaxmlr._solve.options import Effort, Options, Settings
from jaxmlr._solve.projection import in_blocks_of_outputs
from jaxmlr._solve.report import Solved, as_terms
from jaxmlr._solve.ridges import for_every_ridge

T = TypeVar("T")
Solver = Callable[[Source, Options], Solved]


class Method(NamedTuple, Generic[T]):
    """How to solve one problem from its moments, and what to keep of that: arrays that lead with 1|m."""

    solver: Solver
    keep: Callable[[Solved], T]

    def once(self, source: Source, options: Options) -> tuple[T, Factor]:
        solved = self.solver(source, options)
        return self.keep(solved), solved.factor

    def run(self, source: Source, options: Options) -> T:
        return for_every_ridge(functools.partial(self.once, source), options)


@sealed("the solver is differentiated by its implicit rule only")
def solve_problems(
    machine: Machine, problem: Problem, *, method: Method[T], settings: Settings
) -> tuple[T, Array | None]:
    """Solve a Problem whose leading axes broadcast. Also returns the origin of x, which keeps x's leading shape."""
    machine = machine._replace(sample_axes=settings.sample_axes)
    problem, depth = at_least_one_sample(problem), problem.x.ndim - 2
    origin = _shared_origin(problem, machine) if settings.fit_intercept else None
    lead = jnp.broadcast_shapes(*(leaf.shape[:depth] for leaf in jax.tree.leaves(problem)))
    flat_problem, flat_origin = flatten_problems((problem, origin), lead)
    results = _Batch(method, settings, machine).solve(flat_problem, flat_origin, math.prod(lead))
    results = jax.tree.map(lambda leaf: leaf.reshape(lead + leaf.shape[1:]), results)
    return results, None if origin is None else as_terms(origin, settings)


def _shared_origin(problem: Problem, machine: Machine) -> Array:
    """One origin for each x, common to all the problems and outputs that use that x."""
    weights, own_shape = problem.weights, (*problem.x.shape[:-1], 1)
    if weights is not None and weights.shape != own_shape:
        sharing = tuple(axis for axis, size in enumerate(own_shape) if size == 1)
        weights = jnp.broadcast_to((read_weights(weights, machine) > 0).any(sharing, keepdims=True), own_shape)
    return over_problems(lambda x, w: choose_origin(x, w, machine), problem.x.ndim - 2)(problem.x, weights)


class _Batch(NamedTuple, Generic[T]):
    method: Method[T]
    settings: Settings
    machine: Machine

    def solve(self, problem: Problem, origin: Array | None, count: int) -> T:
        """Solve `count` problems. Each array has a first axis of that length, or of length 1 if they share it."""
        (d, n), m = problem.x.shape[1:], problem.y.shape[2]
        factors = m if problem.has_own_weights else 1
        size = plan.problems_per_block(count, plan.elements_of_a_solve(d, n, m, factors), self.machine)
        fast = self._times(size)._fast_for_each_output if problem.has_own_weights else self._times(size)._fast

        def members(start: Index) -> tuple[Problem, Array | None]:
            return jax.tree.map(lambda a: a if len(a) == 1 else take_block(a, start, size), (problem, origin))

        def one_by_one(start: Index) -> T:
            return jax.tree.map(lambda leaf: leaf[None], self._alone(*jax.tree.map(lambda a: a[0], members(start))))

        if size == 1 and not problem.has_own_weights:
            return map_blocks(one_by_one, count, size)
        results, served = map_blocks(lambda start: vmap_sharing(fast, size, *members(start)), count, size)
        return self._repair(results, served, problem)

    def _alone(self, problem: Problem, origin: Array | None) -> T:
        samples, options = self._prepare(problem, origin)
        if plan.projects_outputs(*samples.shape, self.machine):
            return in_blocks_of_outputs(lambda *block: self.method.once(*block)[0], samples, options)
        return self.method.run(measure(samples, self.machine), options)

    def _times(self, members: int) -> "_Batch[T]":
        return self._replace(machine=self.machine.times(members))

    def _prepare(self, problem: Problem, *origins: Array | None) -> tuple[Samples, Options]:
        samples = samples_of(problem, self.settings.fit_intercept, self.machine, *origins)
        return samples, Options.of(problem.ridge, problem.rcond, self.settings, self.machine)

    def _fast(
        self, problem: Problem, x_origin: Array | None, y_origin: Array | None = None, sums: Sums | None = None
    ) -> tuple[T, Array]:
        """The results of one problem, and whether its fast factor served them."""
        samples, options = self._prepare(problem, x_origin, y_origin)
        results, factor = self.method.once(measure(samples, self.machine, sums), options._replace(effort=Effort.FAST))
        return results, factor.serves(options.ridges).all()

    def _fast_for_each_output(self, problem: Problem, origin: Array | None) -> tuple[T, Array]:
        """`_fast` for weights (d, m): the single-row regression, vmapped over blocks of outputs."""
        (d, n), m, machine = problem.x.shape, problem.y.shape[1], self.machine
        one_product = plan.shares_one_product(n, m) and not is_complex(self.settings.dtype)
        one_product &= not is_wide(d, n, self.settings.fit_intercept, machine)
        size = plan.outputs_per_shared_product(d, n, m, machine) if one_product else None
        size = size or plan.problems_per_block(m, d * n, machine)

        def row(problem: Problem, y_origin: Array | None, sums: Sums | None) -> tuple[T, Array]:
            results, served = self._times(size)._fast(problem, origin, y_origin, sums)
            return jax.tree.map(lambda leaf: leaf[0], results), served

        def block(start: Index) -> tuple[T, Array]:
            part = problem.outputs(start, size)
            y_origin = None if origin is None else choose_origin(part.y, part.weights, machine)
            sums = masked_sums(Samples(*part[:3], origin, y_origin), machine) if one_product else None
            y_origin = None if y_origin is None else y_origin[:, None]
            return vmap_sharing(row, size, part.one_for_each_output(), y_origin, sums)

        return map_blocks(block, m, size)

    def _repair(self, results: T, served: Array, problem: Problem) -> T:
        """Solve again, a few at a time, wherever `served` is false: (problems,), or (problems, m) for own weights."""
        if served.size == 0:
            return results
        (d, n), m = problem.x.shape[1:], 1 if problem.has_own_weights else problem.y.shape[2]
        size = plan.repairs_per_block(served.size, d * (n + m), self.machine)

        def again(where: tuple[Array, ...]) -> T:
            samples, options = self._times(size)._prepare(_member(problem, *where))
            # With several ridges, the fast factor may still be the right one for the larger.
            effort = Effort.CAREFUL if len(options.ridges) == 1 else Effort.AS_NEEDED
            mended = self.method.run(measure(samples, options.machine), options._replace(effort=effort))
            return jax.tree.map(lambda leaf: leaf[0], mended) if problem.has_own_weights else mended

        def mend(step: Array, results: T) -> T:
            where = jnp.unravel_index(pending[jnp.minimum(step * size + jnp.arange(size), failures - 1)], served.shape)
            return jax.tree.map(lambda whole, part: whole.at[where].set(part), results, jax.vmap(again)(where))

        failures = (~served).sum()
        pending = lax.cond(
            failures > 0, lambda: jnp.flatnonzero(~served, size=served.size), lambda: jnp.zeros(served.size, int)
        )
        return lax.fori_loop(0, -(-failures // size), mend, results)


def _member(problem: Problem, index: Array, output: Array | None = None) -> Problem:
    """One problem of a batch, or one output of it, gathered directly so that no whole y is copied."""
    member = jax.tree.map(lambda leaf: leaf[index if len(leaf) > 1 else 0], problem)
    if output is None:
        return member
    y, weights = jax.tree.map(lambda leaf: leaf[index if len(leaf) > 1 else 0, :, output][:, None], problem[1:3])
    ridge = jax.tree.map(lambda leaf: leaf[output if len(leaf) > 1 else 0][None], member.ridge)
    return member._replace(y=y, weights=weights, ridge=ridge)
