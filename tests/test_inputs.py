"""Data as users hold it gives the result of a clean array, or a message that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_close, assert_fits, problem

import jaxmlr
from jaxmlr._backends import plan
from jaxmlr._jax.bits import pack, split, to_host

X = np.random.default_rng(0).integers(0, 100, (40, 3))
Y = np.random.default_rng(1).integers(0, 100, (40, 2))

HOLDERS = {
    "list": lambda a: a.tolist(),
    "frame": pd.DataFrame,
    "nullable frame": lambda a: pd.DataFrame(a).astype("Int64"),
    "fortran": lambda a: np.asfortranarray(a, float),
    "strided": lambda a: a.astype(float).repeat(2, 1)[:, ::2],
    "big-endian": lambda a: a.astype(">f4"),
    "long double": lambda a: a.astype(np.longdouble),
    "object": lambda a: a.astype(object),
    "masked": np.ma.array,
    "uint64": lambda a: a.astype(np.uint64),
    "int8": lambda a: a.astype(np.int8),
    "int32": lambda a: jnp.asarray(a, jnp.int32),
    "float16": lambda a: a.astype(np.float16),
    "bfloat16": lambda a: a.astype(jnp.bfloat16),
}


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
def test_any_container_gives_the_same_fit(holder):
    x, y = HOLDERS[holder](X), HOLDERS[holder](Y)
    result = jaxmlr.fit(x, y, fit_intercept=True)
    assert result.coef.dtype == np.float32
    assert_fits(result, X, Y, fit_intercept=True)
    assert_close(((np.asarray(result.predict(x)) - Y) ** 2).sum(), result.total_error)
    assert_close(jaxmlr.e_mlr(result.coef, x, y, intercept=result.intercept), result.total_error)


@pytest.mark.slow
def test_large_arrays_in_any_order_are_read_but_not_written():
    x, y = problem(50_000, 4, 3, dtype=np.float64)
    x = np.asfortranarray(x)
    x.flags.writeable = y.flags.writeable = False
    assert_fits(jaxmlr.fit(x, y), x, y)


@pytest.mark.slow
def test_masked_entries_are_missing():
    y = np.ma.masked_greater(Y, 90)
    assert (jaxmlr.fit(X, y).status == jaxmlr.Status.INVALID_INPUT).all()
    assert_fits(jaxmlr.fit(X, y, weights=~y.mask), X, Y, weights=~y.mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    "stamps",
    [
        1_700_000_000 + np.arange(40),
        1_700_000_000_000_000 + 7 * np.arange(40),
        1.7e9 + 0.001 * np.arange(40),
        jnp.asarray(-(2**30) - 20 + np.arange(40), jnp.int32),
    ],
    ids=["seconds", "microseconds", "fractions", "int32"],
)
def test_timestamps_keep_their_digits_without_x64(stamps):
    x, elapsed = stamps[:, None], np.asarray(stamps - stamps[0], float)
    y = (3 * elapsed / elapsed[-1] + 1).astype(np.float32)
    assert_close(jaxmlr.fit(x, y, fit_intercept=True).predict(x), y)
    assert_close(jax.jit(lambda y: jaxmlr.fit(x, y, fit_intercept=True).predict(x))(y), y)
    slope = jax.grad(lambda y: jaxmlr.fit(x, y, fit_intercept=True).coef[0])(y)
    assert_close(slope, (elapsed - elapsed.mean()) / (40 * elapsed.var()))
    assert jaxmlr.e_lr([1.0], x, stamps + 2) == pytest.approx(160)


@pytest.mark.slow
def test_int64_timestamps_beside_float32_outputs(x64):
    x, y = 1_700_000_000 + np.arange(6)[:, None], np.arange(6, dtype=np.float32)
    assert_close(jaxmlr.fit(x, y, fit_intercept=True).predict(x), y)


@given(st.floats(1e-20, 1e38), st.booleans())
def test_split_terms_add_up_exactly(value, negative):
    values = np.array([-value if negative else value])
    assert sum(np.asarray(term, float) for term in split(pack(values))) == values
    assert to_host(pack(values)) == values


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[:, 0]}, ValueError, r"x must be .* \(40,\).*x\[:, None\]"),
        ({"x": X[:, :0]}, ValueError, "at least one column"),
        ({"y": Y.T}, ValueError, r"y has shape \(2, 40\), but x has shape \(40, 3\)"),
        ({"y": Y[None]}, ValueError, "nothing broadcasts"),
        ({"y": None}, TypeError, "y must be an array"),
        ({"weights": np.ones((40, 1))}, ValueError, r"weights has shape \(40, 1\)"),
        ({"weights": 1.0}, ValueError, r"weights has shape \(\)"),
        ({"weights": np.ones(40, complex)}, TypeError, "weights is complex"),
        ({"ridge": np.ones(3)}, ValueError, r"ridge has shape \(3,\).*\(2,\)"),
        ({"rcond": [1, 2]}, ValueError, "rcond has shape"),
        ({"x": X.astype(str)}, TypeError, "x must hold numbers"),
        ({"x": pd.DataFrame(X).astype({0: str})}, TypeError, r"x\['0'\] must hold numbers"),
        ({"x": X.astype("datetime64[s]")}, TypeError, "datetime64"),
        ({"x": [[1, 2], [3]]}, ValueError, "x is not a rectangular array"),
        ({"x": scipy.sparse.csr_array(X)}, TypeError, "x is sparse"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxmlr.fit(**{"x": X, "y": Y, **arguments})


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2"])
def test_predict_reads_a_host_array_at_any_address(dtype, monkeypatch):
    monkeypatch.setattr(plan, "samples_per_prediction", lambda *_: 64)
    result, size = jaxmlr.fit(X, Y, fit_intercept=True), 333 * X.shape[1] * np.dtype(dtype).itemsize
    values = np.random.default_rng(0).integers(-9, 9, (333, X.shape[1]))
    for skipped in (0, 1, 8, 16, 40, 56):
        x = np.zeros(size + 64, np.uint8)[skipped : skipped + size].view(dtype).reshape(values.shape)
        x[...] = values
        assert_close(result.predict(x), values @ np.asarray(result.coef).T + np.asarray(result.intercept)[None])


def test_predict_and_fit_row_check_shapes():
    with pytest.raises(ValueError, match=r"x has shape \(40, 2\), but must be \(k, 3\)"):
        jaxmlr.fit(X, Y).predict(Y)
    with pytest.raises(ValueError, match="for several outputs use fit"):
        jaxmlr.fit_row(X, Y)


@pytest.mark.parametrize(
    "function", [jaxmlr.infer, jaxmlr.summarize, jaxmlr.fit_descent, lambda x, y: jaxmlr.fit_ridge_cv(x, y, [1.0])]
)
def test_no_function_drops_an_imaginary_part(function):
    with pytest.raises(TypeError, match="y is complex"):
        function(X, 1j * Y)
