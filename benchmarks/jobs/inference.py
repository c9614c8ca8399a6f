"""Standard errors."""

from typing import Any

import numpy as np

import jaxmlr
from benchmarks import reference
from benchmarks.case import Contender, Job
from benchmarks.data import Spec, whitened
from benchmarks.jobs.ours import fitting
from benchmarks.libraries import Library, torch_for


def infer(spec: Spec, way: str = "eager") -> Job:
    def torch_qr(*data: Any) -> Any:
        import torch

        x, y = whitened(spec, *data)
        q, r = torch.linalg.qr(x)
        variance = ((y - q @ (q.T @ y)) ** 2).sum(0) / (spec.d - spec.n - spec.intercept)
        return torch.outer(variance**0.5, torch.linalg.inv(r).norm(dim=1))

    by_hand = Contender("torch.linalg.qr, no p-values", torch_for(spec.host), torch_qr)
    loop = statsmodels_loop(spec, "bse", outputs=int(np.clip(1e7 // (spec.d * spec.n), 1, 100)))
    return Job(reference.stderr, [fitting(jaxmlr.infer, spec, way, "stderr"), by_hand, loop])


def statsmodels_loop(spec: Spec, field: str, outputs: int) -> Contender:
    def run(x: Any, y: Any, weights: Any) -> np.ndarray:
        from statsmodels.regression.linear_model import WLS

        design = np.column_stack([x, np.ones(spec.d, x.dtype)]) if spec.intercept else x
        options = {"missing": "drop"} if spec.missing else {"weights": weights} if spec.weighted else {}
        return np.array([getattr(WLS(column, design, **options).fit(), field)[: spec.n] for column in y.T])

    return Contender("statsmodels loop", Library(), run, needs="statsmodels.regression.linear_model", outputs=outputs)
