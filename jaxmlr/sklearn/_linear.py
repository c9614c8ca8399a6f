"""The estimators with a given penalty, which can also learn in batches."""

from typing import NoReturn, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn import linear_model
from sklearn.utils import check_array
from sklearn.utils.metaestimators import available_if

from jaxmlr import Fit, Summary
from jaxmlr._inputs.problem import read_data
from jaxmlr._summary import summarize_problem
from jaxmlr._transforms.stream import staged
from jaxmlr.sklearn._base import Estimator, Training

_DEFAULT_TOL = 1e-6


class _Incremental(Estimator):
    """`fit` and `partial_fit`, given the subclass's `_ridge`."""

    _summary: Summary

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Minimise the class's objective on these samples, forgetting any earlier ones.

        Args:
            X: (d, n) inputs.
            y: (d, m) outputs, or (d,) for a single one.
            sample_weight: (d,) or a scalar.

        Returns:
            The estimator. Where `jaxmlr.fit` would say INVALID_INPUT, this raises a ValueError.

        Example:
            >>> from jaxmlr.sklearn import LinearRegression
            >>> LinearRegression().fit([[0], [1], [2]], [1, 3, 9], [1, 1, 0]).coef_.round(3).tolist()
            [2.0]
        """
        with self._fitting():
            data = self._accept(X, y, sample_weight)
            self._require_weight(data)
            ridge = self._checked_ridge(data)
            self._keep(data.fit(self.fit_intercept, ridge), data)
            self.__dict__.pop("_summary", None)
        return self

    def _can_continue(self) -> bool:
        if hasattr(self, "coef_") and not hasattr(self, "_summary"):
            raise AttributeError(
                "partial_fit cannot continue from fit, which keeps no summary of its samples. "
                "Start from a fresh estimator, and give every batch to partial_fit, the first one too."
            )
        return True

    @available_if(_can_continue)
    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Add a batch of samples. The model is then the one that `fit` gives on all the batches so far.

        A batch that raises is not added. One whose weights are all zero adds nothing, so the estimator stays unfitted
        until a sample has weight. Parameters may change between batches, and then apply to all the samples.
        This method is absent after `fit`, which is faster for keeping nothing to continue from.

        Args:
            X, y, sample_weight: as for `fit`.

        Returns:
            The estimator.

        Example:
            >>> from jaxmlr.sklearn import LinearRegression
            >>> LinearRegression().partial_fit([[0]], [1]).partial_fit([[1]], [3]).coef_.round(3).tolist()
            [2.0]
        """
        with self._fitting():
            first = not hasattr(self, "_summary")
            data = self._accept(X, y, sample_weight, reset=first)
            ridge = self._checked_ridge(data)
            if not first and data.y.shape[1] != len(self._fit.coef):
                raise ValueError(f"y has {data.y.shape[1]} targets, but earlier batches had {len(self._fit.coef)}.")
            if not data.is_weightless:
                self._add(data, first)
            if hasattr(self, "_summary"):
                self._keep(self._summary.fit(fit_intercept=self.fit_intercept, ridge=ridge), data)
        return self

    def _add(self, data: Training, first: bool) -> None:
        if first:
            self._usual_length = len(data.x)
        arrays = read_data(data.table, data.y, data.weights)
        batch = summarize_problem(staged(arrays, self._usual_length), arrays)
        self._summary = jax.tree.map(np.array, batch if first else self._summary + batch)

    def _checked_ridge(self, data: Training) -> float | np.ndarray:
        if self.positive:
            raise self._unsupported("positive", "it has no constrained solver")
        return self._ridge(data)

    def _ridge(self, data: Training) -> float | np.ndarray:
        raise NotImplementedError


class LinearRegression(_Incremental, linear_model.LinearRegression):
    """Ordinary least squares, by `jaxmlr.fit`.

    Each row a_k of `coef_` minimises Σ_i w_i (⟨a_k, x_i⟩ + b_k - y_ik)², and ties go to the smallest |a_k|.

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
        n_features_in_, feature_names_in_: n, and the column names if X had any.

    Raises:
        ValueError: on fitting, for NaN or infinity, weights that are negative or all zero, shapes that disagree, a
            model that overflows, or an unsupported option. The estimator is then as it was before the call.
        TypeError: for sparse X.

    Example:
        >>> from jaxmlr.sklearn import LinearRegression
        >>> model = LinearRegression().fit([[0], [1], [2]], [1, 3, 5])
        >>> print(model.coef_.round(3), model.intercept_.round(3))
        [2.] 1.0
    """

    _flattens_one_column = False

    @property
    def singular_(self) -> NoReturn:
        raise AttributeError("jaxmlr fits without the singular values; call numpy.linalg.svdvals on the centred X.")

    def _ridge(self, data: Training) -> float:
        if self.tol > _DEFAULT_TOL:
            raise self._unsupported("tol", "it drops only the directions that are lost in rounding")
        return 0.0

    def _keep(self, fit: Fit, data: Training) -> None:
        super()._keep(fit, data)
        self.rank_ = int(self._fit.rank[0])


class Ridge(_Incremental, linear_model.Ridge):
    """Least squares with a penalty on the size of the coefficients, by `jaxmlr.fit`.

    Each row a_k of `coef_` minimises Σ_i w_i (⟨a_k, x_i⟩ + b_k - y_ik)² + alpha_k |a_k|².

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
        n_features_in_, feature_names_in_: n, and the column names if X had any.

    Raises:
        ValueError: as `LinearRegression` does, and for an alpha that is negative or of the wrong length.
        TypeError: for sparse X.

    Example:
        >>> from jaxmlr.sklearn import Ridge
        >>> model = Ridge(alpha=2.0).fit([[0], [1], [2]], [1, 3, 5])
        >>> print(model.predict([[0], [1], [2]]).round(3))
        [2. 3. 4.]
    """

    def _ridge(self, data: Training) -> np.ndarray:
        alpha, m = check_penalties(self.alpha, "alpha"), data.y.shape[1]
        if len(alpha) not in (1, m):
            raise ValueError(f"alpha has {len(alpha)} penalties, but y has {m} targets; give one, or one for each.")
        return alpha.squeeze()

    def _keep(self, fit: Fit, data: Training) -> None:
        super()._keep(fit, data)
        self.n_iter_, self.solver_ = np.ones(data.y.shape[1], np.int32), "jaxmlr"


def check_penalties(values: ArrayLike, name: str) -> np.ndarray:
    """`values` as a vector of finite numbers, none of them negative."""
    return check_array(np.ravel(values), dtype=np.float64, ensure_2d=False, ensure_non_negative=True, input_name=name)
