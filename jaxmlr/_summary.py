"""Summaries: all that a fit needs from the rows, in a size that does not depend on how many they are."""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxmlr import _storage
from jaxmlr._arrays import (
    accept,
    accept_problem,
    accept_ridge,
    check_shape,
    checked,
    require_real,
    require_shared_weights,
)
from jaxmlr._bits import to_host
from jaxmlr._inference import Inference, inference_of
from jaxmlr._machine import Machine
from jaxmlr._precision import Precision, is_single, own_precision, result_dtype
from jaxmlr._products.moments import Moments, gram_moments, triangle_moments
from jaxmlr._products.origin import rows_of
from jaxmlr._products.scatter import Gram, Root
from jaxmlr._quadratic import stowed_errors
from jaxmlr._results import Fit
from jaxmlr._seal import default_machine, own_numerics, restore, sealed, stow
from jaxmlr._sharding import Layout, layout_of
from jaxmlr._solve.single import Solver
from jaxmlr._solve.types import Problem, Settings, Solution
from jaxmlr._storage import Kind
from jaxmlr._transforms import over_problems

_NO_DERIVATIVE = (
    "summarize and Summary.fit are not differentiable. Use jaxmlr.fit for derivatives in the data or the "
    "ridge, or pass the data through jax.lax.stop_gradient."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """The sufficient statistics of some rows, made by `summarize`. Add summaries with `+`.

    It is a pytree, safe to carry through `jit` and `scan`. Its leaves are raw bits: never do arithmetic on them.
    """

    _moments: Moments
    _kind: Kind = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> Any:
        """How many rows of positive weight it holds. Read it outside `jit`."""
        return to_host(self._moments.row_count).astype(np.int64)[()]

    def __add__(self, other: "Summary") -> "Summary":
        return _add(self, other) if isinstance(other, Summary) else NotImplemented

    def __radd__(self, other: int) -> "Summary":
        return self if isinstance(other, int) and other == 0 else NotImplemented  # the start of sum()

    def fit(self, *, fit_intercept: bool = False, ridge: ArrayLike = 0.0, rcond: ArrayLike | None = None) -> Fit:
        """What `jaxmlr.fit` gives on all the rows."""
        return _fit(self, accept_ridge(ridge), accept("rcond", rcond), bool(fit_intercept))

    def infer(self, *, fit_intercept: bool = False) -> Inference:
        """What `jaxmlr.infer` gives on all the rows."""
        return _infer(self, bool(fit_intercept))

    def e_mlr(self, coef: ArrayLike, *, intercept: ArrayLike | None = None) -> Array:
        """What `jaxmlr.e_mlr` gives on all the rows; differentiable in `coef` and `intercept`."""
        return _e_mlr(self, accept("coef", coef), accept("intercept", intercept))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file at exactly `path`. If this is interrupted, an older file there stays whole."""
        _storage.save(path, self._moments, self._kind)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Summary":
        """Read what `save` wrote, or raise a ValueError that says what is wrong with the file."""
        moments, kind = _storage.load(path)
        return cls(jax.device_put(moments), kind)

    @property
    def _coef_shape(self) -> tuple[int, ...]:
        *lead, m = self._moments.y_mean.shape
        return (*lead, *(() if self._kind.one_output else (m,)), self._moments.x_mean.shape[-1])

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or not all(isinstance(a, jax.Array) and not isinstance(a, jax.core.Tracer) for a in leaves):
            return "Summary(...)"
        return f"Summary(count={self.count}, coef_shape={self._coef_shape}, precision={self._kind.precision})"


def summarize(x: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None) -> Summary:
    """Reduce x (..., d, n), y (..., d, m) or (..., d), and weights (..., d) to a Summary.

    With d = 0 it gives the empty summary, from which a `scan` can start.
    """
    problem = accept_problem(x, y, weights)
    return _summarize(problem, layout_of(problem))


@jax.jit(static_argnums=1)
def _summarize(problem: Problem, layout: Layout | None) -> Summary:
    require_real("summarize", x=problem.x, y=problem.y)
    problem, one_output = checked(problem)
    require_shared_weights("summarize", problem)
    x_precision = "float32" if is_single(problem.x.dtype) else "float64"
    kind = Kind(x_precision, own_precision(problem.x.dtype, problem.y.dtype).name, one_output)
    as_gram = Precision.of(kind.x_precision, kind.precision, default_machine()).gram_suffices
    measure = functools.partial(_measure, as_gram=as_gram, sample_axes=layout.samples if layout else ())
    measure_all = over_problems(measure, problem.x.ndim - 2)
    if layout is None:
        return Summary(measure_all(problem), kind)
    of_x, of_y = layout.spec(), layout.spec(layout.outputs)
    scatter = (Gram if as_gram else Root)(of_x, layout.spec((), layout.outputs), of_y)  # type: ignore[arg-type]
    moments = layout.run(measure_all, problem, Moments(of_x, of_x, of_x, of_y, of_x, of_y, scatter))  # type: ignore[arg-type]
    return Summary(layout.place(moments, PartitionSpec()), kind)


@sealed(_NO_DERIVATIVE)
def _measure(machine: Machine, problem: Problem, *, as_gram: bool, sample_axes: tuple[str, ...]) -> Moments:
    machine = machine._replace(sample_axes=sample_axes)
    rows = rows_of(problem.x, problem.y, problem.weights, True, machine)
    return stow((gram_moments if as_gram else triangle_moments)(rows, machine))


@jax.jit
def _add(a: Summary, b: Summary) -> Summary:
    if a._coef_shape != b._coef_shape or a._kind.one_output != b._kind.one_output:
        raise ValueError(
            f"Cannot add summaries of different shapes, for coef {a._coef_shape} and {b._coef_shape}; "
            "summarize batches with the same inputs and outputs."
        )
    # The sum is only as precise as its coarser part, whose name sorts first.
    kind = Kind(*map(min, a._kind, b._kind))  # type: ignore[arg-type]
    return Summary(over_problems(_merge, a._moments.weight.ndim)(a._moments, b._moments), kind)


@sealed(_NO_DERIVATIVE)
def _merge(machine: Machine, a: Moments, b: Moments) -> Moments:
    a, b = restore((a, b), machine)
    if type(a.scatter) is not type(b.scatter):
        a, b = (moments._replace(scatter=moments.scatter.as_gram()) for moments in (a, b))
    return stow(a.merge(b))


@jax.jit(static_argnums=3)
@own_numerics()
def _fit(summary: Summary, ridge: Any, rcond: Any, fit_intercept: bool) -> Fit:
    m = summary._moments.y_mean.shape[-1]
    require_real("Summary.fit", ridge=ridge, rcond=rcond)
    check_shape("rcond", rcond, (), "(a scalar)")
    if ridge is not None:
        check_shape("ridge", ridge, (m,) if ridge.ndim else (), "or a scalar")
        ridge = ridge if ridge.ndim else ridge[None]
    return Fit._of(_solution(summary, ridge, rcond, fit_intercept, False), summary._kind.one_output)


@jax.jit(static_argnums=1)
@own_numerics()
def _infer(summary: Summary, fit_intercept: bool) -> Inference:
    return inference_of(_solution(summary, None, None, fit_intercept, True), summary._kind.one_output)


def _solution(summary: Summary, ridge: Any, rcond: Any, fit_intercept: bool, spread: bool) -> Solution:
    kind = summary._kind
    settings = Settings(
        fit_intercept, result_dtype(kind.precision), not is_single(kind.x_precision), with_spread=spread
    )
    solve = functools.partial(_solve, kind=kind, settings=settings)
    return over_problems(solve, summary._moments.weight.ndim, (0, None, None))(summary._moments, ridge, rcond)


@sealed(_NO_DERIVATIVE)
def _solve(machine: Machine, moments: Moments, ridge: Any, rcond: Any, *, kind: Kind, settings: Settings) -> Solution:
    moments = restore(moments, machine)
    solver = Solver.of(None, ridge, rcond, Precision.of(kind.x_precision, settings.dtype, machine), settings, machine)
    return solver.solve(moments if settings.fit_intercept else moments.uncentred())


@jax.jit
@own_numerics()
def _e_mlr(summary: Summary, coef: Any, intercept: Any) -> Array:
    require_real("Summary.e_mlr", coef=coef, intercept=intercept)
    check_shape("coef", coef, summary._coef_shape, "for this summary")
    check_shape("intercept", intercept, summary._coef_shape[:-1], "for this summary")
    dtype = result_dtype(summary._kind.precision, coef.dtype)
    intercept = jnp.zeros(coef.shape[:-1], dtype) if intercept is None else intercept
    if summary._kind.one_output:
        coef, intercept = coef[..., None, :], intercept[..., None]
    errors = over_problems(functools.partial(stowed_errors, dtype=dtype), summary._moments.weight.ndim)
    return errors(summary._moments, coef, intercept).sum(-1)
