"""Every public function, through every way in, on seeded random shapes: a search for the worst ratio."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import jaxmlr
from benchmarks.case import Case, Job, Target
from benchmarks.data import Spec
from benchmarks.jobs import estimators, fits, inference, losses, ridge

_USUAL = 4e7  # elements of x and y
_LARGE = 4e6  # from here on the target is 2×
_MOST_WORK = 2e10  # d n (n + m)

# The changes that each way in makes to the problem, and the transformation that it applies.
_WAYS: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "eager": ({}, {}),
    "jit": ({}, {"way": "jit"}),
    "vmap": ({"batch": 2}, {"way": "vmap"}),
    "leading axis": ({"batch": 2}, {}),
    "x64": ({"dtype": "float64", "precision": "float64"}, {}),
    "from float32": ({"host": True}, {}),
    "from float64": ({"host": True, "dtype": "float64"}, {}),
    "in float64": ({"host": True, "dtype": "float64", "precision": "float64"}, {}),
}
_PLAIN = ("eager", "jit", "from float32", "from float64")
_ESTIMATOR = ("from float32", "in float64")


class Entry(NamedTuple):
    """A function, its ways in, how large it may be drawn, and any change that its job needs to a drawn problem."""

    name: str
    job: Callable[..., Job]
    ways: tuple[str, ...]
    largest: float = _USUAL
    adapt: Callable[[Spec], Spec] = lambda spec: spec


def _one_output(spec: Spec) -> Spec:
    return spec.but(m=1)


def _full_rank(spec: Spec) -> Spec:
    return spec.but(singular=0)


def _weights_or_intercept(spec: Spec) -> Spec:
    return spec.but(intercept=spec.intercept and not spec.weighted)


def _turned(spec: Spec) -> Spec:
    return spec.but(d=spec.n, n=spec.d, singular=0)


_ENTRIES = (
    Entry("fit", fits.fit, (*_PLAIN, "vmap", "leading axis", "x64")),
    Entry("fit, n > d", fits.fit, ("eager", "from float64"), adapt=_turned),
    Entry("grad of fit", losses.fit_gradient, ("eager", "x64")),
    Entry("fit_row", fits.fit_row, ("eager", "jit", "vmap"), adapt=_one_output),
    Entry("fit_row over outputs", fits.vmapped_rows, ("eager",)),
    Entry("fit_descent", fits.fit_descent, (*_PLAIN, "vmap")),
    Entry("infer", inference.infer, _PLAIN, adapt=_full_rank),
    Entry("fit_ridge_cv", ridge.ridge_cv, _PLAIN, _USUAL / 10, _weights_or_intercept),
    Entry("summarize", fits.summarize, (*_PLAIN, "vmap")),
    Entry("summarize_stream", fits.stream, ("eager", "from float32")),
    Entry("e_lr", partial(losses.loss, function=jaxmlr.e_lr), ("eager", "jit"), adapt=_one_output),
    Entry("row_errors", partial(losses.loss, function=jaxmlr.row_errors), ("jit", "from float32")),
    Entry("e_mlr", partial(losses.loss, function=jaxmlr.e_mlr), ("eager", "from float64")),
    Entry("grad of e_mlr", losses.loss_gradient, ("eager",)),
    Entry("predict", losses.predict, ("eager", "from float32")),
    Entry("LinearRegression", estimators.linear_regression, _ESTIMATOR),
    Entry("Ridge", estimators.ridge, _ESTIMATOR),
    Entry("RidgeCV", estimators.ridge_cv, _ESTIMATOR, _USUAL / 4),
)


def sweep(gpu: bool) -> Iterator[Case]:
    rng = np.random.default_rng(int(os.environ.get("SWEEP_SEED", 0)))
    growth = 8 if gpu else 1
    draws = [(entry, way) for entry in _ENTRIES for way in entry.ways]
    # Evenly spread exponents cover the range; the square favours large problems, where the time goes.
    shrinkage = 1e-5 ** rng.permutation(np.linspace(0, 1, len(draws)) ** 2)
    for (entry, way), share in zip(draws, shrinkage, strict=True):
        yield _case(entry, way, entry.largest * share * growth, rng)
    for way, times in (("from float32", 3), ("eager", 10)):
        yield _case(_ENTRIES[0], way, _USUAL * times * growth, rng)


def _case(entry: Entry, way: str, elements: float, rng: np.random.Generator) -> Case:
    changes, options = _WAYS[way]
    spec = entry.adapt(_draw(elements, "batch" in changes, rng))
    spec = spec.but(**{name: value for name, value in changes.items() if name != "batch"})
    is_large = max(spec.batch, 1) * spec.d * (spec.n + spec.m) >= _LARGE
    return Case(f"{entry.name}, {way}", spec, partial(entry.job, **options), [Target(2 if is_large else None)])


def _draw(elements: float, batched: bool, rng: np.random.Generator) -> Spec:
    def between(low: float, high: float) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(max(low, high)))))

    batch = between(2, elements / 200) if batched else 0
    each = elements / max(batch, 1)
    n = between(3, min((each / 8) ** 0.5, _MOST_WORK / elements, 1024))
    m = between(2, min(each / (8 * n), 16 * n))
    condition, singular = ((10, 0), (1e4, 0), (100, 1))[rng.integers(3)]
    intercept, weighted = (bool(flag) for flag in rng.integers(2, size=2))
    d = max(4 * n, 20, int(each / (n + m)))
    return Spec(d, n, m, batch, condition, intercept, weighted, singular=singular)
