"""The estimator that chooses its penalty."""

from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV, check_cv

from jaxmlr import Fit, fit, fit_ridge_cv
from jaxmlr.sklearn._base import Data, Estimator
from jaxmlr.sklearn._linear import Ridge, check_penalties

# The scores that follow from the squared errors, which is all that `fit_ridge_cv` reports.
_SCORINGS = (None, "r2", "neg_mean_squared_error", "neg_root_mean_squared_error")


class RidgeCV(Estimator, linear_model.RidgeCV):
    """`Ridge` with the alpha that scores best on held-out rows, by `jaxmlr.fit_ridge_cv`.

    Args:
        alphas: the candidates. Ties go to the first.
        fit_intercept: whether to fit `intercept_`, which is not penalised.
        scoring: by default the squared error for leave-one-out, and the mean R² for folds. Those two and
            "neg_root_mean_squared_error" cost one decomposition for each fold. Any other scorer needs `cv`
            and a single alpha for all targets, and costs a fit for each alpha and fold.
        cv: None for exact leave-one-out; or a number of folds, a splitter, or (train, test) pairs.
        alpha_per_target: whether each output gets its own alpha. This works with folds too.
        gcv_mode: has no effect.
        store_cv_results: must be False.

    Attributes:
        coef_, intercept_: as for `Ridge`.
        alpha_: the chosen penalty; (m,) if each of several outputs has its own.
        best_score_: its score, in the same shape.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any) -> Self:
        """Choose alpha, and fit all rows with it. The weights count in the scores too; `params` go to the splitter."""
        data = self._accept(X, y, sample_weight)
        alphas = check_penalties(self.alphas, "alphas")
        self._check_options(alphas, params)
        if len(data.x) == 1:
            raise ValueError("X has only 1 sample, which leaves none to hold out.")
        splits = None if self.cv is None else list(check_cv(self.cv).split(data.x, y, **params))
        with jax.enable_x64(True):
            search = self._search_by_errors if self.scoring in _SCORINGS else self._search_by_scorer
            result, alpha, score = search(data, alphas, splits)
            self._keep(result, data)
        self.alpha_, self.best_score_ = alpha, score
        return self

    def _check_options(self, alphas: np.ndarray, params: dict[str, Any]) -> None:
        if self.store_cv_results:
            raise self._unsupported("store_cv_results", "it never holds the errors of single rows")
        if self.scoring not in _SCORINGS and (self.cv is None or self.alpha_per_target):
            raise self._unsupported("scoring", f"with cv=None or alpha_per_target, it must be one of {_SCORINGS}")
        if self.cv is None and not alphas.all():
            raise ValueError(f"alphas must be > 0 for leave-one-out, but is {self.alphas!r}.")
        if self.cv is None and params:
            raise ValueError(f"fit got {sorted(params)} for the splitter, but cv is None.")

    def _search_by_errors(self, data: Data, alphas: np.ndarray, splits: Any) -> tuple[Fit, Any, Any]:
        x, y, weights, _ = data
        per_output = self.alpha_per_target and y.shape[1] > 1
        options = {"fit_intercept": self.fit_intercept, "weights": weights}
        result = fit_ridge_cv(x, y, alphas, folds="loo" if splits is None else splits, per_output=per_output, **options)
        self._require_valid(result, data)

        if splits is not None:
            folds = zip(np.asarray(result.fold_errors, float), splits, strict=True)
            scores = np.mean([_score(self.scoring or "r2", errors, data, test) for errors, (_, test) in folds], axis=0)
        else:
            scores = _score(self.scoring, np.asarray(result.cv_errors, float), data, slice(None))
        scores = scores if per_output else scores.mean(1)
        alpha = alphas[scores.argmax(0)]
        # `fit_ridge_cv` went by the total error, and a score that weighs folds or outputs otherwise may disagree.
        agrees = (np.asarray(result.ridge) == alpha.astype(x.dtype)).all()
        return result if agrees else fit(x, y, ridge=alpha, **options), alpha, scores.max(0)

    def _search_by_scorer(self, data: Data, alphas: np.ndarray, splits: Any) -> tuple[Fit, Any, Any]:
        ridge = Ridge(fit_intercept=self.fit_intercept)
        search = GridSearchCV(ridge, {"alpha": alphas}, scoring=self.scoring, cv=splits, error_score="raise")
        weights = {} if data.weights is None else {"sample_weight": data.weights}
        search.fit(data.x, data.y[:, 0] if data.flat else data.y, **weights)
        return search.best_estimator_._fit, search.best_estimator_.alpha, search.best_score_


def _score(scoring: str | None, errors: np.ndarray, data: Data, test: Any) -> np.ndarray:
    """scikit-learn's score (alphas, m), from the weighted squared errors (alphas, m) on the rows `test`."""
    y = data.y[test]
    if scoring is None:
        return -errors / len(y)  # without a scorer it divides by the number of rows, not by their weight
    weights = np.ones(len(y)) if data.weights is None else data.weights[test].astype(float)
    if not weights.any():
        raise ValueError("A fold of cv holds out only rows of weight zero, so it has no score.")
    if scoring != "r2":
        mean_square = errors / weights.sum()
        return -mean_square if scoring == "neg_mean_squared_error" else -np.sqrt(mean_square)
    if len(y) < 2:
        raise ValueError("A fold of cv holds out a single row, which has no R²; for leave-one-out use cv=None.")
    spread = weights @ (y - np.average(y, axis=0, weights=weights)) ** 2
    # A constant output scores 1 if it is predicted exactly, and otherwise 0.
    return 1 - np.divide(errors, spread, out=np.sign(errors), where=spread > 0)
