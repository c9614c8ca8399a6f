"""What the estimators share: checking the data, keeping a Fit, and predicting from it."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, assert_all_finite, check_array, check_consistent_length
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxmlr import Fit, Status, fit
from jaxmlr._inputs.frames import Table, single_columns

# Looking for NaN takes a pass over the data, so it waits until a result shows that there is one.
_FLOATS = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}

# A y this many times its own range away from zero keeps 14 of float32's 24 bits for its variation.
_LARGEST_OFFSET = 2.0**10
_SINGLE_RANGE = 1e18  # float32 holds the square of this, and of its inverse


class Training(NamedTuple):
    """x (d, n), y (d, m) and float64 weights (d,) or None; whether y came without its m axis; and see `Table`."""

    x: np.ndarray
    y: np.ndarray
    weights: np.ndarray | None
    one_output: bool
    mixed_precision: tuple[bool, ...] | None

    @property
    def table(self) -> Any:
        """x, with what its conversion to one type would hide."""
        return Table(self.x, None, self.mixed_precision)

    def fit(self, fit_intercept: bool, ridge: float | np.ndarray) -> Fit:
        return fit(self.table, self.y, fit_intercept=fit_intercept, weights=self.weights, ridge=ridge)

    @property
    def is_weightless(self) -> bool:
        return self.weights is not None and not self.weights.any()


class Estimator(BaseEstimator):
    """A linear model whose state is a Fit with NumPy leaves."""

    _flattens_one_column = True  # scikit-learn's ridge models do this to coef_ and predictions, but not to intercept_

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The model's outputs A x + b, from `coef_` and `intercept_` as they are now.

        Args:
            X: (k, n) inputs, with the columns that were fitted.

        Returns:
            (k, m), or (k,) for a single output.

        Example:
            >>> from jaxmlr.sklearn import LinearRegression
            >>> LinearRegression().fit([[0], [1]], [1, 3]).predict([[10]]).round(3).tolist()
            [21.0]
        """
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

    @contextlib.contextmanager
    def _fitting(self) -> Iterator[None]:
        """Allow float64, and put every attribute back if the fit fails or is interrupted."""
        before = dict(vars(self))
        try:
            with jax.enable_x64(True):
                yield
        except BaseException:
            self.__dict__ = before
            raise

    def _accept(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, reset: bool = True) -> Training:
        """Plain arrays, so that samples pair up by position, as in scikit-learn, whatever their pandas indexes."""
        self._validate_params()
        checks = (_FLOATS, {**_FLOATS, "ensure_2d": False})
        x, outputs = validate_data(self, X, y, reset=reset, validate_separately=checks)
        check_consistent_length(x, outputs)
        one_output, outputs = outputs.ndim == 1, outputs.reshape(len(x), -1)
        weights = None if sample_weight is None else _check_weights(sample_weight, len(x))
        if weights is not None:
            self._require_finite(X=x[weights == 0], y=outputs[weights == 0])  # the fit never looks at these samples
        single = x.dtype == np.float32 and (outputs.dtype == np.float32 or _survives_float32(outputs, weights))
        outputs = outputs.astype(np.float32 if single else np.float64, copy=False)
        return Training(
            x, outputs, weights, one_output, single_columns(X, x.shape[1]) if x.dtype == np.float64 else None
        )

    def _keep(self, fit: Fit, data: Training) -> None:
        """Publish `fit` as the model, or raise if the data were invalid."""
        fit = jax.tree.map(np.array, fit)
        finite = np.isfinite(fit.coef).all() and np.isfinite(fit.intercept).all()
        if not finite or (fit.status == Status.INVALID_INPUT).any():
            self._refuse(data)
        self._fit = fit
        one_row = data.one_output or (self._flattens_one_column and len(fit.coef) == 1)
        self.coef_ = (fit.coef[0] if one_row else fit.coef).copy()
        self.intercept_ = (fit.intercept[0] if data.one_output else fit.intercept.copy()) if self.fit_intercept else 0.0

    def _is_as_fitted(self) -> bool:
        """Whether coef_ and intercept_ are still those of the Fit, which predicts with more digits than they hold."""
        return (
            hasattr(self, "_fit")
            and np.array_equal(np.atleast_2d(self.coef_), self._fit.coef)
            and bool(np.all(self.intercept_ == self._fit.intercept))
        )

    def _refuse(self, data: Training) -> NoReturn:
        """Say why a result is not finite."""
        self._require_finite(X=data.x, y=data.y)
        raise ValueError(f"The fit overflows {data.y.dtype}; rescale X, y or sample_weight.")

    def _require_weight(self, data: Training) -> None:
        if data.is_weightless:
            raise ValueError("sample_weight is zero for every sample, which leaves none to fit.")

    def _require_finite(self, **arrays: np.ndarray) -> None:
        for name, values in arrays.items():
            assert_all_finite(values, estimator_name=type(self).__name__, input_name=name)

    def _unsupported(self, option: str, why: str) -> ValueError:
        name = type(self).__name__
        return ValueError(
            f"jaxmlr's {name} does not support {option}={getattr(self, option)!r}: {why}. "
            f"For that, use sklearn.linear_model.{name}."
        )


def _check_weights(values: ArrayLike, d: int) -> np.ndarray:
    """`values` as (d,) float64, since float32 would turn small weights into zeros."""
    values = np.full(d, values) if isinstance(values, numbers.Real) else values
    weights = check_array(
        values, dtype=np.float64, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight"
    )
    if weights.shape != (d,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but must be {(d,)} or a scalar.")
    return weights


def _survives_float32(y: np.ndarray, weights: np.ndarray | None) -> bool:
    """Whether float32 can hold the variation of every output, and so the predictions too."""
    size = np.abs(y).max(0)
    if not ((size == 0) | ((size > 1 / _SINGLE_RANGE) & (size < _SINGLE_RANGE))).all():
        return False
    counted = y if weights is None else y[weights > 0]
    return not len(counted) or bool((size <= _LARGEST_OFFSET * np.ptp(counted, axis=0)).all())
