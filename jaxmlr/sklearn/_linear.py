"""The estimators with a given penalty, which can also learn in batches."""

from typing import Any, NoReturn, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn import linear_model
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if

from jaxmlr import Fit, fit, summarize
from jaxmlr._stream import staged
from jaxmlr.sklearn._base import Data, Estimator

_DEFAULT_TOL = 1e-6


class _Incremental(Estimator):
    """`fit` and `partial_fit`, given the subclass's `_ridge`."""

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit y (d,) or (d, m) to X (d, n), forgetting any earlier rows. `sample_weight` is (d,) or a scalar."""
        data = self._accept(X, y, sample_weight)
        with jax.enable_x64(True):
            self._keep(fit(data.x, data.y, weights=data.weights, **self._options(data)), data)
        self.__dict__.pop("_summary", None)
        return self

    def _can_continue(self) -> bool:
        if hasattr(self, "coef_") and not hasattr(self, "_summary"):
            raise AttributeError(
                "partial_fit cannot continue from fit, which keeps no summary of its rows. "
                "Start from a fresh estimator, and give every batch to partial_fit, the first one too."
            )
        return True

    @available_if(_can_continue)
    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add a batch of rows. The model is then the one that `fit` gives on all the batches so far.

        A batch that raises is not added. Parameters may change between batches, and then apply to all the rows.
        This method is absent after `fit`, which is faster for keeping nothing to continue from.
        """
        first = not hasattr(self, "_summary")
        data = self._accept(X, y, sample_weight, reset=first)
        options = self._options(data)
        if first:
            self._usual_length = len(data.x)
        with jax.enable_x64(True):
            x, y, weights = staged(data.x, data.y, data.weights, self._usual_length)
            summary = summarize(x, y, weights=weights)
            summary = summary if first else self._summary + summary
            self._keep(summary.fit(**options), data)
        self._summary: Any = jax.tree.map(np.array, summary)
        return self

    def _options(self, data: Data) -> dict[str, Any]:
        if self.positive:
            raise self._unsupported("positive", "it has no constrained solver")
        return {"fit_intercept": self.fit_intercept, "ridge": self._ridge(data)}

    def _ridge(self, data: Data) -> Any:
        raise NotImplementedError


class LinearRegression(_Incremental, linear_model.LinearRegression):
    """Ordinary least squares, by `jaxmlr.fit`.

    Args:
        fit_intercept: whether to fit `intercept_`.
        tol: a direction is dropped only if it is lost in the rounding of X, whatever the columns' units.
            Asking for a coarser cut-off than the default raises.
        copy_X, n_jobs: have no effect; X is never written to.
        positive: must be False.

    Attributes:
        coef_: (m, n), or (n,) if y was (d,).
        intercept_: (m,), or a scalar if y was (d,) or no intercept was fitted.
        rank_: the rank of the (centred) inputs.
    """

    _flattens_one_column = False

    @property
    def singular_(self) -> NoReturn:
        raise AttributeError("jaxmlr fits without the singular values; call numpy.linalg.svdvals on the centred X.")

    def _ridge(self, data: Data) -> float:
        if self.tol > _DEFAULT_TOL:
            raise self._unsupported("tol", "it drops only the directions that are lost in rounding")
        return 0.0

    def _keep(self, fit: Fit, data: Data) -> None:
        super()._keep(fit, data)
        self.rank_ = int(self._fit.rank[0])


class Ridge(_Incremental, linear_model.Ridge):
    """Least squares with the penalty alpha |a_k|² on each row of coefficients, by `jaxmlr.fit`.

    Args:
        alpha: a scalar, or (m,) for each output.
        fit_intercept: whether to fit `intercept_`, which is not penalised.
        copy_X, max_iter, tol, solver, random_state: have no effect; the solution is always the direct one.
        positive: must be False.

    Attributes:
        coef_: (m, n), or (n,) for a single output.
        intercept_: (m,), or a scalar if y was (d,) or no intercept was fitted.
        n_iter_: (m,) ones, for the one direct solve.
        solver_: "jaxmlr".
    """

    def _ridge(self, data: Data) -> np.ndarray:
        alpha, m = check_penalties(self.alpha, "alpha"), data.y.shape[1]
        if len(alpha) not in (1, m):
            raise ValueError(f"alpha has {len(alpha)} penalties, but y has {m} targets; give one, or one for each.")
        return alpha.squeeze()

    def _keep(self, fit: Fit, data: Data) -> None:
        super()._keep(fit, data)
        self.n_iter_, self.solver_ = np.ones(data.y.shape[1], np.int32), "jaxmlr"


def check_penalties(values: ArrayLike, name: str) -> np.ndarray:
    """`values` as a vector of finite numbers, none of them negative."""
    return check_array(np.ravel(values), dtype=np.float64, ensure_2d=False, ensure_non_negative=True, input_name=name)
