"""Pickles from version 0.1.0 open whole, and new ones name only public paths.

data/pickles_v1.pkl holds each object's pickle as that version wrote it, beside its values as plain NumPy arrays.
It cannot be written again from later code.
"""

import copy
import dataclasses
import pickle
import pickletools
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model

import jaxmlr
import jaxmlr.sklearn

STORED = pickle.loads((Path(__file__).parent / "data" / "pickles_v1.pkl").read_bytes())
PUBLIC = {(module.__name__, name) for module in (jaxmlr, jaxmlr.sklearn) for name in module.__all__}
COPIES = {"pickle": lambda value: pickle.loads(pickle.dumps(value)), "deepcopy": copy.deepcopy}


def cases(group, *quick):
    """Every stored case of a group; those not named are slow, since each compiles."""
    return [
        pytest.param(case, id=name, marks=() if name in quick else pytest.mark.slow)
        for name, case in STORED[group].items()
    ]


@pytest.fixture
def stored(case):
    """The case's object, under the x64 setting that it was made with."""
    with jax.enable_x64(case.get("x64", False)):
        yield pickle.loads(case["pickle"])


def assert_identical(got, want):
    assert np.asarray(got).dtype == np.asarray(want).dtype and np.shape(got) == np.shape(want)
    assert_array_equal(got, want)


def assert_close(got, want, like):
    """Equal to within some roundings of the array `like`."""
    assert np.shape(got) == np.shape(want)
    assert_allclose(got, want, rtol=0, atol=64 * np.finfo(like.dtype).eps * np.abs(like).max())


def assert_is_the_fit(result, case):
    assert type(result) is getattr(jaxmlr, case["type"])
    for name, value in case["fields"].items():
        assert_identical(getattr(result, name), value)
    assert_close(result.predict(case["x"]), case["predictions"], case["predictions"])


def assert_is_the_summary(summary, case):
    assert type(summary) is jaxmlr.Summary
    assert_array_equal(summary.count, case["count"])
    result, fields = summary.fit(fit_intercept=True), case["fields"]
    assert result.coef.dtype == fields["coef"].dtype
    for name in ("coef", "intercept", "r2"):
        assert_close(getattr(result, name), fields[name], fields[name])
    assert_allclose(result.row_errors, fields["row_errors"], rtol=1e-4)


def inputs(case):
    names = case["attributes"].get("feature_names_in_")
    return case["x"] if names is None else pd.DataFrame(case["x"], columns=names)


def assert_is_the_estimator(model, case):
    assert type(model) is getattr(jaxmlr.sklearn, case["type"])
    assert case["params"].items() <= model.get_params().items()
    for name, value in case["attributes"].items():
        assert_identical(getattr(model, name), value)
    assert_close(model.predict(inputs(case)), case["predictions"], case["predictions"])


def jaxmlr_names(data):
    """The (module, name) of everything in jaxmlr that a pickle of protocol 3 imports."""
    names = {tuple(argument.split()) for code, argument, _ in pickletools.genops(data) if code.name == "GLOBAL"}
    return {name for name in names if name[0].partition(".")[0] == "jaxmlr"}


def assert_names_are_public(value):
    names = jaxmlr_names(pickle.dumps(value, 3))
    assert names and names <= PUBLIC


@pytest.mark.parametrize("case", cases("fits", "intercept", "numpy leaves", "timestamps", "inference", "descent"))
class TestFits:
    def test_opens_whole(self, stored, case):
        assert_is_the_fit(stored, case)
        assert repr(stored).startswith(case["type"])

    def test_predict_follows_an_edited_intercept(self, stored, case):
        shift = 100 + np.abs(case["fields"]["intercept"]).max()  # large enough to survive the intercept's rounding
        edited = dataclasses.replace(stored, intercept=stored.intercept + shift)
        assert_allclose(edited.predict(case["x"]), case["predictions"] + shift, rtol=1e-5)

    @pytest.mark.parametrize("way", COPIES)
    def test_round_trip(self, stored, case, way):
        assert_is_the_fit(COPIES[way](stored), case)

    def test_new_pickles_name_public_paths(self, stored):
        assert_names_are_public(stored)


@pytest.mark.parametrize("case", cases("summaries", "float32"))
class TestSummaries:
    def test_opens_whole(self, stored, case):
        assert_is_the_summary(stored, case)

    def test_adds_to_a_new_one(self, stored, case):
        total, coef = stored + jaxmlr.summarize(case["x"], -case["y"]), case["fields"]["coef"]
        assert_array_equal(total.count, 2 * case["count"])
        assert_close(total.fit(fit_intercept=True).coef, np.zeros_like(coef), coef)

    @pytest.mark.parametrize("way", COPIES)
    def test_round_trip(self, stored, case, way):
        assert_is_the_summary(COPIES[way](stored), case)

    def test_new_pickles_name_public_paths(self, stored):
        assert_names_are_public(stored)


@pytest.mark.parametrize("case", cases("estimators", *STORED["estimators"]))
class TestEstimators:
    def test_opens_whole(self, stored, case):
        assert_is_the_estimator(stored, case)

    def test_predict_follows_an_edited_intercept(self, stored, case):
        stored.intercept_ += 100
        assert_allclose(stored.predict(inputs(case)), case["predictions"] + 100, rtol=1e-5)

    @pytest.mark.parametrize("way", COPIES)
    def test_round_trip(self, stored, case, way):
        assert_is_the_estimator(COPIES[way](stored), case)

    def test_new_pickles_name_public_paths(self, stored):
        assert_names_are_public(stored)


@pytest.mark.parametrize(
    "case", [case for case in cases("estimators", "Ridge in batches, float32") if case.values[0]["seen"]]
)
def test_partial_fit_continues(stored, case):
    x, y, seen = case["x"], case["y"], case["seen"]
    exact = getattr(linear_model, case["type"])(**case["params"]).fit(x.astype(float), y.astype(float))
    stored.partial_fit(x[seen:], y[seen:])
    assert stored.coef_.dtype == x.dtype
    assert_close(stored.coef_, exact.coef_, y)
    assert_close(stored.predict(x), exact.predict(x.astype(float)), y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda x, y: jaxmlr.fit(x, y, fit_intercept=True),
        lambda x, y: jaxmlr.infer(x, y, fit_intercept=True),
        lambda x, y: jaxmlr.fit_descent(x, y, fit_intercept=True),
        lambda x, y: jaxmlr.fit_ridge_cv(x, y, [0.1, 1], folds=3),
        lambda x, y: jaxmlr.summarize(x, y),
        lambda x, y: jaxmlr.sklearn.LinearRegression().fit(x, y),
        lambda x, y: jaxmlr.sklearn.Ridge().partial_fit(x, y),
        lambda x, y: jaxmlr.sklearn.RidgeCV().fit(x, y),
    ],
    ids=["Fit", "Inference", "DescentFit", "RidgeCVFit", "Summary", "LinearRegression", "Ridge", "RidgeCV"],
)
class TestFreshObjects:
    x, y = STORED["summaries"]["float32"]["x"], STORED["summaries"]["float32"]["y"]

    @pytest.mark.parametrize("way", COPIES)
    def test_round_trip(self, make, way):
        original = make(self.x, self.y)
        twin = COPIES[way](original)
        assert type(twin) is type(original)
        if isinstance(original, jaxmlr.Summary):
            original, twin = original.fit(fit_intercept=True), twin.fit(fit_intercept=True)
        assert_identical(twin.predict(self.x), original.predict(self.x))

    def test_pickles_name_public_paths(self, make):
        assert_names_are_public(make(self.x, self.y))
