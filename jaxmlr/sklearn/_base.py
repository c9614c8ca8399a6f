"""What the estimators share: checking the data, keeping a Fit, and predicting from it."""

from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, assert_all_finite, check_consistent_length
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

from jaxmlr import Fit, Status

# Looking for NaN takes a pass over the data, so it waits until a result shows that there is one.
_FLOATS = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}


class Data(NamedTuple):
    """x (d, n), y (d, m) and weights (d,) or None, of one type; and whether y came without its m axis."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    flat: bool


class Estimator(BaseEstimator):
    """A linear model whose state is a Fit with NumPy leaves."""

    _flattens_one_column = True  # scikit-learn's ridge models do this to coef_ and predictions, but not to intercept_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The outputs (k, m), or (k,) for a single one, for the inputs X (k, n)."""
        check_is_fitted(self)
        if not self._is_as_fitted():
            return super().predict(X)
        x = validate_data(self, X, reset=False, **_FLOATS)
        with jax.enable_x64(True):
            outputs = np.array(self._fit.predict(x))
        if not np.isfinite(outputs[:, 0]).all():
            self._require_finite(X=x)
        return outputs[:, 0] if np.ndim(self.coef_) == 1 else outputs

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.array_api_support = False
        return tags

    def _accept(self, X: Any, y: Any, sample_weight: Any, reset: bool = True) -> Data:
        self._validate_params()
        x, y = validate_data(self, X, y, reset=reset, validate_separately=(_FLOATS, {**_FLOATS, "ensure_2d": False}))
        check_consistent_length(x, y)
        weights = None
        if sample_weight is not None:
            weights = _check_sample_weight(sample_weight, x, dtype=x.dtype, ensure_non_negative=True)
            self._require_finite(X=x[weights == 0], y=y[weights == 0])  # the fit never looks at these rows
        return Data(x, y.astype(x.dtype, copy=False).reshape(len(y), -1), weights, y.ndim == 1)

    def _keep(self, fit: Fit, data: Data) -> None:
        """Publish `fit` as the model, or raise if the data were invalid."""
        fit = jax.tree.map(np.array, fit)
        self._require_valid(fit, data)
        self._fit = fit
        one_row = data.flat or (self._flattens_one_column and len(fit.coef) == 1)
        self.coef_ = (fit.coef[0] if one_row else fit.coef).copy()
        self.intercept_ = (fit.intercept[0] if data.flat else fit.intercept.copy()) if self.fit_intercept else 0.0

    def _is_as_fitted(self) -> bool:
        """Whether coef_ and intercept_ are still those of the Fit, which predicts with more digits than they hold."""
        return (
            hasattr(self, "_fit")
            and np.array_equal(np.atleast_2d(self.coef_), self._fit.coef)
            and bool(np.all(self.intercept_ == self._fit.intercept))
        )

    def _require_valid(self, fit: Fit, data: Data) -> None:
        if (np.asarray(fit.status) == Status.INVALID_INPUT).any():
            self._require_finite(X=data.x, y=data.y)
            raise ValueError(f"X, y or sample_weight is not finite, or too large to square in {data.x.dtype}.")

    def _require_finite(self, **arrays: np.ndarray) -> None:
        for name, values in arrays.items():
            assert_all_finite(values, estimator_name=type(self).__name__, input_name=name)

    def _unsupported(self, option: str, why: str) -> ValueError:
        name = type(self).__name__
        return ValueError(
            f"jaxmlr's {name} does not support {option}={getattr(self, option)!r}: {why}. "
            f"For that, use sklearn.linear_model.{name}."
        )
