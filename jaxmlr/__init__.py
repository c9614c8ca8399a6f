"""Multidimensional linear regression on JAX: the accuracy of QR at the speed of a matrix product."""

from jaxmlr import _old_pickles  # noqa: F401
from jaxmlr._descent import DescentFit, fit_descent
from jaxmlr._fit import fit, fit_row
from jaxmlr._inference import Inference, infer
from jaxmlr._loss import e_lr, e_mlr, row_errors
from jaxmlr._results import Fit
from jaxmlr._ridge_cv import RidgeCVFit, fit_ridge_cv
from jaxmlr._solve.report import Status
from jaxmlr._stream import summarize_stream
from jaxmlr._summary import Summary, summarize

__all__ = [
    "DescentFit",
    "Fit",
    "Inference",
    "RidgeCVFit",
    "Status",
    "Summary",
    "e_lr",
    "e_mlr",
    "fit",
    "fit_descent",
    "fit_ridge_cv",
    "fit_row",
    "infer",
    "row_errors",
    "summarize",
    "summarize_stream",
]
