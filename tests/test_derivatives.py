"""Derivatives against float64 differences of an independent solve."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from processors import pretend_processor
from reference import assert_close, largest_array, lstsq, problem

import jaxmlr

FIELDS = ("coef", "intercept", "row_errors", "r2", "predict")


def fields(x, y, weights, ridge):
    result = jaxmlr.fit(x, y, fit_intercept=True, weights=weights, ridge=ridge)
    return result.coef, result.intercept, result.row_errors, result.r2, result.predict(x[:2] + 1)


def reference_fields(x, y, weights, ridge):
    coef, intercept, errors = lstsq(x, y, fit_intercept=True, weights=weights, ridge=ridge)
    totals = lstsq(0 * x, y, fit_intercept=True, weights=weights)[2]
    return coef, intercept, errors, 1 - errors / totals, (x[:2] + 1) @ coef.T + intercept


def design(name):
    """x as left @ right, so that moving either factor keeps the rank."""
    d, rank, n = {"wide": (6, 6, 11), "wide deficient": (8, 3, 11), "duplicate": (20, 3, 4)}.get(name, (20, 4, 4))
    random = np.random.default_rng(0)
    left, right = random.integers(-8, 9, (d, rank)) / 4, random.integers(-8, 9, (rank, n)) / 4
    if name == "orthogonal":
        left, right = np.linalg.qr(left - left.mean(0))[0], np.eye(n)
    if name == "duplicate":
        right[:, 3] = right[:, 0]
    if name == "zero column":
        left, right = left[:, :3], np.eye(3, 4)
    if name == "ill-conditioned":
        right = np.geomspace(1, 1e-3, n)[:, None] * np.linalg.qr(right)[0]
    return left, right, random.normal(size=(d, 2))


DESIGNS = ["plain", "orthogonal", "duplicate", "zero column", "wide", "wide deficient", "ill-conditioned"]
OPTIONS = ["weights", "ridge", "ridges", "own weights"]


def setting(name, option, library):
    left, right, y = design(name)
    weights = 1 + np.abs(y) if option == "own weights" else np.ones(len(y)) + (name != "orthogonal") * y[:, 0] ** 2
    ridge = np.array([0.5, 2.0]) if option == "ridges" else np.array(0.3)

    def function(left, right, y, weights, ridge):
        return library(left @ right, y, weights, ridge if "ridge" in option else 0.0)

    return function, (left, right, y, weights, ridge)


def differences(function, point, direction, step=1e-7):
    ahead, behind = (function(*(p + s * v for p, v in zip(point, direction, strict=True))) for s in (step, -step))
    return [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]


def rounding_floors(name, option, direction, want):
    """How far each exact derivative moves when every entry of x moves by float32's ε.

    No float32 method does better than be exact for such an x, and the library's x is itself a rounded product.
    As for the fit, four times that is allowed. It is measured, since the terms that cancel differ between fields.
    """

    def shift(seed):
        def rounded(x, *rest):
            signs = np.random.default_rng(seed).choice([-1.0, 1.0], x.shape)
            return reference_fields(x * (1 + np.finfo(np.float32).eps * signs), *rest)

        moved = differences(*setting(name, option, rounded), direction)
        return [np.abs(a - b).max() for a, b in zip(moved, want, strict=True)]

    return 4 * np.max([shift(seed) for seed in range(8)], 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "option"),
    [(name, option) for at, name in enumerate(DESIGNS) for option in OPTIONS[at % 2 :: 2]]
    + [("ill-conditioned", "own weights"), ("duplicate", "own weights"), ("wide deficient", "weights")],
)
def test_float32_forward_and_reverse(name, option):
    function, point = setting(name, option, fields)
    random = np.random.default_rng(1)
    direction = tuple(random.normal(size=p.shape) for p in point)
    want = differences(setting(name, option, reference_fields)[0], point, direction)
    weights = tuple(random.normal(size=w.shape).astype(np.float32) for w in want)

    @jax.jit
    def both(point, direction):
        return jax.jvp(function, point, direction)[1], jax.vjp(function, *point)[1](weights)

    forward, reverse = both(point, direction)
    floors = rounding_floors(name, option, direction, want) if name == "ill-conditioned" else np.zeros(len(FIELDS))
    for field, got, expected, floor in zip(FIELDS, forward, want, floors, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4 * max(1, np.abs(expected).max()) + floor, err_msg=field)
    terms = np.concatenate([(w * e).ravel() for w, e in zip(weights, want, strict=True)])
    slack = 1e-4 * np.abs(terms).sum() + sum(np.abs(w).sum() * floor for w, floor in zip(weights, floors, strict=True))
    assert sum(map(np.vdot, reverse, direction)) == pytest.approx(terms.sum(), abs=slack)


@pytest.mark.slow
def test_a_large_derivative_skips_the_null_space_only_where_there_is_none(x64):
    def coef(left, right, y):
        return jax.vmap(lambda x: jaxmlr.fit(x, y, fit_intercept=True).coef)(left @ right)

    left, right, y = design("duplicate")
    full_left, full_right, _ = design("plain")
    with pretend_processor(None):  # for which every size is large
        for point in ((full_left[None], full_right, y), (left[None], right, y)):
            check_grads(jax.jit(coef), point, 2, eps=1e-6, atol=1e-6, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("plain", "own weights"),
        ("duplicate", "weights"),
        ("zero column", "ridges"),
        ("wide", "weights"),
        ("wide", "ridge"),
    ],
)
def test_float64_second_order(name, option, x64):
    function, point = setting(name, option, fields)
    check_grads(jax.jit(function), point, 2, eps=1e-6, atol=1e-6, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["duplicate", "zero column", "wide", "wide deficient"])
@pytest.mark.parametrize("ridge", [1e-4, 1.0])
def test_with_a_ridge_the_rank_may_change(name, ridge):
    left, right, y = design(name)
    x, direction = left @ right, np.random.default_rng(1).normal(size=(len(left), right.shape[1]))
    (want,) = differences(lambda x: lstsq(x, y, ridge=ridge)[:1], (x,), (direction,))
    x, y, direction = (jnp.asarray(a, jnp.float32) for a in (x, y, direction))
    assert_close(jax.jvp(lambda x: jaxmlr.fit(x, y, ridge=ridge).coef, (x,), (direction,))[1], want, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 3, 2), (4, 7, 2)])
def test_complex(shape, x64):
    point = problem(*shape, dtype=np.complex128)
    check_grads(jax.jit(lambda x, y: fields(x, y, None, 0.0)), point, 1, eps=1e-6, atol=1e-6, rtol=1e-6)


@pytest.mark.slow
def test_hidden_nan_and_invalid_outputs_leave_gradients_alone():
    x, y = problem(20, 3, 2)
    weights = np.ones(20, np.float32)

    def first_output(x, y, weights):
        result = jaxmlr.fit(x, y, fit_intercept=True, weights=weights)
        return result.coef[0].sum() + result.intercept[0] + result.r2[0] + result.row_errors[0]

    gradient = jax.jit(jax.grad(first_output, (0, 1, 2)))
    want = jax.block_until_ready(gradient(x[1:], y[1:], weights[1:]))
    x[0], y[0], weights[0], y[5, 1] = np.nan, np.inf, 0, np.nan
    for got, expected in zip(gradient(x, y, weights), want, strict=True):
        assert_close(got[1:], expected)
        assert not np.any(got[0])


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_extreme_units(unit):
    x, y = problem(20, 3, 2)
    gradient = jax.grad(lambda x, y: jaxmlr.fit(x, y).coef.sum(), (0, 1))
    for got, want in zip(gradient(unit * x, unit * y), gradient(x, y), strict=True):
        assert_close(unit * got, want)


@pytest.mark.slow
def test_any_nesting_of_transformations():
    x, y = map(jnp.asarray, problem(12, 3, 2, lead=(3,)))

    def normal_equations(x, y):
        return jnp.linalg.solve(x.T @ x, x.T @ y).T

    def nestings(coef):
        def loss(x, y):
            return jnp.sin(coef(x, y)).sum()

        def scanned(x):
            return jax.lax.scan(lambda total, xy: (total + jax.checkpoint(loss)(*xy), None), 0.0, (x, y))[0]

        return (
            jax.grad(scanned)(x),
            jax.jit(jax.vmap(jax.jit(jax.grad(loss))))(x, y),
            jax.grad(lambda x: jax.vmap(loss, (None, 0))(x, y).sum())(x[0]),
            jax.jacfwd(coef)(x[0], y[0]),
            jax.jit(jax.hessian(loss))(x[0], y[0]),
            jax.jit(jax.jacrev(jax.jacrev(loss), 1))(x[0], y[0]),
        )

    jax.tree.map(
        lambda a, b: assert_close(a, b, 1e-4), nestings(lambda x, y: jaxmlr.fit(x, y).coef), nestings(normal_equations)
    )
    batched = jax.grad(lambda x: jnp.sin(jaxmlr.fit(x, y).coef).sum())(x)
    assert_close(batched, jax.grad(lambda x: jnp.sin(jax.vmap(normal_equations)(x, y)).sum())(x), 1e-4)


@pytest.mark.slow
def test_many_outputs():
    x, y = problem(300, 100, 600)
    gradient = jax.grad(lambda x, y: jaxmlr.fit(x, y, fit_intercept=True).coef[:2].sum())
    assert_close(gradient(x, y), gradient(x, y[:, :2]))


def test_memory_is_linear_in_the_input():
    x, y = problem(50_000, 7, 11)

    def largest(coef):
        return largest_array(jax.jit(jax.grad(lambda x, y: coef(x, y).sum(), (0, 1))).lower(x, y))

    def with_a_copy_of_x_for_each_output(x, y):
        return jax.vmap(lambda y_k: jnp.linalg.pinv(x * (y_k > 0)[:, None]) @ y_k, 1)(y)

    assert largest(with_a_copy_of_x_for_each_output) >= 11 * x.size
    assert largest(lambda x, y: jaxmlr.fit(x, y, fit_intercept=True, weights=y > 0).coef) < 11 * x.size


def test_the_gradient_of_r2_holds_where_the_errors_leave_the_range():
    x, y = problem(20, 3, 2, noise=1)
    gradient = jax.jit(jax.grad(lambda x, y: jaxmlr.fit(x, y, fit_intercept=True).r2.sum()))
    want = gradient(x, y)
    assert np.abs(want).max() > 0.01
    for unit in (2.0**-70, 2.0**70):
        assert_close(gradient(x, unit * y), want)
