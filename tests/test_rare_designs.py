"""Designs that break a law only in rare draws, or only at a size that the table of ways leaves out."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
from laws import test_laws_of_derivatives as derivatives
from laws import test_laws_of_the_minimum as minimum
from laws.law_designs import Problem, Recipe
from laws.law_judge import Judge
from laws.ways import WAYS
from reference import lstsq

import jaxmlr

pytestmark = pytest.mark.slow

ACCURATE = minimum.test_law_3_ok_means_accurate.law
DERIVATIVE = derivatives.test_law_6_the_derivative_in_y_is_the_fit_of_the_change.law
RIDGE = "weights and ridge"
CASES = {
    "weak directions": (
        ACCURATE,
        "streamed-float64",
        None,
        ("radial_bumps", "outliers", RIDGE, 260256),
    ),
    "a pedestal without an intercept": (ACCURATE, "streamed-float64", None, ("correlated", None, "plain", 60000)),
    "long runs of residuals": (ACCURATE, "fit-float64", (20_000, 20), ("lags", "outliers", RIDGE, 248127)),
    "longer runs": (ACCURATE, "fit-float64", (220_000, 20), ("random_features", "offsets", "plain", 936442)),
    "empty levels beside a tie": (ACCURATE, "many_outputs-float64", None, ("dummies", None, RIDGE, 844926)),
    "nearly deficient": (
        ACCURATE,
        "many_outputs-float64",
        None,
        ("correlated", None, "intercept", 489604),
    ),
    "loose beside close": (
        ACCURATE,
        "many_outputs-float32",
        None,
        ("correlated", "offsets", "plain", 495439),
    ),
    "wide data in uneven units": (DERIVATIVE, "wide-float32", None, ("lags", "units", "plain", 513222)),
    "wide powers": (DERIVATIVE, "wide-float32", None, ("unit_polynomial", None, "plain", 0)),
}


def way_named(name):
    return next(way for way in WAYS if way.id == name)


@pytest.mark.parametrize(("law", "name", "shape", "recipe"), CASES.values(), ids=list(CASES))
def test_the_law_holds(law, name, shape, recipe):
    way = way_named(name)
    with jax.enable_x64(way.x64):
        law(dataclasses.replace(way, shape=shape or way.shape), Recipe(*recipe))


@pytest.mark.parametrize("ridge", [1e-3, 1])
def test_wide_smooth_features_under_a_ridge_keep_their_digits(ridge, x64):
    t = np.linspace(0, 1, 20)[:, None]
    x, y = np.exp(-(((t - np.linspace(0, 1, 24)[None]) / 0.3) ** 2)), np.sin(7 * t)
    want = np.linalg.solve(x.T @ x + ridge * np.eye(24), x.T @ y).T
    np.testing.assert_allclose(jaxmlr.fit(x, y, ridge=ridge).coef, want, atol=1e-9)


def test_a_summary_of_few_timestamps_and_their_interactions_reaches_the_least_error():
    random = np.random.default_rng(2)
    milliseconds, groups = 1.7e12 + 3.6e6 * np.arange(20)[:, None], np.eye(3)[random.integers(0, 3, 20)]
    x = np.c_[milliseconds, groups, groups * milliseconds, random.normal(size=(20, 17))].astype(np.float32)
    y = (x[:, -1:] + random.normal(size=(20, 1))).astype(np.float32)
    judge = Judge(way_named("merged-float32"), Problem(x, y, True, ridge=1e-3))
    coef = np.asarray(jaxmlr.summarize(x, y).fit(fit_intercept=True, ridge=1e-3).coef)
    assert judge.objective(coef) <= 1.01 * judge.objective(judge.exact_fit())


@pytest.mark.parametrize("twist", ["nothing", "a repeated sample", "a weight of zero"])
def test_wide_gradients_under_a_light_ridge_keep_their_digits(twist):
    random = np.random.default_rng(0)
    x, x_new, x_step = (100 * random.normal(size=(3, 20, 60))).astype(np.float32)
    y, weights, weights_step = random.uniform(0.5, 2, (3, 20)).astype(np.float32)
    if twist == "a repeated sample":
        x[1], y[1], x_step[1] = x[0], y[0], x_step[0]
    if twist == "a weight of zero":
        weights[2] = weights_step[2] = 0
    kept = (weights > 0) & ((np.arange(20) != 1) | (twist != "a repeated sample"))

    def by_the_dual(x, weights, ridge):
        weights = (weights + (np.arange(20) == 0) * weights[~kept].sum())[kept]
        x_mean, y_mean = (weights @ a[kept] / weights.sum() for a in (x, y))
        u = x[kept] - x_mean
        dual = np.linalg.solve(u @ u.T + np.diag(ridge / weights) + 1e4, y[kept] - y_mean)
        return (((x_new - x_mean) @ (dual @ u) + y_mean) ** 2).sum()

    def loss(x, weights, ridge):
        return (jaxmlr.fit(x, y, weights=weights, ridge=ridge, fit_intercept=True).predict(x_new) ** 2).sum()

    point, steps = (x, weights, np.float32(0.01)), (x_step, weights_step, np.float32(1))
    for at, gradient in enumerate(jax.grad(loss, (0, 1, 2))(*point)):
        moved = [a.astype(float) + 1e-30j * steps[k].astype(float) * (k == at) for k, a in enumerate(point)]
        np.testing.assert_allclose(np.vdot(gradient, steps[at]), by_the_dual(*moved).imag / 1e-30, rtol=1e-3)


@pytest.mark.parametrize(("level", "spread"), [(1e4, 3e3), (1e5, 3e4), (1e6, 1e5)])
def test_a_rounded_total_does_not_spoil_a_close_fit(level, spread):
    random = np.random.default_rng(0)
    amount, fee = random.normal(level, spread, 400).round(2), random.exponential(1, 400).round(2)
    x, y = np.c_[amount, fee, amount + fee].astype(np.float32), random.normal(fee, 1e-3).astype(np.float32)[:, None]
    result = jaxmlr.fit(x, y, fit_intercept=True)
    assert result.total_error <= 1.03 * lstsq(x[:, :2], y, fit_intercept=True)[2]


def test_the_intercept_makes_up_for_rounded_coefficients_whose_offsets_cancel():
    random = np.random.default_rng(0)
    start, duration = random.normal(1.7e9, 1e5, 400).round(), random.exponential(60, 400).round()
    x, y = np.c_[start, duration, start + duration], random.normal(duration / 60, 0.01)[:, None]
    result = jaxmlr.fit(x, y, fit_intercept=True)
    achieved = ((x @ np.asarray(result.coef, float).T + np.asarray(result.intercept) - y) ** 2).sum()
    np.testing.assert_allclose([achieved, result.total_error], lstsq(x[:, :2], y, fit_intercept=True)[2][0], rtol=0.01)


@pytest.mark.parametrize("fit", [jaxmlr.fit, jax.jit(jaxmlr.fit, static_argnames="fit_intercept")])
@pytest.mark.parametrize("weights", [None, np.ones(50_000)])
def test_padding_at_both_ends_costs_no_digits(fit, weights, x64):
    random = np.random.default_rng(0)
    x = random.normal(size=(50_000, 3))
    y = random.normal(x @ [[1], [2], [3]], 0.01)
    x[[0, -1]] = -999_999
    judge = Judge(way_named("fit-float64"), Problem(x, y, True))
    exact, coef = judge.exact_fit(), np.asarray(fit(x, y, fit_intercept=True, weights=weights).coef)
    assert judge.distance(coef, exact) <= 4 * judge.qr_distance(exact)


@pytest.mark.parametrize("name", ["fit", "infer", "merged", "streamed", "descent", "one_candidate", "estimators"])
@pytest.mark.parametrize("precision", ["float32", "float64_x64_off"])
@pytest.mark.parametrize("outlier", [1e6, -1e9])
def test_an_outlier_costs_ordinary_predictions_no_digits(name, precision, outlier):
    random, way = np.random.default_rng(0), way_named(f"{name}-{precision}")
    x = random.normal(size=way.shape).astype(way.dtype)
    x[3, 0] = outlier
    y = random.normal(x[:, :3], 0.01).astype(way.dtype)
    model = way.solve(Problem(x, y, True))
    want = x[4:] @ model.coef.T + model.intercept
    np.testing.assert_allclose(model.predictions[4:], want, atol=1e-5)
    np.testing.assert_allclose(want, y[4:], atol=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_frequent_sentinels_cost_ordinary_predictions_no_digits(seed):
    random = np.random.default_rng(seed)
    x, is_missing = random.standard_normal((160, 20), np.float32), random.random(160) < 0.35
    x[is_missing, 0] = 999_999
    result = jaxmlr.fit(x, 3 * x[:, :3] + 16, fit_intercept=True)
    want = x[~is_missing] @ np.asarray(result.coef, float).T + np.asarray(result.intercept)[None]
    np.testing.assert_allclose(result.predict(x[~is_missing]), want, atol=1e-5)


def test_tiny_half_precision_weights_still_hide_their_zeros():
    x, weights = np.random.default_rng(0).standard_normal((160, 20), np.float32), np.zeros(160, np.float16)
    weights[::4] = 1e-7
    y, x[weights == 0] = x.sum(1), 1e9
    np.testing.assert_allclose(jaxmlr.fit(x, y, weights=weights, fit_intercept=True).coef, 1, rtol=1e-5)


def test_a_missing_timestamp_costs_the_others_no_digits():
    seconds = 1.7e9 + np.arange(200.0)[:, None]
    seconds[7] = 0
    y = (seconds - 1.7e9) / 3
    np.testing.assert_allclose(jaxmlr.fit(seconds, y, fit_intercept=True).predict(seconds[8:]), y[8:], atol=1e-4)


@pytest.mark.parametrize("shape", [(30, 100), (200, 10)])
@pytest.mark.parametrize("condition", [1, 100])
def test_descent_knows_an_exact_fit(shape, condition, x64):
    for seed in range(10):
        random, n = np.random.default_rng(seed), shape[1]
        x = random.normal(size=shape) * np.geomspace(1, condition, n) @ np.linalg.qr(random.normal(size=(n, n)))[0]
        y = x @ random.normal(size=(n, 1))
        result = jaxmlr.fit_descent(x, y)
        assert result.status == (jaxmlr.Status.RANK_DEFICIENT if n > len(x) else jaxmlr.Status.OK)
        np.testing.assert_allclose(result.coef, np.linalg.lstsq(x, y)[0].T, atol=1e-11)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_tied_dummies_under_a_light_ridge_have_their_derivatives(is_sharded):
    random, d, ridge = np.random.default_rng(0), 30_000, 1e-3
    x = np.c_[np.eye(3)[random.integers(0, 3, d)], random.normal(size=d)].astype(np.float32)
    y = random.standard_normal(d, np.float32)
    u, s, vh = np.linalg.svd(x - x.mean(0, dtype=float), full_matrices=False)
    want = u[:, :3] @ (s / (s**2 + ridge) * vh[:, 0])[:3]
    if is_sharded:
        x, y = jax.device_put((x, y), jax.NamedSharding(jax.make_mesh((4,), ("samples",)), jax.P("samples")))

    def first(y):
        return jaxmlr.fit(x, y, ridge=ridge, fit_intercept=True).coef[0]

    with jax.set_mesh(y.sharding.mesh) if is_sharded else contextlib.nullcontext():
        gradient, change = jax.grad(first)(y), jax.jvp(first, (y,), (y,))[1]
    np.testing.assert_allclose(gradient, want, atol=1e-5 * np.abs(want).max())
    np.testing.assert_allclose(change, want @ np.asarray(y), rtol=1e-4)
