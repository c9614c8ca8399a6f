"""Eager calls on a CPU, for which compiling is most of the cost.

The kernels read the caller's arrays where they lie, so one program serves any number of samples. And since the call
can look at its own result, the careful factorisation is compiled only once some data has needed it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.cpu import layout
from jaxmlr._backends.cpu.layout import Borrowed, Stored
from jaxmlr._backends.routes import can_borrow
from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.problem import Data, Problem, accept_ridge, checked_ridge
from jaxmlr._jax.bits import Numbers, Packed
from jaxmlr._jax.machine import Machine, default_machine
from jaxmlr._jax.programs import eager_program, is_eager_on_host
from jaxmlr._jax.seal import sealed
from jaxmlr._moments.measure import gram_moments
from jaxmlr._moments.origin import choose_origin, heavy_samples_on_host
from jaxmlr._moments.source import BorrowedSource, is_wide
from jaxmlr._solve.options import Effort, Options, Precision, Settings
from jaxmlr._solve.report import Solution, report
from jaxmlr._transforms.batch import Method, Solver
from jaxmlr._transforms.stream import staged

T = TypeVar("T")
Finish = Callable[[Solution, bool], T]  # from a Solution, and whether y had no axis for the outputs
Forms = tuple[Stored, ...]  # of x, y and any weights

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
    solver: Solver, finish: Finish[T], data: Data, settings: Settings, ridge: object = None, rcond: object = None
) -> T | None:
    """The finished solution; None if it needs the QR of the samples."""
    x, y, weights = np.asarray(data.x), np.asarray(data.y), None if data.weights is None else np.asarray(data.weights)
    loan, forms = _lend(x, y, weights)
    job, options = _Job(solver, finish, forms, settings, y.ndim == 1), (accept_ridge(ridge), accept("rcond", rcond))
    try:  # a program waits for its results, since the loan is a NumPy array
        result, served = _solve(loan, *options, job=job, effort=Effort.FAST)
        if not np.asarray(served):
            has_all_it_needs = Precision.of(settings, default_machine()).gram_suffices
            result = _solve(loan, *options, job=job, effort=Effort.AS_NEEDED)[0] if has_all_it_needs else None
    except BaseException:
        _interrupted[:] = x, y, weights
        raise
    _interrupted.clear()
    return result


def in_a_usual_length(data: Data, ridge: object = None, rcond: object = None) -> Problem:
    """The Problem of an eager call on the host. If small it is padded, so that few lengths compile."""
    if not plan.is_worth_padding(data.x.size + data.y.size, len(data.x)):
        return data.problem(ridge, rcond)
    return staged(data, None)._replace(ridge=accept_ridge(ridge), rcond=accept("rcond", rcond))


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


@eager_program
def _solve(loan: Any, ridge: Numbers | None, rcond: Numbers | None, *, job: _Job, effort: Effort) -> tuple[Any, Array]:
    ridge = checked_ridge(ridge, rcond, job.forms[1].columns)
    solution, served = _solve_borrowed(loan, ridge, rcond, job=job, effort=effort)
    return job.finish(solution, job.one_output), served


@sealed("an eager call has no derivative")
def _solve_borrowed(
    machine: Machine, loan: Array, ridge: Numbers | None, rcond: Numbers | None, *, job: _Job, effort: Effort
) -> tuple[Solution, Array]:
    arrays: list[Any] = [Borrowed(loan, form) for form in job.forms]
    samples, numbers = Samples(*arrays), Packed(loan[layout.TABLE_WORDS :]).astype(machine.widest)
    if job.settings.fit_intercept:
        origin, n = choose_origin(numbers[2:].reshape(3, -1), None, machine), samples.shape[1]
        origin = jnp.where(numbers[1] > 0, origin, 0)  # samples of weight zero leave no trace
        samples = samples._replace(x_origin=origin[:n], y_origin=origin[n:])
    source = BorrowedSource(gram_moments(samples, machine, totals=(numbers[0], numbers[1])), samples, machine)
    method, options = Method(job.solver, report), Options.of(ridge, rcond, job.settings, machine)
    if effort is not Effort.FAST:
        return method.run(source, options), jnp.ones((), bool)
    solution, factor = method.once(source, options._replace(effort=effort))
    return solution, factor.serves(options.ridges).all()
