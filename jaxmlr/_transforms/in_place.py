"""Eager calls on a CPU, for which compiling is most of the cost.

The kernels read the caller's arrays where they lie, so one program serves any number of samples. And since the call
can look at its own result, the careful factorisation is compiled only once some data has needed it.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.cpu import layout
from jaxmlr._backends.cpu.layout import Borrowed, Stored
from jaxmlr._backends.routes import can_borrow
from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.problem import Data, accept_ridge, checked_ridge
from jaxmlr._jax.bits import Numbers, Packed, pack
from jaxmlr._jax.machine import Machine, default_machine
from jaxmlr._jax.programs import eager_program, is_eager_on_host
from jaxmlr._jax.seal import sealed, stow
from jaxmlr._moments.measure import Totals, gram_moments
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.origin import choose_origin, heavy_samples_on_host
from jaxmlr._moments.source import BorrowedSource, is_wide, measure_once
from jaxmlr._solve.options import Effort, Options, Precision, Settings
from jaxmlr._solve.report import Solution, report
from jaxmlr._transforms.batch import Method, Solver

T = TypeVar("T")
Finish = Callable[[Solution, bool], T]  # from a Solution, and whether y had no axis for the outputs
Forms = tuple[Stored, ...]  # of x, y and any weights

_NO_DERIVATIVE = "an eager call has no derivative"
_interrupted: list[object] = []  # arrays that a kernel may still be reading, until a later program has run


class _Job(NamedTuple):
    solver: Solver
    finish: Finish[Any]
    forms: Forms
    settings: Settings
    one_output: bool


def reads_in_place(data: Data, settings: Settings, *options: object) -> bool:
    """Whether this is an eager call for one tall problem that the CPU's kernels can read."""
    x, y, weights, *_ = data
    if x.ndim != 2 or y.ndim not in (1, 2) or (weights is not None and weights.shape != x.shape[:1]):
        return False
    (d, n), m, machine = x.shape, y.shape[1] if y.ndim == 2 else 1, default_machine()
    if len(y) != d or not (n and m) or is_wide(d, n, settings.fit_intercept, machine):
        return False
    return can_borrow(d, n, m, [a.dtype for a in data[:3] if a is not None], machine) and is_eager_on_host(
        x, y, weights, *options
    )


def solve_in_place(
    solver: Solver, finish: Finish[T], data: Data, settings: Settings, ridge: Any = None, rcond: object = None
) -> T:
    options = accept_ridge(ridge), accept("rcond", rcond)
    with lent(data) as (loan, forms):
        job = _Job(solver, finish, forms, settings, data.y.ndim == 1)
        result, served, measured = _solve(loan, None, *options, job=job, effort=Effort.FAST)
        if np.asarray(served):
            return result
        effort = Effort.AS_NEEDED if np.ndim(ridge) else Effort.CAREFUL  # the fast factor may yet serve a larger ridge
        return _solve(loan, measured, *options, job=job, effort=effort)[0]


@sealed(_NO_DERIVATIVE)
def measure_borrowed(machine: Machine, loan: Array, *, forms: Forms, settings: Settings) -> Moments:
    """Centred moments, stowed; see `measure_once`."""
    samples, totals = _borrowed(loan, forms, True, machine)
    return stow(measure_once(samples, Precision.of(settings, machine).gram_suffices, machine, totals))


@contextlib.contextmanager
def lent(data: Data) -> Iterator[tuple[Any, Forms]]:
    """A loan of the arrays, for programs to read. Those wait for their results, since it is a NumPy array."""
    arrays = np.asarray(data.x), np.asarray(data.y), None if data.weights is None else np.asarray(data.weights)
    try:
        yield _lend(*arrays)
    except BaseException:
        _interrupted[:] = arrays
        raise
    _interrupted.clear()


def _lend(x: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, Forms]:
    """As pairs of words: the kernels' table, the weight and count of the samples, and three samples for the origins.

    They go as one array, since each argument costs a small fit a tenth of its time.
    """
    forms, places = zip(*(layout.locate(array) for array in (x, y, weights) if array is not None), strict=True)
    (d, n), m = x.shape, forms[1].columns
    table = layout.table(layout.Schedule(*plan.threads_and_slabs(1, d, n, m), 1, d), *places)
    weight, count, picks = heavy_samples_on_host(d, weights)
    samples = [array[pick : pick + 1] for pick in picks for array in (x, y)]
    numbers = np.concatenate([table.view(np.float64), np.array([weight, count]), *samples], None, dtype=np.float64)
    return numbers.view(np.uint32).reshape(-1, 2), forms


def _borrowed(loan: Array, forms: Forms, centred: bool, machine: Machine) -> tuple[Samples, Totals]:
    """Undo `_lend` within a sealed call."""
    arrays: list[Any] = [Borrowed(loan, form) for form in forms]
    samples, numbers = Samples(*arrays), Packed(loan[layout.TABLE_WORDS :]).astype(machine.widest)
    if centred:
        origin, n = choose_origin(numbers[2:].reshape(3, -1), None, machine), samples.shape[1]
        origin = jnp.where(numbers[1] > 0, origin, 0)  # samples of weight zero leave no trace
        samples = samples._replace(x_origin=origin[:n], y_origin=origin[n:])
    return samples, (numbers[0], numbers[1])


@eager_program
def _solve(
    loan: Array, measured: Packed | None, ridge: Numbers | None, rcond: Numbers | None, *, job: _Job, effort: Effort
) -> tuple[Any, Array, Packed | None]:
    """The result, whether the effort was enough, and the moments as one array, which a second try need not measure."""
    ridge = checked_ridge(ridge, rcond, job.forms[1].columns)
    solution, served, measured = _solve_borrowed(loan, measured, ridge, rcond, job=job, effort=effort)
    return job.finish(solution, job.one_output), served, measured


@sealed(_NO_DERIVATIVE)
def _solve_borrowed(
    machine: Machine,
    loan: Array,
    measured: Packed | None,
    ridge: Numbers | None,
    rcond: Numbers | None,
    *,
    job: _Job,
    effort: Effort,
) -> tuple[Solution, Array, Packed | None]:
    samples, totals = _borrowed(loan, job.forms, job.settings.fit_intercept, machine)
    flat, unflatten = ravel_pytree(moments := gram_moments(samples, machine, totals=totals))
    if measured is not None:  # the pass above then gives only their form, and XLA drops it
        moments = unflatten(measured.astype(flat.dtype))
    source = BorrowedSource(moments, samples, machine)
    method = Method(job.solver, report)
    options = Options.of(ridge, rcond, job.settings, machine)._replace(effort=effort)
    if effort is not Effort.FAST:
        return method.run(source, options), jnp.ones((), bool), None
    solution, factor = method.once(source, options)
    return solution, factor.serves(options.ridges).all(), pack(flat)
