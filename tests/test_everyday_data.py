"""Whole jobs on everyday designs, whose singular values fade with no gap."""

import jax
import numpy as np
import pytest
from laws.law_designs import Problem
from laws.law_judge import Judge, assert_minimises
from laws.ways import WAYS
from reference import aligned, assert_close, lstsq, problem
from scipy.spatial.distance import cdist
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import PolynomialFeatures

import jaxmlr
from jaxmlr import Status
from jaxmlr.sklearn import LinearRegression, Ridge


def squared_error(predictions, y):
    return ((np.asarray(predictions, float) - y) ** 2).sum(0)


def lapack_error(x, y, cut):
    """In float64, with an intercept, on standardised columns without the directions below `cut`."""
    u, v = x - x.mean(0, dtype=float), y - y.mean(dtype=float)
    u /= np.linalg.norm(u, axis=0)
    basis, values, _ = np.linalg.svd(u, full_matrices=False)
    basis = basis[:, values > cut]
    return squared_error(basis @ (basis.T @ v), v)


def diabetes_features(kind):
    """65 columns of either kind, so that all share one program."""
    x, y = load_diabetes(return_X_y=True, scaled=False)
    standard = (x - x.mean(0)) / x.std(0)
    if kind == "quadratic":
        return PolynomialFeatures(2, include_bias=False).fit_transform(x), y
    if kind == "degree ten":
        return PolynomialFeatures(10, include_bias=False).fit_transform(x[:, [2, 3]]), y
    inputs, width = (standard, 6) if kind == "radial" else (standard[:, [2, 8]], 3)
    return np.exp(-cdist(inputs, inputs[:65], "sqeuclidean") / (2 * width**2)), y


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", ["quadratic", "degree ten", "radial", "radial in two inputs"])
def test_diabetes_reaches_lapacks_error(kind, dtype, x64):
    x, y = (a.astype(dtype) for a in diabetes_features(kind))
    # The cut stands well above the least direction that this precision keeps.
    limit = 1.001 * lapack_error(x, y, 1e-5 if dtype == np.float32 else 1e-11)
    result = jaxmlr.fit(x, y[:, None], fit_intercept=True)
    achieved = squared_error(result.predict(x)[:, 0], y)
    assert achieved <= limit
    assert float(result.total_error) == pytest.approx(achieved, rel=0.03)
    for estimator in (LinearRegression(), Ridge(0.0)):
        assert squared_error(estimator.fit(x, y).predict(x), y) <= limit


def curve():
    t = np.linspace(0, 1, 442)
    return t, np.cos(9 * t) + 0.05 * np.random.default_rng(0).normal(size=442)


def smooth_series(t):
    return np.cos(9 * t) + 1 / (1 + 4 * t**2)


CURVES = {
    "powers": lambda t: t[:, None] ** np.arange(1, 66),
    "bumps": lambda t: np.exp(-(((t[:, None] - np.linspace(0, 1, 65)) / 0.15) ** 2)),
    "lags": lambda t: smooth_series(t[:, None] - np.arange(1, 66) / 442),
}


@pytest.mark.parametrize("way", [way for way in WAYS if way.id in ("fit-float32", "fit-float64")], ids=lambda w: w.id)
@pytest.mark.parametrize("basis", CURVES)
def test_a_rich_basis_fits_a_curve_to_its_noise(basis, way, x64):
    t, y = curve()
    x, y = CURVES[basis](t).astype(way.dtype), y[:, None].astype(way.dtype)
    result = jaxmlr.fit(x, y, fit_intercept=True)
    predictions = np.asarray(result.predict(x), float)
    assert_minimises(Judge(way, Problem(x, y, True)), np.asarray(result.coef, float), predictions)
    np.testing.assert_allclose(result.row_errors, squared_error(predictions, y), rtol=0.03)
    assert result.r2 > 0.9 and LinearRegression().fit(x, y).score(x, y) > 0.9


def test_float64_with_x64_off_keeps_only_what_float32_coefficients_can_hold():
    years = np.linspace(1980, 2025, 46)
    x, y = years[:, None] ** np.arange(1, 7), np.sqrt(years - 1970)
    result = jaxmlr.fit(x, y, fit_intercept=True)
    achieved = squared_error(result.predict(x), y)
    assert result.status == Status.RANK_DEFICIENT and 2 <= result.rank < 6
    assert achieved <= 1.03 * lapack_error(x, y, 1e-4)
    assert float(result.total_error) == pytest.approx(achieved, rel=0.03)


def test_each_output_gets_what_its_ridge_would_give_alone():
    x, y = problem(61, 5, 3)
    x[:, 4] = x[:, 0] + np.float32(3e-7) * x[:, 4]
    ridges = np.float32([1e-8, 0, 1])
    together = jaxmlr.fit(x, y, ridge=ridges)
    assert together.status.tolist() == [Status.OK, Status.RANK_DEFICIENT, Status.OK]
    for k, ridge in enumerate(ridges):
        assert_close(together.coef[k], jaxmlr.fit(x, y, ridge=ridge).coef[k], 1e-4)
    assert_close(together.coef[::2], lstsq(x, y[:, ::2], ridge=ridges[::2].astype(float))[0], 1e-4)


def test_an_intercept_out_of_range_is_invalid():
    steps = np.arange(46.0)
    result = jaxmlr.fit((1e9 + steps)[:, None], 1e33 * steps, fit_intercept=True)
    assert result.status == Status.INVALID_INPUT and np.isnan(result.coef).all() and np.isnan(result.intercept)


def test_a_permutation_test_may_shuffle_one_array_in_place():
    x, y = problem(20_000, 30, 1, noise=5)
    y, random, results, orders = aligned(y), np.random.default_rng(0), [], []
    for _ in range(12):
        y[:] = y[random.permutation(len(y))]
        orders.append(y.copy())
        results.append(jaxmlr.fit(x, y))
    got = np.concatenate(jax.device_get([result.coef for result in results]))
    assert_close(got, np.linalg.lstsq(x.astype(float), np.hstack(orders))[0].T)
