"""Moments outside the seal, as raw bits with any leading axes: measuring, adding and solving them."""

import functools

from jax.sharding import PartitionSpec

from jaxmlr._inputs.problem import Problem, checked, checked_ridge, require_shared_weights
from jaxmlr._jax.batching import over_problems
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.machine import Machine, default_machine
from jaxmlr._jax.seal import restore, sealed, stow
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.origin import samples_of
from jaxmlr._moments.scatter import Gram, Root
from jaxmlr._moments.source import Source, measure_once
from jaxmlr._solve.options import Options, Precision, Settings
from jaxmlr._solve.report import Solution, report
from jaxmlr._transforms.batch import Method, Solver
from jaxmlr._transforms.sharding import Layout

_NO_DERIVATIVE = (
    "summarize and Summary.fit are not differentiable. Use jaxmlr.fit for derivatives in the data or the "
    "ridge, or pass the data through jax.lax.stop_gradient."
)


def measure_stowed(problem: Problem, *, settings: Settings, layout: Layout | None = None) -> Moments:
    """Centred moments; see `measure_once`."""
    problem, _ = checked(problem)
    require_shared_weights("summarize", problem)
    as_gram = Precision.of(settings, default_machine()).gram_suffices
    measure = functools.partial(_measure, as_gram=as_gram, sample_axes=layout.samples if layout else ())
    measure_all = over_problems(measure, problem.x.ndim - 2)
    if layout is None:
        return measure_all(problem)
    of_x, of_y = layout.spec(), layout.spec(layout.outputs)
    scatter = (Gram if as_gram else Root)._make((of_x, layout.spec((), layout.outputs), of_y))
    moments = layout.run(measure_all, problem, Moments._make((of_x, of_x, of_x, of_y, of_x, of_y, scatter)))
    return layout.place(moments, PartitionSpec())


def merge_stowed(a: Moments, b: Moments) -> Moments:
    return over_problems(_merge, a.weight.ndim)(a, b)


def solve_stowed(
    solver: Solver, moments: Moments, ridge: Numbers | None, rcond: Numbers | None, settings: Settings
) -> Solution:
    solve = functools.partial(_solve, method=Method(solver, report), settings=settings)
    ridge = checked_ridge(ridge, rcond, moments.y_mean.shape[-1])
    return over_problems(solve, moments.weight.ndim, (0, None, None))(moments, ridge, rcond)


@sealed(_NO_DERIVATIVE)
def _measure(machine: Machine, problem: Problem, *, as_gram: bool, sample_axes: tuple[str, ...]) -> Moments:
    machine = machine._replace(sample_axes=sample_axes)
    return stow(measure_once(samples_of(problem, True, machine), as_gram, machine))


@sealed(_NO_DERIVATIVE)
def _merge(machine: Machine, a: Moments, b: Moments) -> Moments:
    return stow(restore(a, machine).merge(restore(b, machine)))


@sealed(_NO_DERIVATIVE)
def _solve(
    machine: Machine,
    moments: Moments,
    ridge: Numbers | None,
    rcond: Numbers | None,
    *,
    method: Method[Solution],
    settings: Settings,
) -> Solution:
    moments = restore(moments, machine)
    source = Source(moments if settings.fit_intercept else moments.uncentred())
    return method.run(source, Options.of(ridge, rcond, settings, machine))
