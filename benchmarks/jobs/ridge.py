"""Choosing a ridge for each output. The answer is the least held-out error, which a near tie cannot upset."""

from typing import Any

import numpy as np

import jaxmlr
from benchmarks import reference
from benchmarks.case import Contender, Job
from benchmarks.data import Spec, whitened
from benchmarks.jobs.ours import ours
from benchmarks.libraries import Library, Torch, TorchCuda, torch_for
from benchmarks.reference import FOLDS, RIDGES

_BACKENDS = {Library: "numpy", Torch: "torch", TorchCuda: "torch_cuda"}


def ridge_cv(spec: Spec, way: str = "eager") -> Job:
    """With weights or with an intercept: himalaya cannot score with both."""
    ridges = RIDGES.astype(spec.precision)

    def run(x: Any, y: Any, weights: Any) -> jaxmlr.RidgeCVFit:
        return jaxmlr.fit_ridge_cv(x, y, ridges, folds=FOLDS, fit_intercept=spec.intercept, weights=weights)

    def least_error(fit: jaxmlr.RidgeCVFit) -> np.ndarray:
        sizes = np.array([len(fold) for fold in np.array_split(np.arange(spec.d), FOLDS)])
        return (np.asarray(fit.fold_errors) / sizes[:, None, None]).mean(0).min(0)

    torch = torch_for(spec.host)
    libraries = (torch,) if isinstance(torch, TorchCuda) else (torch, Library())
    estimators = ("RidgeCV", "KernelRidgeCV") if spec.d <= 4000 else ("RidgeCV",)  # a kernel is d×d
    contender = ours("fit_ridge_cv", spec, run, way, answer=least_error)
    others = [_himalaya(spec, estimator, library) for estimator in estimators for library in libraries]
    return Job(reference.least_fold_errors, [contender, *others])


def _himalaya(spec: Spec, estimator: str, library: Library) -> Contender:
    backend = _BACKENDS[type(library)]

    def run(*data: Any) -> Any:
        from himalaya import kernel_ridge, ridge
        from himalaya.backend import set_backend

        set_backend(backend)
        make = getattr(ridge if estimator == "RidgeCV" else kernel_ridge, estimator)
        batching = {"n_targets_batch": 10_000, "n_alphas_batch": 5}
        model = make(alphas=RIDGES, cv=FOLDS, fit_intercept=spec.intercept, solver_params=batching)
        return model.fit(*whitened(spec.but(intercept=False), *data))

    name = f"himalaya {estimator} ({backend})"
    return Contender(name, library, run, lambda model: -model.cv_scores_, needs="himalaya.kernel_ridge")
