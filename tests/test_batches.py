"""Leading axes, weights for each output, and the caller's own transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreter import interpreted_kernels
from reference import array_shapes, assert_close, assert_fits, lstsq, problem

import jaxmlr
from jaxmlr import Status


def member(result, index):
    return jax.tree.map(lambda leaf: leaf[index], result)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("count", "d", "n"), [(9001, 12, 3), (301, 128, 16), (40, 5, 9)])
def test_each_member_has_its_own_rank_and_status(count, d, n, dtype, x64):
    x, y = problem(d, n, 2, lead=(count,), offset=1, dtype=dtype)
    clean = jaxmlr.fit(x.copy(), y, fit_intercept=True)
    singular = [*range(3, 40, 2), count - 1]
    x[singular, :, 1], x[singular, 1], x[2, 0, 0] = x[singular, :, 0], x[singular, 0], np.nan
    x[singular, :, 1] = x[singular, :, 0]
    result = jaxmlr.fit(x, y, fit_intercept=True)
    assert (result.status[2] == Status.INVALID_INPUT).all()
    for index in (0, 3, 37, count - 2, count - 1):
        assert_fits(member(result, index), x[index], y[index], fit_intercept=True)
        assert (result.rank[index] == np.linalg.matrix_rank(x[index] - x[index].mean(0), rtol=1e-6)).all()
    untouched = np.setdiff1d(range(count), [2, *singular])
    chex.assert_trees_all_equal(member(result, untouched), member(clean, untouched))
    assert_close(result.predict(x)[3], x[3] @ np.asarray(result.coef[3]).T + np.asarray(result.intercept[3]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("d", "n", "m"), [(3001, 20, 600), (50, 4, 6), (9, 14, 20)])
def test_each_output_is_fitted_on_its_own_samples(d, n, m, dtype, x64):
    x, y = problem(d, n, m, offset=3, dtype=dtype)
    y[np.random.default_rng(0).random(y.shape) < 0.2] = np.nan
    y[:, 0], y[2:, 1], y[0, 4:], y[0, 3], x[0, 0] = np.nan, np.nan, np.nan, 1, np.nan
    y[0, 1:3], x[: d // 2, 1], y[d // 2 :, 2] = np.nan, 7.3, np.nan
    weights = ~np.isnan(y)
    result = jaxmlr.fit(x, y, fit_intercept=True, weights=weights)
    assert result.status[:4].tolist() == [Status.RANK_DEFICIENT] * 3 + [Status.INVALID_INPUT]
    some = np.array([0, 1, 2, 4, 5, m - 1])
    coef, intercept, errors = lstsq(x, y[:, some], fit_intercept=True, weights=weights[:, some])
    assert_close(result.coef[some], coef, 1e3 * np.finfo(dtype).eps)
    np.testing.assert_allclose(result.row_errors[some], errors, rtol=1e-5, atol=1e-9)
    assert_close(result.predict(x[1:])[:, some], x[1:] @ coef.T + intercept)


def test_leading_axes_with_weights_and_ridges_for_each_output():
    x, y = problem(30, 4, 17, lead=(2, 3))
    x[1, 1, :, 3] = x[1, 1, :, 0]
    weights, ridge = np.random.default_rng(0).integers(0, 3, y.shape), np.linspace(0, 2, 17)
    result = jaxmlr.fit(x, y, fit_intercept=True, weights=weights, ridge=ridge)
    assert result.total_error.shape == (2, 3)
    for i in np.ndindex(2, 3):
        assert_fits(member(result, i), x[i], y[i], fit_intercept=True, weights=weights[i], ridge=ridge)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [jaxmlr.fit, jaxmlr.fit_descent])
def test_outputs_on_distant_samples_each_predict_accurately(solver):
    near = np.arange(30) >= 20
    x = np.where(near, 0.01 * np.sin(np.arange(30)), 1e6 + np.arange(30)).astype(np.float32)[:, None]
    y, weights = np.c_[x - 1e6, 100 * x], np.c_[~near, near]
    predictions = np.asarray(solver(x, y, fit_intercept=True, weights=weights).predict(x))
    np.testing.assert_allclose(predictions[weights], y[weights], atol=1e-5)


def test_no_problems():
    assert jaxmlr.fit(*problem(9, 3, 2, lead=(0,)), fit_intercept=True).coef.shape == (0, 2, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mapped", "m"), [("x", 2), ("y", 2), ("w", None), ("r", 2), ("yw", 2), ("yr", None), ("xy", None), ("xywr", 2)]
)
def test_vmap_over_any_arguments_equals_a_loop(mapped, m):
    x, y = problem(20, 3, 2, lead=(4,), offset=1)
    x[..., 2] = x[..., 0]
    arrays = {"x": x, "y": y if m else y[..., 0], "w": np.abs(x[..., 1]), "r": np.array([1, 2, 3, 4], np.float32)}
    arguments = [a if name in mapped else a[0] for name, a in arrays.items()]

    @jax.jit
    def fit(x, y, w, r):
        result = jaxmlr.fit(x, y, fit_intercept=True, weights=w, ridge=r)
        return result.coef, result.intercept, result.total_error, result.predict(x)

    together = jax.vmap(fit, [0 if name in mapped else None for name in arrays])(*arguments)
    for i in range(4):
        alone = fit(*(a[i if name in mapped else 0] for name, a in arrays.items()))
        jax.tree.map(assert_close, member(together, i), alone)


def test_vmapped_rows_factor_x_once():
    x, y = problem(50, 7, 11)
    rows = jax.jit(jax.vmap(lambda y_k: jaxmlr.fit_row(x, y_k), 1))
    assert_fits(rows(y), x, y)
    assert (7, 7, 11) not in array_shapes(rows.lower(y))
    assert (7, 7, 11) in array_shapes(jax.jit(jax.vmap(jaxmlr.fit_row)).lower(np.stack([x] * 11), y.T))


@pytest.mark.slow
def test_nested_vmaps_with_host_float64():
    x, y = problem(20, 3, 4, lead=(2,), offset=1)
    weights = np.random.default_rng(0).random((20, 4), np.float32)
    host = x[0].astype(float)

    def rows(x, y):
        return jax.vmap(lambda y_k, w: jaxmlr.fit_row(x, y_k, weights=w, fit_intercept=True), 1)(y, weights)

    assert_fits(member(jax.vmap(rows)(x, y), 1), x[1], y[1], weights=weights, fit_intercept=True)
    assert_fits(member(jax.vmap(lambda y: rows(host, y))(y), 1), host, y[1], weights=weights, fit_intercept=True)


@pytest.mark.slow
def test_scan_carries_a_fit():
    x, y = problem(20, 3, 2, lead=(4,))

    def step(previous, batch):
        return jaxmlr.fit(*batch), jaxmlr.e_mlr(previous.coef, *batch)

    last, errors = jax.lax.scan(step, jaxmlr.fit(x[0], y[0]), (jnp.asarray(x), jnp.asarray(y)))
    assert_fits(last, x[3], y[3])
    assert_close(errors, [((x[i] @ lstsq(x[j], y[j])[0].T - y[i]) ** 2).sum() for i, j in enumerate([0, 0, 1, 2])])


def test_new_values_trace_and_compile_nothing():
    def programs_built(d, seed):
        events = []

        def listen(event, _seconds, **_):
            events.append(event)

        x, y = problem(d, 3, 2, seed=seed)
        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            jaxmlr.fit(x, y, weights=np.abs(y[:, 0]), ridge=0.5 + seed, rcond=1e-6 * (1 + seed)).predict(x)
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        return [event for event in events if event.startswith("/jax/core/compile/")]

    assert programs_built(23, seed=0), "a new shape must show, or this test sees nothing"
    assert not programs_built(23, seed=1)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [90, 89])
def test_whole_fit_on_the_gpu_routes(capability):
    x, y = problem(300, 6, 2, lead=(3,), condition=10, offset=1)
    x[1, :, 5] = x[1, :, 0]
    with interpreted_kernels(capability) as kernels:
        batch = jax.block_until_ready(jaxmlr.fit(x, y, fit_intercept=True))
        weighted = jax.block_until_ready(jaxmlr.fit(x[1], y[1], weights=np.arange(300.0)))
        assert kernels
    for i in range(3):
        assert_fits(member(batch, i), x[i], y[i], fit_intercept=True)
    assert_fits(weighted, x[1], y[1], weights=np.arange(300.0))


@pytest.mark.slow
def test_no_problems_with_weights_for_each_output_or_in_a_summary():
    x, y = problem(9, 3, 2, lead=(0,))
    assert jaxmlr.fit(x, y, weights=np.ones_like(y)).coef.shape == jaxmlr.summarize(x, y).fit().coef.shape == (0, 2, 3)


@pytest.mark.slow
def test_a_weight_of_zero_hides_a_value_whose_square_overflows_from_many_outputs(x64):
    x, y = problem(50, 3, 16, dtype=np.float64)
    weights = np.ones_like(y)
    x[0], weights[0] = 1e200, 0
    assert_fits(jaxmlr.fit(x, y, weights=weights), x[1:], y[1:])
