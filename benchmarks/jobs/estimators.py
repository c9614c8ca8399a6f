"""jaxmlr's estimators against scikit-learn's, with only the import changed."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from benchmarks import reference
from benchmarks.case import Contender, Job
from benchmarks.data import Spec
from benchmarks.libraries import JaxFromHost, Library


def linear_regression(spec: Spec) -> Job:
    return Job(reference.coef, _both("LinearRegression", spec, lambda model: model.coef_))


def ridge(spec: Spec) -> Job:
    return Job(functools.partial(reference.coef, ridge=1.0), _both("Ridge", spec, lambda model: model.coef_, alpha=1.0))


def ridge_cv(spec: Spec) -> Job:
    contenders = _both("RidgeCV", spec, lambda model: -model.best_score_, alphas=reference.RIDGES)
    return Job(reference.least_leave_one_out_error, contenders)


def _both(name: str, spec: Spec, answer: Callable[[Any], Any], **options: Any) -> list[Contender]:
    def run(module: str, x: Any, y: Any, weights: Any) -> Any:
        estimator = getattr(importlib.import_module(module), name)
        return estimator(fit_intercept=spec.intercept, **options).fit(x, y, sample_weight=weights)

    ours, theirs = (functools.partial(run, module) for module in ("jaxmlr.sklearn", "sklearn.linear_model"))
    return [
        Contender(f"jaxmlr.sklearn.{name}", JaxFromHost(), ours, answer, "ours", needs="sklearn.linear_model"),
        Contender(f"scikit-learn {name}", Library(), theirs, answer, needs="sklearn.linear_model"),
    ]
