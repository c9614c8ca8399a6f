"""What `fit` returns: values, accuracy, rank and status."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import (
    array_shapes,
    assert_as_good_as_qr,
    assert_close,
    assert_fits,
    error,
    exact,
    lstsq,
    problem,
    without_float64,
)
from sklearn.datasets import load_digits

import jaxmlr
from jaxmlr import Status

SHAPES = {"tall": (61, 5, 3), "wide": (7, 19, 3)}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ridge", [0.7, np.array([0.0, 0.1, 30.0])], ids=["ridge", "ridges"])
def test_complex_data_matches_svd_with_weights_and_intercept(dtype, shape, ridge, x64):
    x, y = problem(*SHAPES[shape], offset=2, dtype=dtype)
    options = {"fit_intercept": True, "weights": np.arange(len(x)) % 4, "ridge": ridge}
    result = jaxmlr.fit(x, y, **options)
    assert result.coef.dtype == dtype and result.row_errors.dtype == x.real.dtype
    assert_fits(result, x, y, 100 * np.finfo(dtype).eps, **options)
    assert_close(result.predict(x), x @ np.asarray(result.coef).T + np.asarray(result.intercept))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "dtype", "weighted", "ridge"),
    [
        (400, np.float32, False, np.linspace(0, 2, 1100)),
        (400, np.float32, True, 0.0),
        (400, np.float64, True, np.linspace(0.5, 2, 1100)),
        (400, np.complex128, False, 0.0),
        (96, np.float32, False, 0.5),
        (96, np.float64, False, 0.5),
        (50, np.float32, False, 0.0),
    ],
)
def test_far_more_outputs_than_inputs(d, dtype, weighted, ridge, x64):
    x, y = problem(d, 130, 1100, condition=10, noise=np.geomspace(1e-3, 100, 1100), offset=0.5, dtype=dtype)
    x[:, 3] = x[:, 2] if weighted else x[:, 3]
    y[1, 1] = np.nan
    options = {"fit_intercept": True, "weights": np.arange(d) % 3 if weighted else None}
    result = jaxmlr.fit(x, y, ridge=ridge, **options)
    np.testing.assert_array_equal(result.status == Status.INVALID_INPUT, np.arange(1100) == 1)
    for k in (0, 2, 600, 1099):
        row = jax.tree.map(lambda leaf, k=k: leaf[k : k + 1] if leaf.shape[:1] == (1100,) else leaf, result)
        assert_fits(row, x, y[:, [k]], 300 * np.finfo(dtype).eps, ridge=np.broadcast_to(ridge, 1100)[k], **options)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(30_011, 9, 2), (2050, 512, 3), (300, 20, 1500), (300, 100, 600)])
@pytest.mark.parametrize("condition", [1, 1e2, 1e4])
def test_float32_is_as_good_as_qr(shape, condition):
    x, y = problem(*shape, condition=condition, noise=1e-3)
    assert_as_good_as_qr(jaxmlr.fit(x, y).coef[:3], x, y[:, :3])


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1e-3, 10])
@pytest.mark.parametrize("condition", [1, 1e3, 3e4, 1e6, 1e11])
def test_float64_is_as_good_as_qr(condition, noise, x64):
    x, y = problem(300, 8, 4, condition=condition, noise=noise, dtype=np.float64)
    result = jaxmlr.fit(x, y)
    assert_as_good_as_qr(result.coef, x, y)
    assert (result.status == Status.OK).all()


@pytest.mark.slow
@pytest.mark.parametrize("condition", [1e3, 1e9])
def test_float64_with_many_outputs_is_as_good_as_qr(condition, x64):
    x, y = problem(400, 100, 600, condition=condition, noise=1e-9, dtype=np.float64)
    assert_as_good_as_qr(jaxmlr.fit(x, y).coef[:8], x, y[:, :8])


@pytest.mark.slow
def test_route_without_float64_is_as_good_as_qr():
    with without_float64():
        for condition in (1, 30, 1e3, 1e4):
            x, y = problem(30_011, 9, 4, condition=condition, noise=1e-3)
            assert_as_good_as_qr(jaxmlr.fit(x, y).coef, x, y)
        seconds = 1_700_000_000 + np.arange(6)[:, None]
        assert_close(jaxmlr.fit(seconds, 2 * np.arange(6), fit_intercept=True).coef, [2.0])
        x, y = problem(61, 5, 3)
        x[:, 4] = x[:, 0]
        assert_fits(jaxmlr.fit(1e25 * x, y), 1e25 * x, y)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_float64_whose_squares_leave_the_range(unit, x64):
    x, y = problem(61, 5, 3, dtype=np.float64)
    units = np.array([1, unit, 1, 1, 1])
    assert_close(np.asarray(jaxmlr.fit(x * units, y).coef) * units, lstsq(x, y)[0], 1e-13)
    assert_close(jaxmlr.fit(x * unit, y * unit).coef, lstsq(x, y)[0], 1e-13)
    assert_close(jaxmlr.fit(x[:3] * unit, y[:3] * unit).coef, lstsq(x[:3], y[:3])[0], 1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(50, 30, 2), (8, 30, 2)])
@pytest.mark.parametrize("ridge", [0.0, 1e-3, np.array([1e-3, 10.0])], ids=["plain", "ridge", "ridges"])
def test_badly_scaled_columns_under_a_ridge_or_a_tie(shape, ridge):
    x, y = problem(*shape)
    x[:, [3, 11]] *= 1e9
    x[:, 20] *= 1e-6
    x[:, 5] = x[:, 4]
    result = jaxmlr.fit(x, y, ridge=ridge, fit_intercept=True)
    for k, penalty in enumerate(np.broadcast_to(ridge, 2)):
        want = exact(x, y[:, [k]], fit_intercept=True, ridge=penalty)[0]
        np.testing.assert_allclose(result.coef[k], want, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("ridge", [0.0, 1.0])
def test_wide_float64_with_offset_columns(ridge, x64):
    x, y = problem(6, 9, 1, dtype=np.float64)
    x[:, :4] += 1e7
    assert_close(jaxmlr.fit(x, y, ridge=ridge).coef, exact(x, y, ridge=ridge), 1e-7)


@pytest.mark.slow
def test_tiny_errors_of_host_float64():
    x, y = problem(200, 3, 2, noise=1e-9, dtype=np.float64)
    np.testing.assert_allclose(jaxmlr.fit(x, y).row_errors, lstsq(x, y)[2], rtol=1e-5)


@pytest.mark.slow
def test_dependence_up_to_rounding_is_found_and_does_not_leak():
    random = np.random.default_rng(0)
    metres, small = 5 + random.normal(size=80), 1e-5 * random.normal(size=80)
    x = np.c_[metres, metres + 1000.3, small].astype(np.float32)
    result = jaxmlr.fit(x, 6 * metres + 1e5 * small, fit_intercept=True)
    np.testing.assert_allclose(result.coef, [3, 3, 1e5], rtol=1e-3)
    assert result.rank == 2 and result.status == Status.RANK_DEFICIENT


@pytest.mark.slow
def test_one_hot_float64_with_many_samples(x64):
    labels = np.random.default_rng(0).integers(0, 12, 200_000)
    x, y = np.eye(12)[labels], labels[:, None] ** 2.0
    result = jaxmlr.fit(x, y, fit_intercept=True)
    assert result.rank == 11
    assert_close(result.coef, [np.arange(12) ** 2 - np.mean(np.arange(12) ** 2)], 1e-12)


@pytest.mark.slow
def test_stiff_and_hidden_samples_far_down():
    x, y = problem(600_011, 3, 1, offset=100)
    weights = np.r_[np.zeros(300_000), np.ones(300_010), 1e12]
    x[:300_000] = np.nan
    assert_fits(jaxmlr.fit(x, y, fit_intercept=True, weights=weights), x, y, fit_intercept=True, weights=weights)


def test_rcond_drops_weak_directions():
    x, y = problem(61, 5, 3)
    x[:, 1] = x[:, 0] + 1e-4 * x[:, 1]
    assert (jaxmlr.fit(x, y).rank == 5).all()
    assert (jaxmlr.fit(x, y, rcond=1e-3).rank == 4).all()


def test_a_ridge_makes_the_answer_unique():
    x, y = problem(61, 5, 3)
    x[:, 1], x[:, 2] = x[:, 0], 0
    for ridge in (1e-3, 1e-9, 1e-30):
        result = jaxmlr.fit(x, y, ridge=ridge)
        assert_close(result.coef, exact(x, y, ridge=ridge))
    assert (jaxmlr.fit(x, y, ridge=1e-3).status == Status.OK).all()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
def test_digits_top_half_to_bottom_half(dtype):
    images = load_digits().data.astype(dtype)
    x, y = images[:, :32], images[:, 32:]
    result = jaxmlr.fit(x, y)
    assert (result.rank == 31).all() and (result.status == Status.RANK_DEFICIENT).all()
    assert_close(result.coef, lstsq(x, y)[0])


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_a_bad_ridge_touches_only_its_output(shape):
    x, y = problem(*SHAPES[shape])
    clean = jaxmlr.fit(x, y, ridge=np.ones(3))
    for value in (np.nan, np.inf, -1):
        result = jaxmlr.fit(x, y, ridge=np.array([1.0, value, 1.0]))
        assert result.status.tolist() == [Status.OK, Status.INVALID_INPUT, Status.OK]
        for field in ("coef", "intercept", "row_errors", "r2"):
            assert_close(getattr(result, field), np.where([1, 0, 1], getattr(clean, field).T, np.nan).T)


def test_no_samples_give_zeros_and_no_r2():
    result = jaxmlr.fit(*problem(0, 3, 2), fit_intercept=True)
    for field in (result.coef, result.intercept, result.row_errors, result.rank):
        assert not np.any(field)
    assert np.isnan(result.r2).all() and (result.status == Status.RANK_DEFICIENT).all()


def test_single_output_drops_its_axis():
    x, y = problem(61, 5, 3)
    row, rows = jaxmlr.fit_row(x, y[:, 1], fit_intercept=True), jaxmlr.fit(x, y, fit_intercept=True)
    chex.assert_shape([row.intercept, row.row_errors, row.r2, row.rank, row.status, row.total_error], ())
    assert_close(row.coef, rows.coef[1])
    assert_close(row.predict(x), rows.predict(x)[:, 1])


@pytest.mark.slow
def test_wide_data_builds_no_square_of_its_inputs():
    x, y = problem(20, 50, 2)
    x = np.tile(x, 1200)
    assert error(jaxmlr.fit(x, y).predict(x), y) < 1e-5

    def has_square(coef):
        return (60_000, 60_000) in array_shapes(jax.jit(jax.grad(lambda x: coef(x).sum())).lower(x))

    assert has_square(lambda x: jnp.linalg.solve(x.T @ x, x.T @ y))
    assert not has_square(lambda x: jaxmlr.fit(x, y).coef)


@pytest.mark.slow
def test_caller_settings_change_nothing():
    x, y = map(jnp.asarray, problem(61, 5, 3, condition=1e3))
    loss = jax.grad(lambda x: jaxmlr.infer(x, y, fit_intercept=True, weights=jnp.ones(61, int)).t_values.sum())
    with jax.default_matmul_precision("bfloat16"), jax.numpy_dtype_promotion("strict"):
        strict = loss(x)
    np.testing.assert_array_equal(strict, loss(x))
    with jax.disable_jit():
        assert_fits(jaxmlr.fit(x, y), x, y)
    assert not jax.config.jax_enable_x64


def test_prints_a_summary():
    text = repr(jaxmlr.fit(*problem(61, 5, 3)))
    assert text.startswith("Fit(coef=float32[3, 5], total_error=") and text.endswith("status: 3 OK)")


@pytest.mark.slow
def test_an_exact_tie_between_columns_in_very_different_units():
    random = np.random.default_rng(0)
    base, flag = random.integers(0, 10**4, 5000), np.arange(5000) < 50
    x = np.c_[base, flag, base + flag].astype(np.float32)
    y = (base / 1e4 + 3 * flag + 0.1 * random.normal(size=5000)).astype(np.float32)[:, None]
    assert_close(jaxmlr.fit(x, y, fit_intercept=True).coef, lstsq(x, y, fit_intercept=True)[0], 1e-3)


def test_a_map_over_a_whole_fit_is_followed():
    x, y = problem(61, 5, 3, offset=100)
    doubled = jax.tree.map(lambda leaf: 2 * leaf, jaxmlr.fit(x, y, fit_intercept=True))
    assert_close(doubled.predict(x), x.astype(float) @ np.asarray(doubled.coef).T + np.asarray(doubled.intercept))
