import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import array_shapes, assert_close, assert_fits, error, lstsq, problem

import jaxmlr
from jaxmlr import Status


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("ridge", [0.0, np.array([0.1, 3.0])], ids=["plain", "ridges"])
def test_reaches_the_closed_form_in_any_units(ridge, dtype, x64):
    x, y = problem(500, 20, 2, condition=100, offset=5, dtype=dtype)
    units = np.geomspace(1e-3, 1e4, 20).astype(dtype)
    options = {"fit_intercept": True, "weights": np.arange(500) % 3, "ridge": ridge}
    result = jaxmlr.fit_descent(x * units, y, **options)
    coef, _, errors = lstsq(x * units, y, rcond=1e-15, **options)
    assert (result.status == Status.OK).all()
    assert_close(np.asarray(result.coef) * units, coef * units, 1e-6 if dtype == np.float32 else 1e-9)
    assert_close(result.history[result.steps :], np.full(2001 - result.steps, errors.sum()))
    assert result.history[0] > 2 * errors.sum()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(60, 8, 2), (6, 15, 2)])
def test_smallest_solution_from_any_start(shape):
    x, y = problem(*shape)
    x[:, 1], x[:, 2] = 64 * x[:, 0], 0
    for init in (np.zeros((2, shape[1])), np.ones((2, shape[1]))):
        result = jaxmlr.fit_descent(x, y, init=init)
        assert_fits(result, x, y)
        assert (result.status == Status.RANK_DEFICIENT).all() and (np.diff(result.history) <= 1e-6).all()


@pytest.mark.slow
def test_wide_data_builds_no_square_of_its_inputs():
    x, y = problem(9, 61, 2)
    x[:, 1] = 8 * x[:, 0]
    shapes = array_shapes(jax.jit(jaxmlr.fit_descent).lower(x, y))
    assert (9, 9) in shapes and (61, 61) not in shapes
    assert_fits(jaxmlr.fit_descent(x, y, fit_intercept=True), x, y, fit_intercept=True)


@pytest.mark.slow
def test_leading_axes_own_weights_and_bad_values():
    x, y = problem(40, 3, 3, lead=(2,), offset=2)
    weights = np.random.default_rng(0).integers(0, 3, y.shape)
    y[weights == 0], y[0, :, 1] = np.nan, np.nan
    result = jaxmlr.fit_descent(x, y, fit_intercept=True, weights=weights)
    assert result.status.tolist() == [[0, Status.INVALID_INPUT, 0], [0, 0, 0]]
    assert_fits(jax.tree.map(lambda leaf: leaf[1], result), x[1], y[1], fit_intercept=True, weights=weights[1])
    assert_close(result.predict(x), jaxmlr.fit(x, y, fit_intercept=True, weights=weights).predict(x))


@pytest.mark.slow
def test_too_few_steps_and_a_warm_start():
    x, y = problem(200, 10, 1, condition=100)
    short = jaxmlr.fit_descent(x, y[:, 0], max_steps=3)
    assert short.status == Status.NOT_CONVERGED and short.steps == 3 and short.history.shape == (4,)
    resumed = jaxmlr.fit_descent(x, y[:, 0], init=short)
    assert resumed.status == Status.OK
    assert_close(resumed.history[0], short.total_error)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_small_gradient_in_a_narrow_valley_is_not_convergence(dtype, x64):
    x, y = problem(24, 5, 1, dtype=dtype)
    weights = np.r_[np.ones(23), 1e10]
    result = jaxmlr.fit_descent(x, y, weights=weights, tol=1e-4)
    want = lstsq(x, y, weights=weights)[0]
    assert result.status == Status.OK and error(result.coef, want) < 1e-3
    # One step reaches the valley's floor, where the gradient has all but vanished.
    early = jaxmlr.fit_descent(x, y, weights=weights, tol=1e-4, max_steps=1)
    assert early.history[1] < 1e-6 * early.history[0] and error(early.coef, want) > 0.1
    assert early.status == Status.NOT_CONVERGED
    assert_close(jaxmlr.fit_descent(1e-10 * x, y, ridge=1e15).coef, (1e-10 * x.T @ y).T / 1e15)


@pytest.mark.parametrize(("d", "n", "steps"), [(12, 3, 92), (2, 50, 220), (500, 20, 2000)])
def test_the_default_number_of_steps_follows_the_size(d, n, steps):
    assert jax.eval_shape(jaxmlr.fit_descent, *problem(d, n, 2)).history.shape == (steps + 1,)


def test_an_offset_in_y_does_not_loosen_convergence():
    x, y = problem(200, 4, 1)
    y += 3e5
    want = lstsq(x, y, fit_intercept=True)[0]

    @jax.jit
    def descend(rate):
        return jaxmlr.fit_descent(x, y, fit_intercept=True, optimizer=optax.sgd(rate), max_steps=2000)

    crawling, steady = descend(1e-7), descend(1e-3)
    assert crawling.status == Status.NOT_CONVERGED and error(crawling.coef, want) > 0.1
    assert steady.status == Status.NOT_CONVERGED or error(steady.coef, want) < 1e-2
    conjugate = jaxmlr.fit_descent(x, y, fit_intercept=True)
    assert conjugate.status == Status.OK and error(conjugate.coef, want) < 1e-5


@pytest.mark.slow
def test_a_start_that_only_has_the_level_right_is_not_the_minimum():
    x, y = problem(200, 4, 1)
    y += 3e5
    level = jaxmlr.fit(0 * x, y, fit_intercept=True)
    for optimizer in (None, optax.sgd(1e-3)):
        result = jaxmlr.fit_descent(x, y, fit_intercept=True, init=level, optimizer=optimizer, max_steps=0)
        assert result.status == Status.NOT_CONVERGED


def test_sgd_is_the_textbook_method():
    x, y = problem(50, 3, 2, offset=1)
    coef, intercept, history = np.zeros((2, 3)), np.zeros(2), []
    for _ in range(20):
        residual = x @ coef.T + intercept - y
        history.append((residual**2).sum())
        coef, intercept = coef - 1e-3 * 2 * (residual.T @ x + 0.5 * coef), intercept - 1e-3 * 2 * residual.sum(0)
    result = jax.jit(
        lambda rate: jaxmlr.fit_descent(x, y, fit_intercept=True, ridge=0.5, optimizer=optax.sgd(rate), max_steps=20)
    )(1e-3)
    assert_close(result.coef, coef)
    assert_close(result.intercept, intercept)
    assert_close(result.history[:20], history)
    assert_close(result.row_errors, ((x @ coef.T + intercept - y) ** 2).sum(0))
    assert (result.status == Status.NOT_CONVERGED).all()


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [optax.sgd(3e-3), optax.adam(0.05), optax.lbfgs()], ids=["sgd", "adam", "lbfgs"])
def test_optimizers_converge_beside_an_invalid_output(optimizer):
    x, y = problem(50, 3, 3)
    y[0, 2] = np.nan
    result = jaxmlr.fit_descent(x, y, fit_intercept=True, optimizer=optimizer)
    assert result.status.tolist() == [Status.OK, Status.OK, Status.INVALID_INPUT]
    assert_close(result.coef[:2], lstsq(x, y[:, :2], fit_intercept=True)[0], 2e-4)


@pytest.mark.slow
def test_divergence_is_reported():
    result = jaxmlr.fit_descent(*problem(50, 3, 2), optimizer=optax.sgd(1.0))
    assert (result.status == Status.NOT_CONVERGED).all() and result.steps < 100


@pytest.mark.parametrize("optimizer", [None, optax.sgd(1e-3)], ids=["default", "sgd"])
def test_differentiating_is_a_clear_error(optimizer):
    x, y = problem(50, 3, 2)
    with pytest.raises(TypeError, match="fit_descent is not differentiable"):
        jax.grad(lambda y: jaxmlr.fit_descent(x, y, optimizer=optimizer).coef.sum())(jnp.asarray(y))


@pytest.mark.slow
def test_a_slow_row_or_problem_does_not_hold_back_the_others():
    x, y = problem(50, 3, 3, noise=0.01)
    y[:, 1], y[:, 2] = y[:, 0] + 1e4, 3  # an intercept whose updates are lost in rounding, and a constant output
    options = {"fit_intercept": True, "optimizer": optax.sgd(3e-3)}
    rows = jaxmlr.fit_descent(x, y, **options)
    assert rows.status[0] == rows.status[2] == Status.OK

    narrow = x * np.float32([1, 1, 0.01])
    alone = jaxmlr.fit_descent(x, y[:, 0], **options)
    both = jaxmlr.fit_descent(np.stack([x, narrow]), np.stack([y[:, 0]] * 2), **options)
    assert both.status.tolist() == [Status.OK, Status.NOT_CONVERGED] and both.steps[0] == alone.steps
    assert_close(both.history[0], alone.history)
