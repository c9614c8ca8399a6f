"""Summaries: all that a fit needs from the samples, in a size that does not depend on how many they are."""

from __future__ import annotations

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._backends import plan
from jaxmlr._fit import fit_moments, solve_rows
from jaxmlr._inference import Inference, inference_of
from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.frames import check_labels
from jaxmlr._inputs.problem import (
    Data,
    Problem,
    accept_ridge,
    check_shape,
    read_data,
    require_real,
)
from jaxmlr._jax.batching import over_problems
from jaxmlr._jax.bits import Numbers, Packed, checksum, pack, to_host
from jaxmlr._jax.dtypes import deserved_dtype, is_single, result_dtype
from jaxmlr._jax.programs import eager_program, is_eager_on_host, program
from jaxmlr._jax.unstable import Tracer
from jaxmlr._moments.moments import Moments
from jaxmlr._results import Fit, storage
from jaxmlr._results.storage import Kind
from jaxmlr._solve.options import Goal, Settings
from jaxmlr._solve.quadratic import stowed_errors
from jaxmlr._transforms.in_place import Forms, lent, measure_borrowed, reads_in_place
from jaxmlr._transforms.sharding import Layout, layout_of
from jaxmlr._transforms.stowed import measure_stowed, merge_stowed, solve_stowed
from jaxmlr._transforms.stream import in_a_usual_length

_ALTERED = "This Summary's leaves were altered. They are raw bits, so combine summaries only with + or sum()."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """The sufficient statistics of some samples, made by `summarize`. Add summaries with `+`.

    It is a pytree, safe to carry through `jit` and `scan`. Its leaves are raw bits, with a checksum: after
    arithmetic on them, its fits have the status INVALID_INPUT.

    Example:
        >>> jaxmlr.summarize([[1], [2]], [2, 4]) + jaxmlr.summarize([[3]], [6])
        Summary(count=3, coef_shape=(1,), precision=float64)
    """

    __module__ = "jaxmlr"

    _moments: Moments  # stowed
    _checksum: Array
    _kind: Kind = dataclasses.field(metadata={"static": True})

    @property
    def count(self) -> np.ndarray:
        """(...) how many samples of positive weight it holds. Read it outside `jit`."""
        return to_host(self._on_host().sample_count).astype(np.int64)[()]

    def __add__(self, other: Summary) -> Summary:
        return _add(self, other) if isinstance(other, Summary) else NotImplemented

    def __radd__(self, other: int) -> Summary:
        return self if isinstance(other, int) and other == 0 else NotImplemented  # the start of sum()

    def fit(self, *, fit_intercept: bool = False, ridge: ArrayLike = 0.0, rcond: ArrayLike | None = None) -> Fit:
        """Minimise E_MLR over all the samples.

        Args:
            fit_intercept, ridge, rcond: as for `jaxmlr.fit`.

        Returns:
            The `Fit` that `jaxmlr.fit` gives on those samples, with the same statuses, but not differentiable.

        Example:
            >>> jaxmlr.summarize([[1], [2]], [2, 4]).fit(ridge=5).coef.round(3).tolist()
            [1.0]
        """
        result = _fit(self, accept_ridge(ridge), accept("rcond", rcond), fit_intercept=bool(fit_intercept))
        return result._finished(self._kind.labels)

    def infer(self, *, fit_intercept: bool = False) -> Inference:
        """Minimise E_MLR over all the samples, with standard errors and tests.

        Args:
            fit_intercept: as for `jaxmlr.infer`.

        Returns:
            The `Inference` that `jaxmlr.infer` gives on those samples, with the same statuses, but not differentiable.

        Example:
            >>> jaxmlr.summarize([[1], [1]], [1, 3]).infer().stderr.round(3).tolist()
            [1.0]
        """
        return _infer(self, fit_intercept=bool(fit_intercept))._finished(self._kind.labels)

    def e_mlr(self, coef: ArrayLike, *, intercept: ArrayLike | None = None) -> Array:
        """E_MLR of a given model over all the samples.

        Args:
            coef, intercept: as for `jaxmlr.e_mlr`.

        Returns:
            (...), differentiable in both arguments; NaN if a bad value touches any output.

        Example:
            >>> round(float(jaxmlr.summarize([[1], [2]], [2, 7]).e_mlr([2])), 3)
            9.0
        """
        return _e_mlr(self, accept("coef", coef), accept("intercept", intercept))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file, which every later release will open.

        Args:
            path: exactly where. A file that is there keeps its permissions, and stays whole if this is interrupted.

        Example:
            >>> jaxmlr.summarize([[1], [2]], [2, 4]).save("summary.npz")
        """
        storage.save(path, self.__getstate__())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Summary:
        """Read what `save` wrote.

        Args:
            path: the file. If it is truncated, damaged, foreign or too new, a ValueError says so.

        Returns:
            The Summary, to the bit.

        Example:
            >>> jaxmlr.summarize([[1], [2]], [2, 4]).save("summary.npz")
            >>> int(jaxmlr.Summary.load("summary.npz").count)
            2
        """
        return jax.device_put(cls._of(*storage.load(path)))

    @classmethod
    def _of(cls, moments: Moments, kind: Kind) -> Summary:
        return cls(moments, checksum(moments, moments.weight.ndim), kind)

    def _is_intact(self) -> Array:
        if any(leaf.dtype != np.uint32 for leaf in jax.tree.leaves(self)):
            raise TypeError(_ALTERED)
        return checksum(self._moments, self._moments.weight.ndim) == self._checksum

    def _verified(self) -> Moments:
        """The moments, with a weight of NaN in each problem whose leaves were altered."""
        words = jnp.where(self._is_intact()[..., None], self._moments.weight.words, pack(np.array(np.nan)).words)  # type: ignore[attr-defined]
        return self._moments._replace(weight=Packed(words))  # type: ignore[arg-type]

    def _on_host(self) -> Any:
        summary = jax.tree.map(np.asarray, self)
        if not summary._is_intact().all():
            raise ValueError(_ALTERED)
        return summary._moments

    @property
    def _coef_shape(self) -> tuple[int, ...]:
        *lead, m = self._moments.y_mean.shape
        return (*lead, *(() if self._kind.one_output else (m,)), self._moments.x_mean.shape[-1])

    def __getstate__(self) -> dict[str, Any]:
        return storage.encode(self._on_host(), self._kind)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_moments" in state:  # written by 0.1.0, whose Root held the square of its rest
            state = storage.encode(state["_moments"], state["_kind"])
            state["root_rest"] = state.pop("root_rest_norm", None)
        vars(self).update(vars(self._of(*storage.decode(state))))

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        if not leaves or not all(isinstance(a, jax.Array | np.ndarray) and not isinstance(a, Tracer) for a in leaves):
            return "Summary(...)"
        try:
            return f"Summary(count={self.count}, coef_shape={self._coef_shape}, precision={self._kind.precision})"
        except (TypeError, ValueError):
            return "Summary(altered)"


def summarize(x: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None) -> Summary:
    """Reduce samples to what minimising E_MLR needs of them: about n² + n m numbers.

    Args:
        x, y: as for `fit`, but real. With d = 0 they give the empty summary, from which a `scan` can start.
        weights: (..., d), shared by the outputs.

    Returns:
        A `Summary`. A bad value is remembered, and gives INVALID_INPUT for the outputs that it touches.

    Example:
        >>> total = jaxmlr.summarize([[0], [1]], [1, 3]) + jaxmlr.summarize([[2]], [5])
        >>> total.fit(fit_intercept=True).coef.round(3).tolist()
        [2.0]
    """
    data = read_data(x, y, weights)
    if reads_in_place(data, Settings.of(data, True)) and data.x.shape[1] <= plan.MOST_REFLECTED_INPUTS:
        with lent(data) as (loan, forms):
            return _summarize_in_place(loan, forms=forms, kind=_kind_of(data))
    if isinstance(data.x, np.ndarray) and data.x.ndim == 2 and is_eager_on_host(*data[:3]):
        data.check()
        return summarize_problem(in_a_usual_length(data), data)
    return summarize_problem(data.problem(), data)


def summarize_problem(problem: Problem, data: Data) -> Summary:
    """The Summary of `problem`, which holds the samples of `data`."""
    require_real("summarize", x=data.x, y=data.y)
    return _summarize(problem, kind=_kind_of(data), layout=layout_of(problem))


def _kind_of(data: Data) -> Kind:
    x_precision = "float32" if is_single(data.x.dtype) or data.mixed_precision else "float64"
    precision, one_output = deserved_dtype(data.x.dtype, data.y.dtype).name, data.y.ndim < data.x.ndim
    return Kind(x_precision, precision, one_output, data.mixed_precision, data.labels, data.y_labels)


def _for_any_fit(kind: Kind) -> Settings:
    """A Summary keeps all its digits, whatever x64 now is."""
    return Settings(True, np.dtype(kind.precision), kind.x_is_single, is_single(kind.precision))


@program
def _summarize(problem: Problem, *, kind: Kind, layout: Layout | None) -> Summary:
    return Summary._of(measure_stowed(problem, settings=_for_any_fit(kind), layout=layout), kind)


@eager_program
def _summarize_in_place(loan: Array, *, forms: Forms, kind: Kind) -> Summary:
    return Summary._of(measure_borrowed(loan, forms=forms, settings=_for_any_fit(kind)), kind)


@program
def _add(a: Summary, b: Summary) -> Summary:
    if a._coef_shape != b._coef_shape or a._kind.one_output != b._kind.one_output:
        raise ValueError(
            f"Cannot add summaries of different shapes, for coef {a._coef_shape} and {b._coef_shape}; "
            "summarize batches with the same inputs and outputs."
        )
    check_labels("One summary's x", b._kind.labels, a._kind.labels, "the other's")
    check_labels("One summary's y", b._kind.y_labels, a._kind.y_labels, "the other's")
    return Summary._of(merge_stowed(a._verified(), b._verified()), a._kind.joined(b._kind))


@program
def _fit(summary: Summary, ridge: Numbers | None, rcond: Numbers | None, *, fit_intercept: bool) -> Fit:
    settings = _settings(summary._kind, fit_intercept, Goal.COEFFICIENTS)
    return fit_moments(summary._verified(), ridge, rcond, settings=settings, one_output=summary._kind.one_output)


@program
def _infer(summary: Summary, *, fit_intercept: bool) -> Inference:
    settings = _settings(summary._kind, fit_intercept, Goal.STANDARD_ERRORS)
    return inference_of(solve_stowed(solve_rows, summary._verified(), None, None, settings), summary._kind.one_output)


def _settings(kind: Kind, fit_intercept: bool, goal: Goal) -> Settings:
    return _for_any_fit(kind)._replace(fit_intercept=fit_intercept, dtype=result_dtype(kind.precision), goal=goal)


@program
def _e_mlr(summary: Summary, coef: Numbers, intercept: Numbers | None) -> Array:
    require_real("Summary.e_mlr", coef=coef, intercept=intercept)
    check_shape("coef", coef, summary._coef_shape, "for this summary")
    check_shape("intercept", intercept, summary._coef_shape[:-1], "for this summary")
    dtype = result_dtype(summary._kind.precision, coef.dtype)
    intercept = jnp.zeros(coef.shape[:-1], dtype) if intercept is None else intercept
    if summary._kind.one_output:
        coef, intercept = coef[..., None, :], intercept[..., None]
    errors = over_problems(functools.partial(stowed_errors, dtype=dtype), summary._moments.weight.ndim)
    return errors(summary._verified(), coef, intercept).sum(-1)
