import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from processors import pretend_processor, this_processor
from reference import array_shapes, assert_close, problem

import jaxmlr


@given(st.integers(0, 2**31), st.sampled_from([None, (2, 30), (2, 30, 3)]), st.sampled_from([np.float32, np.complex64]))
def test_errors_match_the_formula(seed, weights_shape, dtype):
    x, y = problem(30, 4, 3, lead=(2,), dtype=dtype, seed=seed)
    coef, intercept = x[:, :3], y[:, 0]
    weights = weights_shape and np.random.default_rng(seed).random(weights_shape, np.float32)
    each = np.ones((2, 30, 1)) if weights is None else weights.reshape(2, 30, -1)
    want = (each * np.abs(x @ coef.mT + intercept[:, None] - y) ** 2).sum(1)
    assert_close(jaxmlr.row_errors(coef, x, y, intercept=intercept, weights=weights), want)
    assert_close(jaxmlr.e_mlr(coef, x, y, intercept=intercept, weights=weights), want.sum(1))
    first = jaxmlr.e_lr(coef[:, 0], x, y[..., 0], intercept=intercept[:, 0], weights=each[..., 0])
    assert_close(first, want[:, 0])


@pytest.mark.slow
def test_differentiable_in_every_argument(x64):
    x, y = problem(30, 4, 3, dtype=np.float64)
    check_grads(lambda a, x, y, b, w: jaxmlr.e_mlr(a, x, y, intercept=b, weights=w), (x[:3], x, y, y[0], 1 + y**2), 2)


def test_zero_weight_hides_nan_from_values_and_gradients():
    x, y = problem(30, 4, 3)
    coef, weights = x[:3].copy(), np.ones((30, 3), np.float32)
    weights[5], weights[6, 1] = 0, 0
    loss = jax.value_and_grad(lambda *arrays: jaxmlr.e_mlr(*arrays[:3], weights=arrays[3]), (0, 1, 2, 3))
    clean = loss(coef, x.copy(), y.copy(), weights)
    x[5], y[5], y[6, 1] = np.nan, np.inf, np.nan
    value, (*gradients, in_weights) = loss(coef, x, y, weights)
    jax.tree.map(assert_close, (value, gradients), (clean[0], list(clean[1][:3])))
    assert_close(in_weights, np.where(weights > 0, clean[1][3], 0))


def test_a_weight_of_zero_has_its_true_derivative():
    x, y = problem(30, 4, 3)
    gradient = jax.grad(lambda weights: jaxmlr.e_mlr(x[:3], x, y, weights=weights))(jnp.arange(30.0) % 2)
    assert_close(gradient, ((x @ x[:3].T - y) ** 2).sum(1))


def test_bad_values_touch_only_their_outputs():
    x, y = problem(30, 4, 3)
    weights = np.ones((30, 3))
    weights[4, 0], weights[5, :2], x[5, 0] = -1, 0, np.nan
    np.testing.assert_array_equal(np.isnan(jaxmlr.row_errors(x[:3], x, y, weights=weights)), [True, False, True])


def test_full_precision_by_default_and_no_copy_of_x_for_each_row():
    x, y = problem(30, 4, 3)
    gradient = jax.grad(lambda a, **options: jaxmlr.e_mlr(a, x, y, weights=jnp.abs(y), **options))
    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(gradient).lower(x[:3]).as_text()
    assert "HIGHEST" in text and "DEFAULT" not in text
    assert (3, 4, 30) not in array_shapes(jax.jit(gradient).lower(x[:3]))
    assert (3, 4, 30) in array_shapes(jax.jit(lambda a: (a[:, None] * x[None]).sum(-1)).lower(x[:3]))
    assert "HIGHEST" not in jax.jit(lambda a: gradient(a, precision="default")).lower(x[:3]).as_text()


def test_shapes_are_checked():
    x, y = problem(30, 4, 3)
    with pytest.raises(ValueError, match=r"coef has shape \(4, 3\), but must be \(3, 4\)"):
        jaxmlr.e_mlr(x[:3].T, x, y)
    with pytest.raises(ValueError, match=r"intercept has shape \(\)"):
        jaxmlr.e_mlr(x[:3], x, y, intercept=1.0)
    with pytest.raises(ValueError, match="row_errors"):
        jaxmlr.e_lr(x[0], x, y)


@pytest.fixture(params=[this_processor, lambda: None], ids=["kernel", "xla"])
def as_if_large(request):
    with pretend_processor(target := request.param()):
        yield target is not None


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_loss_has_the_gradient_of_the_formula(as_if_large, dtype):
    x, y = problem(300, 11, 3, dtype=dtype)
    coef, intercept, weights = (a.astype(np.float32) for a in (x[:3], y[0], np.arange(300) % 3))
    r = x @ coef.T + intercept - y
    want = (weights @ r**2).sum(), 2 * (weights * r.T) @ x, 2 * weights @ r
    x[3], y[6, 1] = np.nan, np.inf
    loss = jax.value_and_grad(lambda a, b, w: jaxmlr.e_mlr(a, x, y, intercept=b, weights=w), (0, 1))
    assert ("jaxmlr_SlopesKernel" in jax.jit(loss).lower(coef, intercept, weights).as_text()) == as_if_large
    jax.tree.map(assert_close, jax.tree.leaves(loss(coef, intercept, weights)), list(want))
    assert_close(jaxmlr.e_mlr(coef, x, y, intercept=intercept, weights=weights), want[0])
    for bad in (-1, np.nan):
        weights[7] = bad
        assert np.isnan(loss(coef, intercept, weights)[0])


@pytest.mark.slow
def test_a_large_loss_has_every_other_derivative(as_if_large, x64):
    x, y = problem(30, 4, 3, dtype=np.float64)
    weights = 1 + y[:, 0] ** 2

    def gradient(a, x, w):
        return jax.grad(lambda a: jaxmlr.e_mlr(a, x, y, weights=w))(a)

    check_grads(lambda a, b: jaxmlr.row_errors(a, x, y, intercept=b, weights=weights), (x[:3], y[0]), 2)
    check_grads(gradient, (x[:3], x, weights), 1)
    check_grads(lambda x, y, w: jaxmlr.e_mlr(x[:3], x, y, weights=w), (x, y, 1 + y**2), 1)
    rows = jax.vmap(jax.grad(lambda a, y_k: jaxmlr.e_lr(a, x, y_k, weights=weights)), (0, 1))(x[:3], y)
    assert_close(rows, gradient(x[:3], x, weights))


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_large_sharded_loss_gathers_nothing(axis_type):
    x, y = problem(320, 4, 3)
    coef, mesh = x[:3], jax.make_mesh((4,), ("samples",), axis_types=(axis_type,))
    gradient = jax.jit(jax.grad(lambda a, x, y: jaxmlr.e_mlr(a, x, y, weights=y[:, 0] > 0)))
    with pretend_processor(this_processor()), jax.set_mesh(mesh):
        shards = jax.device_put((x, y), jax.P("samples"))
        text = gradient.lower(coef, *shards).compile().as_text()
        assert_close(gradient(coef, *shards), 2 * ((y[:, 0] > 0) * (x @ coef.T - y).T) @ x)
    assert "all-reduce" in text and "all-gather" not in text


@pytest.mark.slow
def test_it_exports_for_any_number_of_samples():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("k, 4"), np.float32)
    exported = jax.export.export(jax.jit(lambda x: jaxmlr.e_mlr(jnp.ones((2, 4)), x, x[:, :2])))(shape)
    assert exported.call(np.ones((5, 4), np.float32)) == 5 * 2 * 3**2
