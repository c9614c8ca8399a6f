"""The estimator that chooses its penalty."""

import inspect
import numbers
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn import get_config, linear_model
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.validation import _check_method_params

from jaxmlr import Fit, fit_ridge_cv
from jaxmlr.sklearn._base import Estimator, Training
from jaxmlr.sklearn._linear import Ridge, check_penalties

# The scores that follow from the squared errors, which is all that `fit_ridge_cv` reports; and the powers of y's unit
# and of the weights' unit in each.
_UNITS = {None: (2, 1), "r2": (0, 0), "neg_mean_squared_error": (2, 0), "neg_root_mean_squared_error": (1, 0)}
_SCORINGS = tuple(_UNITS)

# With y and the weights within this power of two of one, even squared rounding errors are in float32's range.
_SAFE_EXPONENT = 24

_Folds = Iterator[tuple[np.ndarray, np.ndarray]]
_Metadata = dict[str, object]


class _Choice(NamedTuple):
    """The best alpha, its score, and the fit with it if the search has already made that."""

    alpha: np.ndarray
    score: np.ndarray
    fit: Fit | None = None


class RidgeCV(Estimator, linear_model.RidgeCV):
    """`Ridge` with the alpha that scores best on held-out samples, by `jaxmlr.fit_ridge_cv`.

    Each row a_k of `coef_` minimises Σ_i w_i (⟨a_k, x_i⟩ + b_k - y_ik)² + alpha_ |a_k|² over all the samples.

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
        coef_, intercept_, n_features_in_, feature_names_in_: as for `Ridge`.
        alpha_: the chosen penalty; (m,) if each of several outputs has its own.
        best_score_: its score, in the same shape.

    Raises:
        ValueError: as `Ridge` does, for an alpha of zero with leave-one-out, and for a fold that has no score.
        TypeError: for sparse X.

    Example:
        >>> from jaxmlr.sklearn import RidgeCV
        >>> model = RidgeCV(alphas=[0.01, 1, 100]).fit([[0], [1], [2], [3]], [1.1, 2.9, 5.1, 6.9])
        >>> print(model.alpha_, model.coef_.round(2))
        0.01 [1.96]
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: object) -> Self:
        """Choose alpha, and fit all the samples with it.

        Args:
            X, y, sample_weight: as for `Ridge.fit`. The weights count in the scores too.
            params: for the splitter. With scikit-learn's metadata routing on, the scorer and the splitter each get
                what they request.

        Returns:
            The estimator.

        Example:
            >>> from jaxmlr.sklearn import RidgeCV
            >>> float(RidgeCV([0.01, 100]).fit([[0], [1], [2], [3]], [1, -1, -1, 1]).alpha_)
            100.0
        """
        with self._fitting():
            data = self._accept(X, y, sample_weight)
            self._require_weight(data)
            alphas = check_penalties(self.alphas, "alphas")
            self._check_options(alphas)
            if len(data.x) == 1:
                raise ValueError("X has only 1 sample, which leaves none to hold out.")
            X, y = indexable(X, y)
            for_splitter, for_scorer = self._route(data.weights, params)
            folds = self._folds(X, y, data.weights, for_splitter)
            if self.scoring in _SCORINGS:
                self.alpha_, self.best_score_, result = self._search_by_errors(data, alphas, folds)
            else:
                self.alpha_, self.best_score_, result = self._search_by_scorer(X, y, data, alphas, folds, for_scorer)
            if result is None:
                result = data.fit(self.fit_intercept, self.alpha_)
            self._keep(result, data)
        return self

    def _check_options(self, alphas: np.ndarray) -> None:
        if self.store_cv_results:
            raise self._unsupported("store_cv_results", "it never holds the errors of single samples")
        if self.scoring not in _SCORINGS and (self.cv is None or self.alpha_per_target):
            raise self._unsupported("scoring", f"with cv=None or alpha_per_target, it must be one of {_SCORINGS}")
        if self.cv is None and not alphas.all():
            raise ValueError(f"alphas must be > 0 for leave-one-out, but is {self.alphas!r}.")

    def _route(self, weights: np.ndarray | None, params: _Metadata) -> tuple[_Metadata, _Metadata]:
        """The metadata for the splitter, and for the scorer."""
        weighted: _Metadata = {} if weights is None else {"sample_weight": weights}
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **params, **weighted)
            return routed.splitter.split, routed.scorer.score
        if self.cv is None and params:
            raise ValueError(f"fit got {sorted(params)} for the splitter, but cv is None.")
        if weighted and self.scoring not in _SCORINGS and not _takes_weights(check_scoring(self, self.scoring)):
            message = f"The scoring {self.scoring} does not support sample_weight, so the scores are unweighted."
            warnings.warn(message, stacklevel=3)
            return params, {}
        return params, weighted

    def _folds(self, X: ArrayLike, y: ArrayLike, weights: np.ndarray | None, metadata: _Metadata) -> _Folds:
        """The (train, test) pairs one at a time, since together they take the memory of folds × samples."""
        is_splitter = isinstance(self.cv, numbers.Integral) or hasattr(self.cv, "split")
        test = None
        for train, test in check_cv(self.cv).split(X, y, **metadata) if is_splitter else self.cv:
            if weights is not None and not (weights[train].any() and weights[test].any()):
                raise ValueError("A fold of cv trains on or holds out only samples of weight zero, so it has no score.")
            yield train, test
        if test is None:
            raise ValueError("cv gave no folds; an iterator serves only one fit.")

    def _search_by_errors(self, data: Training, alphas: np.ndarray, folds: _Folds) -> _Choice:
        scoring = self.scoring or (None if self.cv is None else "r2")
        per_output = self.alpha_per_target and data.y.shape[1] > 1
        scaled, y_exponents, weight_exponent = _near_one(data)
        divisors = [_divisor(scoring, scaled, slice(None))] if self.cv is None else []

        def measured_folds() -> _Folds:
            for train, test in folds:
                divisors.append(_divisor(scoring, scaled, test))
                yield train, test

        result = fit_ridge_cv(
            scaled.table,
            scaled.y,
            np.ldexp(alphas, -weight_exponent),
            folds="loo" if self.cv is None else measured_folds(),
            fit_intercept=self.fit_intercept,
            weights=scaled.weights,
            per_output=per_output,
        )
        errors = np.asarray([result.cv_errors] if self.cv is None else result.fold_errors, float)
        if not np.isfinite(errors).all():
            self._refuse(data)
        scores = _scores(scoring, errors, np.array(divisors)[:, None]).mean(0)

        y_power, weight_power = _UNITS[scoring]
        exponents = y_power * y_exponents + weight_power * weight_exponent
        if not per_output:  # average in the largest output's units, where nothing overflows
            scores, exponents = np.ldexp(scores, exponents - exponents.max()).mean(1), exponents.max()
        alpha = alphas[scores.argmax(0)]
        with np.errstate(over="ignore"):  # the choice stands even if float64 cannot hold its score
            score = np.ldexp(scores.max(0), exponents)
        # `fit_ridge_cv` went by the total error, and a score that weighs folds or outputs otherwise may disagree.
        agrees = np.allclose(np.asarray(result.ridge), alpha, rtol=np.finfo(data.y.dtype).eps, atol=0)
        return _Choice(alpha, score, result if agrees and scaled is data else None)

    def _search_by_scorer(
        self, X: ArrayLike, y: ArrayLike, data: Training, alphas: np.ndarray, folds: _Folds, metadata: _Metadata
    ) -> _Choice:
        scorer = check_scoring(self, self.scoring)
        scored = (X, y)
        if _near_one(data)[0] is not data:  # scorers compute in the data's type, and float32 could not square this y
            scored = _widened(X), _widened(y)
        scores = []
        for train, test in folds:
            weights = None if data.weights is None else data.weights[train]
            training = _safe_indexing(X, train), _safe_indexing(y, train), weights
            held_out = [_safe_indexing(values, test) for values in scored]
            params = _check_method_params(X, metadata, test)
            models = (Ridge(alpha, fit_intercept=self.fit_intercept).fit(*training) for alpha in alphas)
            scores.append([scorer(model, *held_out, **params) for model in models])
        means = np.mean(scores, axis=0)
        if np.isnan(means).all():
            raise ValueError(f"The scoring {self.scoring} gave NaN for every alpha.")
        return _Choice(alphas[np.nanargmax(means)], np.nanmax(means))


def _takes_weights(scorer: Callable[..., float]) -> bool:
    """As scikit-learn's searches decide it when metadata routing is off."""
    return "sample_weight" in inspect.signature(getattr(scorer, "_score_func", scorer)).parameters


def _widened(values: ArrayLike) -> ArrayLike:
    """`values` in float64, and still a frame if it was one."""
    return values.astype(float) if hasattr(values, "astype") else np.asarray(values, float)


def _near_one(data: Training) -> tuple[Training, np.ndarray, int]:
    """The data with each output and the weights divided by a power of two, if they need it; and those powers."""
    y = data.y if data.weights is None else np.where(data.weights[:, None] > 0, data.y, 0)
    sizes = np.maximum(y.max(0), -y.min(0))
    y_exponents = np.frexp(np.where(sizes > 0, sizes, sizes.max()))[1]  # an output of zeros has no unit of its own
    weight_exponent = 0 if data.weights is None else int(np.frexp(data.weights.max())[1])
    if max(np.abs(y_exponents).max(), abs(weight_exponent)) <= _SAFE_EXPONENT:
        return data, np.zeros_like(y_exponents), 0
    weights = None if data.weights is None else np.ldexp(data.weights, -weight_exponent)
    return data._replace(y=np.ldexp(y, -y_exponents), weights=weights), y_exponents, weight_exponent


def _divisor(scoring: str | None, data: Training, test: np.ndarray | slice) -> np.ndarray:
    """What scikit-learn's score divides the weighted squared errors on the samples `test` by: (m,) or (1,)."""
    y = data.y[test]
    if scoring is None:
        return np.array([len(y)])  # without a scorer it is the number of samples, not their weight
    weights = np.ones(len(y)) if data.weights is None else data.weights[test]
    if scoring != "r2":
        return weights.sum(keepdims=True)
    if len(y) < 2:
        raise ValueError("A fold of cv holds out a single sample, which has no R²; for leave-one-out use cv=None.")
    y, weights = y[weights > 0].astype(float), weights[weights > 0]
    with np.errstate(invalid="ignore"):  # infinity in y is reported after the fit
        y -= y[0].copy()  # so that a constant output's spread is zero, not the rounding of its mean
        return weights @ (y - np.average(y, axis=0, weights=weights)) ** 2


def _scores(scoring: str | None, errors: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    """scikit-learn's scores (folds, alphas, m), from the weighted squared errors of that shape."""
    if scoring == "r2":  # a constant output scores 1 if it is predicted exactly, and otherwise 0
        return 1 - np.divide(errors, divisors, out=np.sign(errors), where=divisors > 0)
    return -np.sqrt(errors / divisors) if scoring == "neg_root_mean_squared_error" else -errors / divisors
