import jax
import numpy as np
import pytest
from processors import this_processor
from reference import assert_close, assert_fits, exact, lstsq, problem
from sklearn.model_selection import KFold, LeaveOneOut, ShuffleSplit, TimeSeriesSplit

import jaxmlr
from jaxmlr import Status
from jaxmlr._backends import plan
from jaxmlr._jax.programs import ledger
from jaxmlr._ridge_cv.all_at_once import squared_predictions

RIDGES = np.array([1e-10, 1e-2, 1.0, 30.0, 1e20])


def brute_force(x, y, ridges, pairs, weights=None, fit_intercept=False):
    weights = np.ones(len(x)) if weights is None else weights
    errors = np.zeros((len(pairs), len(ridges), y.shape[1]))
    for (train, test), fold in zip(pairs, errors, strict=True):
        test = test[weights[test] > 0]
        for ridge, row in zip(ridges, fold, strict=True):
            options = {"weights": weights[train], "ridge": ridge, "fit_intercept": fit_intercept}
            coef, intercept, _ = lstsq(x[train], y[train], rcond=1e-18, **options)
            row[:] = weights[test] @ (x[test] @ coef.T + intercept - y[test]) ** 2
    return errors


def folds_and_pairs(name, d):
    labels = np.array(list("aabbbcccccd"))[np.arange(d) % 11]
    pairs = {
        "count": KFold(4).split(labels),
        "labels": [(np.flatnonzero(labels != k), np.flatnonzero(labels == k)) for k in "abcd"],
        "time series": TimeSeriesSplit(3).split(labels),
        "shuffled": ShuffleSplit(3, test_size=0.3, random_state=0).split(labels),
        "bootstrap": [(np.arange(d) // 2, np.arange(d // 2 + 1, d))],
        "loo": LeaveOneOut().split(labels),
    }[name]
    pairs = list(pairs)
    return {"count": 4, "labels": labels, "loo": "loo"}.get(name, iter(pairs)), pairs


@pytest.mark.slow
@pytest.mark.parametrize("name", ["count", "labels", "time series", "shuffled", "bootstrap", "loo"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((45, 6, 3), np.float32), ((22, 40, 3), np.float32), ((22, 14, 3), np.float64)]
)
def test_equals_refitting_by_brute_force(name, shape, dtype, x64):
    x, y = problem(*shape, noise=1, offset=3, dtype=dtype)
    weights = np.random.default_rng(0).random(len(x)) + 0.5
    weights[4], x[4], y[4] = 0, np.nan, np.nan
    folds, pairs = folds_and_pairs(name, len(x))
    result = jaxmlr.fit_ridge_cv(x, y, RIDGES, folds=folds, fit_intercept=True, weights=weights)
    want = brute_force(x, y, RIDGES, pairs, weights, True)
    tolerance = 2e-5 if dtype == np.float32 else 1e-8
    np.testing.assert_allclose(result.cv_errors, want.sum(0), rtol=tolerance)
    if name == "loo":
        assert result.fold_errors is None
    else:
        np.testing.assert_allclose(result.fold_errors, want, rtol=5 * tolerance)
    assert_close(np.log(result.ridge), np.log(RIDGES[want.sum(0).argmin(0)]))
    assert_fits(result, x, y, fit_intercept=True, weights=weights, ridge=np.asarray(result.ridge, float))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dtype"), [((61, 9, 5), "f4"), ((23, 41, 5), "f4"), ((61, 9, 5), "f8")])
def test_scoring_all_ridges_at_once_equals_refitting(shape, dtype, x64, monkeypatch):
    """The outputs that fit exactly and the designs with equal singular values must fall back to the residuals."""
    monkeypatch.setattr(plan, "scores_all_at_once", lambda *_: True)
    (x, y), (d, n, _) = problem(*shape, noise=1, offset=3, dtype=dtype), shape
    levels, pairs = np.eye(n, dtype=dtype)[np.arange(d) % n], list(KFold(4).split(x))
    ridges, tolerance = RIDGES[1:], 1e-4 if dtype == "f4" else 1e-8
    for design in (x, levels, np.c_[x[:, 1:], x[:, -1]], x * np.geomspace(0.01, 100, n, dtype=dtype)):
        for outputs in (y, design[:, :5]):
            got = jaxmlr.fit_ridge_cv(design, outputs, ridges, folds=4, fit_intercept=True).fold_errors
            want = brute_force(design, outputs, ridges, pairs, None, True)
            rounding = 100 * np.finfo(dtype).eps * np.linalg.norm(outputs, axis=0)
            assert (np.abs(got**0.5 - want**0.5) <= tolerance * want**0.5 + rounding[None, None]).all()


@pytest.mark.slow
@pytest.mark.parametrize("jitter", [0, 1e-5])
def test_scoring_all_ridges_at_once_with_balanced_dummies(jitter, monkeypatch):
    monkeypatch.setattr(plan, "scores_all_at_once", lambda *_: True)
    random, pairs, ridges = np.random.default_rng(0), list(KFold(3).split(range(450))), np.geomspace(0.01, 100, 5)
    for _ in range(4):
        x = np.eye(150)[np.arange(450) % 150] + jitter * random.normal(size=(450, 150))
        x, y = x.astype(np.float32), random.standard_normal((450, 7), np.float32)
        got = jaxmlr.fit_ridge_cv(x, y, ridges, folds=3, fit_intercept=True).fold_errors
        np.testing.assert_allclose(got, brute_force(x, y, ridges, pairs, None, True), rtol=1e-6)


@pytest.mark.slow
def test_a_held_out_sentinel_does_not_cancel():
    (x, noise), pairs = problem(45, 6, 3), list(KFold(5).split(range(45)))
    x[7, 0] = 999_999
    y = (x[:, :3] * np.array([[1e-6, 1, 1]]) + 1e-7 * noise).astype(np.float32)
    got, want = jaxmlr.fit_ridge_cv(x, y, RIDGES).fold_errors, brute_force(x, y, RIDGES, pairs)
    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-12)


def test_squared_predictions_by_partial_fractions(x64):
    random = np.random.default_rng(0)
    design, targets, lengths = random.normal(size=(7, 12)), random.normal(size=(12, 5)), np.geomspace(100, 0.01, 12)
    for gap, is_trusted in ((0.5, True), (1e-12, False), (0, False)):
        lengths[4] = lengths[5] * (1 + gap)
        gains = 1 / (1 + RIDGES[:4, None] * lengths[None] ** 2)
        want = np.array([((design * row[None] @ targets) ** 2).sum(0) for row in gains])
        with jax.numpy_rank_promotion("allow"):
            got, bound = squared_predictions(*map(jax.numpy.asarray, (design.T @ design, targets, lengths, gains)), 2)
        assert (np.abs(got - want) <= bound).all() and (bound < 1e-11 * want).all() == is_trusted


@pytest.mark.slow
@pytest.mark.parametrize("name", ["count", "loo"])
@pytest.mark.parametrize("shape", [(24, 8, 1), (10, 16, 1)])
def test_whatever_the_units_with_duplicate_and_rare_columns(shape, name):
    x, y = problem(*shape, noise=1)
    x[:, :2] *= 1e8
    x[:, 2] *= 1e-5
    x[:, 3], x[:, 5] = x[:, 4], np.arange(len(x)) == 0
    folds, pairs = folds_and_pairs(name, len(x))
    want = [
        sum(((x[test] @ exact(x[train], y[train], ridge=r).T - y[test]) ** 2).sum() for train, test in pairs)
        for r in RIDGES
    ]
    np.testing.assert_allclose(jaxmlr.fit_ridge_cv(x, y[:, 0], RIDGES, folds=folds).cv_errors, want, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "outlier", "weight"), [(np.float32, 1e4, 1e8), (np.float64, 1e5, 1e10)])
def test_leave_one_out_with_a_sample_of_high_leverage(dtype, outlier, weight, x64):
    x, y = problem(30, 3, 1, noise=1, dtype=dtype)
    odd, pairs = np.arange(30) == 5, list(LeaveOneOut().split(x))
    for design, weights in (
        (np.where(odd[:, None] & [True, False, False], dtype(outlier), x), np.ones(30)),
        (x, 1 + weight * odd),
    ):
        result = jaxmlr.fit_ridge_cv(design, y, RIDGES, folds="loo", fit_intercept=True, weights=weights)
        np.testing.assert_allclose(
            result.cv_errors, brute_force(design, y, RIDGES, pairs, weights, True).sum(0), rtol=1e-4
        )


@pytest.mark.parametrize("spike", [1e4, 1e7, 1e10])
def test_leave_one_out_when_one_entry_is_all_of_a_column(spike, x64):
    x, y = problem(30, 3, 1, noise=1, dtype=np.float64)
    x[:, 2] = spike * (np.arange(30) == 11)
    ridges, pairs = RIDGES[1:4], list(LeaveOneOut().split(x))
    result = jaxmlr.fit_ridge_cv(x, y, ridges, folds="loo", fit_intercept=True)
    np.testing.assert_allclose(result.cv_errors, brute_force(x, y, ridges, pairs, None, True).sum(0), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_the_choice_does_not_depend_on_the_units_of_y(unit):
    x, y = problem(45, 6, 3, noise=2)
    assert_close(
        np.log(jaxmlr.fit_ridge_cv(x, unit * y, RIDGES).ridge), np.log(jaxmlr.fit_ridge_cv(x, y, RIDGES).ridge)
    )


@pytest.mark.slow
@pytest.mark.parametrize("d", [150, 400])
def test_far_more_outputs_than_inputs(d):
    x, y = problem(d, 110, 600, noise=3, offset=1)
    y[0, 0] = np.nan
    result = jaxmlr.fit_ridge_cv(x, y, RIDGES[1:], folds=3, fit_intercept=True)
    want = brute_force(x, y[:, -2:], RIDGES[1:], list(KFold(3).split(x)), fit_intercept=True)
    np.testing.assert_allclose(result.fold_errors[..., -2:], want, rtol=1e-4)
    assert np.isnan(result.cv_errors[:, 0]).all() and result.status[0] == Status.INVALID_INPUT


@pytest.mark.slow
@pytest.mark.parametrize("folds", [3, "loo"])
def test_blocks_of_samples_and_host_outputs_change_nothing(folds, monkeypatch):
    x, y = problem(2500, 3, 701, noise=20)
    ridges = np.geomspace(1, 1e4, 9)
    whole = jaxmlr.fit_ridge_cv(x, y, ridges, folds=folds, fit_intercept=True, per_output=False)
    if folds == 3:
        want = brute_force(x, y[:, -2:], ridges, list(KFold(3).split(x)), fit_intercept=True)
        assert_close(whole.fold_errors[..., -2:], want)
    monkeypatch.setattr("jaxmlr._backends.plan.device_budget", lambda: 8_000_000)
    blocked = jaxmlr.fit_ridge_cv(x, y, ridges, folds=folds, fit_intercept=True, per_output=False)
    jax.tree.map(assert_close, blocked, whole)
    assert_close(whole.ridge, np.full(701, ridges[whole.cv_errors.sum(1).argmin()]))


def test_leading_axes_under_jit_and_an_invalid_output():
    x, y = problem(45, 6, 3, lead=(2,), noise=2)
    y[1, 0, 0] = np.nan
    result = jax.jit(lambda x, y: jaxmlr.fit_ridge_cv(x, y, RIDGES, folds=3, per_output=False))(x, y)
    want = brute_force(x[1], y[1, :, 1:], RIDGES, list(KFold(3).split(x[1]))).sum(0)
    assert_close(result.cv_errors[1], np.c_[np.full(5, np.nan), want])
    assert result.status[1].tolist() == [Status.INVALID_INPUT, 0, 0]
    assert_close(result.ridge[1], np.full(3, RIDGES[want.sum(1).argmin()]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "between 2 and"),
        ({"folds": "all"}, "loo"),
        ({"folds": np.zeros(10)}, "only one label"),
        ({"folds": [0, 1]}, "one for each sample"),
        ({"folds": [([0, 1], [10])]}, "indices or masks"),
        ({"ridges": []}, "at least one candidate"),
        ({"weights": np.ones((10, 2))}, "weights for each output"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jaxmlr.fit_ridge_cv(*problem(10, 3, 2), **{"ridges": RIDGES, **options})


@pytest.mark.slow
def test_an_invalid_candidate_is_reported_beside_constant_outputs():
    x, y = problem(20, 3, 2)
    assert (jaxmlr.fit_ridge_cv(x, 0 * y, [1.0, -1.0], per_output=False).status == Status.INVALID_INPUT).all()


@pytest.mark.slow
@pytest.mark.parametrize("twist", ["nothing", "units", "a repeated sample", "low rank", "timestamps"])
def test_very_wide_data_scores_as_it_does_under_jit_and_by_brute_force(twist):
    x, y = problem(20, 90, 2, noise=1, offset=5)
    weights, ridges = np.arange(20, dtype=np.float32), np.array([0, 1e-2, 1, 30], np.float32)
    x[0] = np.nan
    if twist == "units":
        x[:, 7] *= 100
    if twist == "a repeated sample":
        x[5] = x[9]
    if twist == "timestamps":
        x[:, 0] = 1.7e9 + 20 * np.arange(20)
    if twist == "low rank":
        x = x[:, :6] @ x[1:7]

    def errors(x):
        return jaxmlr.fit_ridge_cv(x, y, ridges, folds=4, fit_intercept=True, weights=weights).fold_errors

    np.testing.assert_allclose(errors(x), jax.jit(errors)(x), rtol=1e-4)
    if twist != "low rank":  # whose rounding a ridge would fit
        want = brute_force(x, y, ridges[1:], folds_and_pairs("count", 20)[1], weights, True)
        np.testing.assert_allclose(errors(x)[:, 1:], want, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["count", "loo", "time series"])
def test_a_new_number_of_samples_compiles_nothing(name, caplog):
    def compiles(d):
        caplog.clear()
        with jax.log_compiles():
            jaxmlr.fit_ridge_cv(*problem(d, 5, 2, noise=1), RIDGES[1:4], folds=folds_and_pairs(name, d)[0])
        return "Compiling" in caplog.text

    this_processor()
    jax.clear_caches()
    ledger.mappings = 0  # as no program is left
    assert [compiles(d) for d in (100, 101, 333)] == [True, False, False]
