"""Data frames bring their own types, gaps and labels."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from reference import assert_close, assert_fits, lstsq, problem

import jaxmlr
from jaxmlr import Status

NAMES = ["height", "width", "depth", "count"]


def labelled():
    x, y = problem(50, 4, 2)
    index = pd.RangeIndex(100, 150)
    return pd.DataFrame(x, index, NAMES), pd.DataFrame(y, index, ["cost", "mass"])


@pytest.mark.parametrize("dtype", [np.int64, np.float64, bool])
def test_a_column_of_another_type_does_not_make_float32_columns_exact(dtype):
    x, y = labelled()
    x["depth"] = x["height"] - x["width"]  # dependent up to float32's rounding
    x["count"] = (np.arange(50) % 3).astype(dtype)
    result = jaxmlr.fit(x, y)
    assert (result.rank == 3).all() and (result.status == Status.RANK_DEFICIENT).all()
    assert_close(result.coef, lstsq(x.astype(float), y, rcond=1e-5)[0])


def test_each_column_keeps_its_own_precision_with_x64_on(x64):
    x, y = labelled()
    x["depth"] = x["height"] - x["width"]
    x["count"] = 1_700_000_000 + np.arange(50)  # float32 would round these to two values
    result = jaxmlr.fit(x, y.astype(float), fit_intercept=True)
    assert (result.rank == 3).all()
    assert_close(result.coef, lstsq(x.astype(float), y, fit_intercept=True, rcond=1e-6)[0])


@pytest.mark.parametrize("dtype", ["Float32", "Float64", "Int64", "boolean"])
def test_a_null_is_a_gap(dtype):
    x, y = labelled()
    values = np.where(np.arange(100).reshape(50, 2) % 7 == 3, np.nan, y > 0)
    gappy = pd.DataFrame(values, y.index).astype(dtype)
    assert (jaxmlr.fit(x, gappy).status == Status.INVALID_INPUT).all()
    assert_fits(jaxmlr.fit(x, gappy, weights=gappy.notna()), x, values, weights=~np.isnan(values))


def test_a_bool_column_does_not_turn_the_entries_into_objects():
    x, y = problem(100_000, 4, 1)
    frame = pd.DataFrame(x, columns=NAMES).assign(count=x[:, 3] > 0)
    assert_fits(jaxmlr.fit(frame, y), frame.astype(float), y)

    def peak(call):
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    # An object takes 32 bytes with its pointer; two copies in float64 take 16.
    assert peak(lambda: jaxmlr.fit(frame, y).coef.block_until_ready()) < 20 * x.size < peak(frame.to_numpy)


CALLS = {
    "fit": jaxmlr.fit,
    "infer": jaxmlr.infer,
    "summarize": jaxmlr.summarize,
    "descent": jaxmlr.fit_descent,
    "ridge_cv": lambda x, y, **options: jaxmlr.fit_ridge_cv(x, y, [1.0], **options),
    "e_mlr": lambda x, y, **options: jaxmlr.e_mlr(np.ones((2, 4), np.float32), x, y, **options),
}


@pytest.mark.parametrize("name", CALLS)
def test_indexes_that_differ_raise(name):
    x, y = labelled()
    for other in (y[::-1], y.reset_index(drop=True)):
        with pytest.raises(ValueError, match="index"):
            CALLS[name](x, other)
    with pytest.raises(ValueError, match="index"):
        CALLS[name](x, y, weights=y["cost"].abs()[::-1])


def test_an_array_beside_a_frame_goes_by_position():
    x, y = labelled()
    result = jaxmlr.fit(x, y.to_numpy())
    assert_fits(result, x, y.to_numpy())
    assert_close(result.predict(x.to_numpy()), np.asarray(result.predict(x[::-1]))[::-1])


OTHER_COLUMNS = {"reordered": lambda x: x[NAMES[::-1]], "renamed": lambda x: x.rename(columns={"depth": "length"})}


@pytest.mark.parametrize("change", OTHER_COLUMNS)
def test_predict_checks_the_column_names(change):
    x, y = labelled()
    for result in (jaxmlr.fit(x, y), jaxmlr.summarize(x, y).fit()):
        with pytest.raises(ValueError, match="column"):
            result.predict(OTHER_COLUMNS[change](x))


@pytest.mark.parametrize("change", OTHER_COLUMNS)
def test_summaries_of_other_columns_do_not_add(change):
    x, y = labelled()
    with pytest.raises(ValueError, match="column"):
        jaxmlr.summarize(x, y) + jaxmlr.summarize(OTHER_COLUMNS[change](x), y)


@pytest.mark.slow
def test_summaries_remember_the_names_of_their_outputs(tmp_path):
    x, y = np.arange(12.0).reshape(6, 2), pd.DataFrame({"u": np.arange(6.0), "v": np.ones(6)})
    jaxmlr.summarize(x, y).save(tmp_path / "summary")
    with pytest.raises(ValueError, match=r"y has the columns \['v', 'u'\]"):
        jaxmlr.Summary.load(tmp_path / "summary") + jaxmlr.summarize(x, y[["v", "u"]])
