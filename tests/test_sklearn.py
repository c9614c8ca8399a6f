"""The estimators, against scikit-learn's own. Every new shape compiles, so most tests share one."""

import doctest
import pickle
import weakref

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import get_scorer, make_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, LeaveOneOut, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from jaxmlr.sklearn import LinearRegression, Ridge, RidgeCV

ESTIMATORS = [LinearRegression, Ridge, RidgeCV]
INCREMENTAL = [LinearRegression, Ridge]
ALPHAS = np.logspace(-2, 3, 16)
SCORINGS = [None, "r2", "neg_mean_squared_error", "neg_root_mean_squared_error"]
slow = pytest.mark.slow

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 5)) + 3
# The outputs differ in noise and in scale, so that each wants its own alpha, and R² and squared error disagree.
Y = (X @ rng.normal(size=(5, 3)) + rng.normal(size=(60, 3)) * [0.5, 2, 6]) * [100, 1, 0.1] + 7
W = rng.uniform(0.1, 3, 60)
X32 = X.astype(np.float32)
FRAME = pd.DataFrame(X, pd.date_range("2020-01", periods=60, freq="MS"), list("abcde"))


def namesake(model):
    return getattr(linear_model, type(model).__name__)(**model.get_params(deep=False))


def assert_same(ours, theirs):
    assert np.shape(ours) == np.shape(theirs)
    assert isinstance(ours, np.ndarray) == isinstance(theirs, np.ndarray)
    assert np.asarray(ours).dtype == np.asarray(theirs).dtype
    assert_allclose(ours, theirs, rtol=0, atol=1e-10 * np.abs(theirs).max())


def assert_same_model(ours, theirs, x=X):
    for name in ("coef_", "intercept_", "rank_", "alpha_", "best_score_", "n_features_in_"):
        if hasattr(theirs, name):
            assert_same(getattr(ours, name), getattr(theirs, name))
    assert_same(ours.predict(x), theirs.predict(x))


def assert_fits_alike(model, x=X, y=Y, **params):
    assert_same_model(model.fit(x, y, **params), namesake(model).fit(x, y, **params), x)


@slow
@pytest.mark.parametrize("thing", [*ESTIMATORS, Ridge.fit, Ridge.partial_fit, Ridge.predict, RidgeCV.fit])
def test_a_docstring_s_example_runs(thing):
    example = doctest.DocTestParser().get_doctest(thing.__doc__, {}, thing.__name__, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@slow
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_passes_the_estimator_checks(estimator):
    check_estimator(estimator(), on_skip=None)


@pytest.mark.parametrize("estimator", ESTIMATORS)
class TestEveryEstimator:
    @pytest.mark.parametrize(
        "y", [Y, *(pytest.param(y, marks=slow) for y in (Y[:, 0], Y[:, :1]))], ids=["matrix", "vector", "column"]
    )
    def test_shapes_types_and_values(self, estimator, y):
        assert_fits_alike(estimator(), y=y)
        assert not jax.config.jax_enable_x64

    @slow
    def test_no_intercept(self, estimator):
        assert_fits_alike(estimator(fit_intercept=False))

    @slow
    @pytest.mark.parametrize("weights", [W, 2.5], ids=["array", "scalar"])
    def test_sample_weight(self, estimator, weights):
        assert_fits_alike(estimator(), sample_weight=weights)

    def test_integers_give_float64(self, estimator):
        assert_fits_alike(estimator(), (10 * X).astype(int), Y.astype(int).tolist())

    @slow
    def test_float32_stays_float32_and_accurate_at_a_large_offset(self, estimator):
        x = (X + 1e5).astype(np.float32)
        model, exact = estimator().fit(x, Y), namesake(estimator()).fit(x.astype(float), Y)
        assert model.coef_.dtype == model.intercept_.dtype == model.predict(x).dtype == np.float32
        assert_allclose(model.predict(x) / Y.std(0), exact.predict(x.astype(float)) / Y.std(0), atol=1e-5)

    def test_data_frames(self, estimator):
        frame = pd.DataFrame(X, columns=list("abcde"))
        model = estimator()
        assert_fits_alike(model, frame, pd.DataFrame(Y))
        assert_array_equal(model.feature_names_in_, frame.columns)
        with pytest.raises(ValueError, match="feature names"):
            model.predict(frame[list("edcba")])

    @slow
    @pytest.mark.parametrize(
        "y", [Y + 1e10, (100 * Y).astype(int) + 10**12, 1e-60 * Y, 1e60 * Y], ids=["offset", "integer", "tiny", "huge"]
    )
    def test_y_that_float32_would_lose_gives_float64(self, estimator, y):
        model, exact = estimator().fit(X32, y), namesake(estimator()).fit(X32.astype(float), y)
        assert model.coef_.dtype == model.intercept_.dtype == model.predict(X32).dtype == np.float64
        assert_allclose(model.coef_, exact.coef_, rtol=1e-4)
        assert_allclose((model.predict(X32) - exact.predict(X32.astype(float))) / y.std(0), 0, atol=1e-4)

    @slow
    @pytest.mark.parametrize("unit", [1e-80, 1e80])
    def test_weights_beyond_float32(self, estimator, unit):
        penalties = {Ridge: {"alpha": unit}, RidgeCV: {"alphas": unit * np.array([0.1, 1, 10])}}.get(estimator, {})
        model, exact = estimator(**penalties).fit(X32, Y, unit * W), namesake(estimator()).fit(X, Y, W)
        assert model.coef_.dtype == np.float32
        assert_allclose(model.coef_, exact.coef_, rtol=1e-3)

    @slow
    def test_coefficients_that_overflow_raise(self, estimator):
        penalties = {Ridge: {"alpha": 0}, RidgeCV: {"alphas": [1e-70]}}.get(estimator, {})
        with pytest.raises(ValueError, match="overflows float32"):
            estimator(**penalties).fit(np.float32(1e-25) * X32, (1e18 * Y).astype(np.float32))

    @slow
    def test_pandas_indexes_are_ignored(self, estimator):
        y, weights = pd.DataFrame(Y, FRAME.index[::-1]), pd.Series(W, np.arange(60) + 7)
        assert_fits_alike(estimator(), FRAME, y, sample_weight=weights)

    def test_nullable_and_boolean_columns(self, estimator):
        frame = FRAME.assign(a=FRAME.a > 3, b=(FRAME.b > 3).astype("boolean"), c=FRAME.c.round().astype("Int64"))
        frame, y = frame.astype({"d": "Float64"}), pd.DataFrame(Y, dtype="Float64")
        assert_same_model(estimator().fit(frame, y), namesake(estimator()).fit(frame, Y), frame)
        frame.iloc[0, 2] = pd.NA
        with pytest.raises(ValueError, match="Input X contains NaN"):
            estimator().fit(frame, y)

    @pytest.mark.parametrize(
        ("y", "weights"), [(Y * np.nan, None), (Y[1:], None), (Y, 0), (Y, W[1:])], ids=["NaN", "short", "zero", "few"]
    )
    def test_a_failed_fit_changes_nothing(self, estimator, y, weights):
        for model in (estimator(), estimator().fit(FRAME, Y)):
            before = dict(vars(model))
            with pytest.raises(ValueError):
                model.fit(FRAME.add_prefix("other "), y, weights)
            assert vars(model).keys() == before.keys()
            assert all(vars(model)[name] is value for name, value in before.items())

    def test_predict_honours_assigned_coefficients(self, estimator):
        edited, shifted, unfitted = estimator().fit(X, Y), estimator().fit(X, Y), estimator()
        edited.coef_[0, 0] = 0
        shifted.intercept_ += 1
        unfitted.coef_, unfitted.intercept_ = np.ones((3, 5)), 2.0
        for model in (edited, shifted, unfitted):
            assert_allclose(model.predict(X), X @ model.coef_.T + model.intercept_)

    @pytest.mark.parametrize("name", ["X", "y"])
    @pytest.mark.parametrize("weights", [None, np.arange(60.0)], ids=["unweighted", "weight zero"])
    def test_bad_values_raise(self, estimator, name, weights):
        data, model = {"X": X.copy(), "y": Y.copy()}, estimator()
        data[name][0, 1] = np.nan
        with pytest.raises(ValueError, match=f"Input {name} contains NaN"):
            model.fit(**data, sample_weight=weights)
        with pytest.raises(NotFittedError):
            model.predict(X)

    def test_sparse_input_and_negative_weights_raise(self, estimator):
        with pytest.raises(TypeError, match="dense data is required"):
            estimator().fit(scipy.sparse.csr_array(X), Y)
        with pytest.raises(ValueError, match="Negative"):
            estimator().fit(X, Y, sample_weight=W - 1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LinearRegression(positive=True), "does not support positive=True"),
        (LinearRegression(tol=0.01), "does not support tol"),
        (Ridge(positive=True), "does not support positive=True"),
        (Ridge(solver="guess"), "'solver' parameter"),
        (Ridge(alpha=-1), "'alpha' parameter"),
        (Ridge(alpha=np.array([1, -1, 1])), "Negative"),
        (Ridge(alpha=np.array([1, 2])), "2 penalties, but y has 3 targets"),
        (RidgeCV(alphas=[0, 1]), "must be > 0"),
        (RidgeCV(store_cv_results=True), "does not support store_cv_results"),
        (RidgeCV(scoring="neg_mean_absolute_error"), "does not support scoring"),
    ],
    ids=str,
)
def test_options_that_cannot_be_honoured_raise(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y)


def test_options_that_only_steer_a_solver_are_accepted():
    model = Ridge(solver="sag", max_iter=1, tol=0.1, random_state=0, copy_X=False).fit(X, Y)
    assert_same_model(model, linear_model.Ridge().fit(X, Y))
    assert_array_equal(model.n_iter_, [1, 1, 1])


def test_dependent_columns_get_the_smallest_solution():
    assert_fits_alike(LinearRegression(), X[:, [0, 1, 2, 3, 0]])


@slow
def test_an_alpha_for_each_target():
    assert_fits_alike(Ridge(np.array([0.0, 3.0, 100.0])))


@slow
def test_grid_search_over_a_pipeline():
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), ridge), {"ridge__alpha": [0.1, 3, 100]}, cv=3).fit(X, Y)
        for ridge in (Ridge(), linear_model.Ridge())
    )
    assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], rtol=1e-10)


class TestRidgeCV:
    @pytest.mark.parametrize("weights", [None, pytest.param(W, marks=slow)], ids=["unweighted", "weighted"])
    @pytest.mark.parametrize("scoring", SCORINGS)
    @pytest.mark.parametrize("options", [{}, {"alpha_per_target": True}, {"cv": 3}], ids=str)
    def test_picks_the_same_alpha(self, options, scoring, weights):
        assert_fits_alike(RidgeCV(ALPHAS, scoring=scoring, **options), sample_weight=weights)

    def test_r2_and_squared_error_disagree_on_this_data(self):
        alphas = {RidgeCV(ALPHAS, cv=3, scoring=name).fit(X, Y).alpha_ for name in ("r2", "neg_mean_squared_error")}
        assert len(alphas) == 2

    @slow
    @pytest.mark.parametrize("cv", [KFold(3, shuffle=True, random_state=0), TimeSeriesSplit(3)], ids=str)
    def test_splitters(self, cv):
        assert_fits_alike(RidgeCV(ALPHAS, cv=cv))

    def test_groups_reach_the_splitter(self):
        with sklearn.config_context(enable_metadata_routing=True):
            assert_fits_alike(RidgeCV(ALPHAS, cv=GroupKFold(3)), groups=np.arange(60) % 6)

    @slow
    def test_any_scorer_works_with_folds(self):
        assert_fits_alike(RidgeCV(ALPHAS[::5], cv=3, scoring="neg_mean_absolute_error"), sample_weight=W)

    @pytest.mark.parametrize("scoring", [None, pytest.param("neg_mean_absolute_error", marks=slow)])
    def test_the_splitter_sees_the_frames(self, scoring):
        y = pd.DataFrame(Y, FRAME.index[::-1])

        class ByMonth(KFold):
            def split(self, X, y, groups=None):
                assert y.index.equals(FRAME.index[::-1])
                for k in range(3):
                    yield np.flatnonzero(X.index.month % 3 != k), np.flatnonzero(X.index.month % 3 == k)

        assert_fits_alike(RidgeCV(ALPHAS, cv=ByMonth(3), scoring=scoring), FRAME, y)

    @slow
    def test_the_scorer_sees_the_frames(self):
        def scoring(model, X, y):
            return -np.abs((model.predict(X) - y)[X.index.month < 7]).to_numpy().mean()

        assert_fits_alike(RidgeCV(ALPHAS, cv=3, scoring=scoring), FRAME, pd.DataFrame(Y, FRAME.index))

    @slow
    @pytest.mark.parametrize("request_", [True, False, "other"])
    def test_a_scorer_gets_the_weights_that_it_requests(self, request_):
        params = {"sample_weight": W, "groups": np.arange(60) % 6} | ({"other": 1 / W} if request_ == "other" else {})
        with sklearn.config_context(enable_metadata_routing=True):
            scoring = get_scorer("neg_mean_absolute_error").set_score_request(sample_weight=request_)
            assert_fits_alike(RidgeCV(ALPHAS, cv=GroupKFold(3), scoring=scoring), **params)

    @slow
    def test_other_metadata_reaches_the_scorer(self):
        def cost(y, predicted, prices):
            return np.mean(prices @ np.abs(y - predicted))

        with sklearn.config_context(enable_metadata_routing=True):
            scoring = make_scorer(cost, greater_is_better=False).set_score_request(prices=True)
            assert_fits_alike(RidgeCV(ALPHAS, cv=3, scoring=scoring), prices=W)

    @slow
    @pytest.mark.parametrize("cv", [None, 3])
    def test_routing_weighs_the_default_score_and_refuses_unrequested_metadata(self, cv):
        with sklearn.config_context(enable_metadata_routing=True):
            assert_fits_alike(RidgeCV(ALPHAS, cv=cv), sample_weight=W)
            with pytest.raises(TypeError, match="not routed"):
                RidgeCV(cv=cv).fit(X, Y, colours=W)

    @slow
    def test_a_scorer_that_takes_no_weights_warns(self):
        model = RidgeCV(ALPHAS, cv=3, scoring=make_scorer(lambda y, predicted: -np.abs(y - predicted).max()))
        theirs = namesake(model)
        for each in (model, theirs):
            with pytest.warns(UserWarning, match="does not support sample_weight"):
                each.fit(X, Y, W)
        assert_same_model(model, theirs)

    @slow
    @pytest.mark.parametrize(("dtype", "unit"), [("f4", 1e19), ("f4", 1e-24), ("f8", 1e150), ("f8", 1e-150)])
    @pytest.mark.parametrize(
        "options",
        [
            {"scoring": scoring, "cv": cv, "alpha_per_target": each}
            for scoring in SCORINGS
            for cv in (None, 3)
            for each in (False, True)
        ]
        + [{"scoring": "explained_variance", "cv": 3}],
        ids=str,
    )
    def test_the_units_of_y_do_not_matter(self, options, dtype, unit):
        x, y = X.astype(dtype), Y / 100
        plain, scaled = (RidgeCV(ALPHAS, **options).fit(x, (y * factor).astype(dtype)) for factor in (1, unit))
        powers = {None: 0 if options["cv"] else 2, "neg_mean_squared_error": 2, "neg_root_mean_squared_error": 1}
        assert_array_equal(scaled.alpha_, plain.alpha_)
        assert_allclose(scaled.best_score_ / unit ** powers.get(options["scoring"], 0), plain.best_score_, rtol=1e-4)
        assert_allclose(scaled.coef_ / unit, plain.coef_, rtol=1e-3)

    @pytest.mark.parametrize("scoring", SCORINGS)
    def test_outputs_in_different_units(self, scoring):
        assert_fits_alike(RidgeCV(ALPHAS, scoring=scoring), y=Y * [1e-30, 1e18, 1e20])

    def test_a_constant_output_does_not_sway_the_choice(self):
        model = RidgeCV(ALPHAS, cv=3).fit(X, np.c_[Y[:, :2], np.full(60, 0.1)])
        assert model.alpha_ == linear_model.RidgeCV(ALPHAS, cv=3).fit(X, Y[:, :2]).alpha_

    @pytest.mark.parametrize("scoring", [None, pytest.param("neg_mean_absolute_error", marks=slow)])
    def test_folds_are_not_all_held_at_once(self, scoring):
        def folds():
            earlier = []
            for train, test in KFold(3).split(X):
                assert all(reference() is None for reference in earlier[:-1])
                earlier.append(weakref.ref(train))
                yield train, test

        model = RidgeCV(ALPHAS, cv=folds(), scoring=scoring).fit(X, Y)
        assert_same_model(model, linear_model.RidgeCV(ALPHAS, cv=3, scoring=scoring).fit(X, Y))
        with pytest.raises(ValueError, match="no folds"):
            model.fit(X, Y)

    def test_an_alpha_for_each_target_works_with_folds(self):
        model = RidgeCV(ALPHAS, cv=3, alpha_per_target=True).fit(X, Y)
        assert_array_equal(model.alpha_, [linear_model.RidgeCV(ALPHAS, cv=3).fit(X, y).alpha_ for y in Y.T])

    @pytest.mark.parametrize("cv", [None, 3])
    def test_ties_go_to_the_first_alpha(self, cv):
        assert_fits_alike(RidgeCV(ALPHAS[::-1], cv=cv), y=np.ones_like(Y))

    def test_folds_without_a_score_raise(self):
        with pytest.raises(ValueError, match="only samples of weight zero"):
            RidgeCV(ALPHAS, cv=3).fit(X, Y, sample_weight=np.arange(60) >= 20)
        with pytest.raises(ValueError, match="single sample"):
            RidgeCV(ALPHAS, cv=LeaveOneOut()).fit(X, Y)
        with pytest.raises(ValueError, match="only samples of weight zero"):
            RidgeCV(ALPHAS, cv=TimeSeriesSplit(3)).fit(X, Y, sample_weight=np.arange(60) >= 15)

    @slow
    def test_a_scorer_of_nan_raises(self):
        with pytest.raises(ValueError, match="NaN for every alpha"):
            RidgeCV(cv=3, scoring=lambda *_: np.nan).fit(X, Y)


@pytest.mark.parametrize("estimator", INCREMENTAL)
class TestPartialFit:
    @slow
    def test_equals_one_fit(self, estimator):
        model = estimator()
        for batch in np.split(np.arange(60), [30, 31, 43]):
            model.partial_fit(X[batch], Y[batch], W[batch])
        assert_same_model(model, namesake(model).fit(X, Y, W))

    @pytest.mark.parametrize("x64", [False, True])
    def test_continues_after_pickling(self, estimator, x64):
        model = estimator().partial_fit(X[:30], Y[:30])
        assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(vars(model)))
        with jax.enable_x64(x64):
            model = pickle.loads(pickle.dumps(model)).partial_fit(X[30:], Y[30:])
            assert_same_model(model, namesake(model).fit(X, Y))

    def test_a_bad_batch_is_not_added(self, estimator):
        model = estimator().partial_fit(X[:30], Y[:30])
        with pytest.raises(ValueError, match="infinity"):
            model.partial_fit(X[30:], Y[30:] + np.inf)
        assert_same_model(model.partial_fit(X[30:], Y[30:]), namesake(model).fit(X, Y))

    def test_a_batch_of_weight_zero_adds_nothing(self, estimator):
        model = estimator().partial_fit(X[:7], -Y[:7], np.zeros(7))
        with pytest.raises(NotFittedError):
            model.predict(X)
        model.partial_fit(X[:30], Y[:30]).partial_fit(X[30:], Y[30:]).partial_fit(X32, -Y, 0)
        assert_same_model(model, namesake(model).fit(X, Y))

    def test_a_batch_with_other_targets_raises(self, estimator):
        with pytest.raises(ValueError, match="2 targets, but earlier batches had 3"):
            estimator().partial_fit(X[:30], Y[:30]).partial_fit(X, Y[:, :2])

    @slow
    def test_float32_inputs_keep_the_digits_of_y(self, estimator):
        model = estimator().partial_fit(X32[:30], Y[:30] + 1e10).partial_fit(X32[30:], Y[30:] + 1e10)
        assert_allclose(model.coef_, namesake(model).fit(X, Y).coef_, rtol=1e-3)

    def test_cannot_follow_fit(self, estimator):
        model = estimator().partial_fit(X[:30], Y[:30]).fit(X, Y)
        with pytest.raises(AttributeError) as raised:
            model.partial_fit(X, Y)
        assert "cannot continue from fit" in str(raised.value.__cause__)
        assert hasattr(clone(model), "partial_fit")

    @slow
    def test_new_batch_lengths_do_not_compile(self, estimator, caplog):
        model = estimator().partial_fit(X[:30], Y[:30]).partial_fit(X[:7], Y[:7])
        with jax.log_compiles():
            for length in (1, 12, 59):
                model.partial_fit(X[:length], Y[:length])
        assert "Compiling" not in caplog.text
