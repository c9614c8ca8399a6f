import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.stats
import statsmodels.api as sm
from jax.test_util import check_grads
from reference import assert_close, lstsq, problem, without_float64

import jaxmlr


@pytest.mark.parametrize(
    ("fit_intercept", "weighting", "dtype"),
    [
        (True, "shared", np.float32),
        pytest.param(False, "none", np.float32, marks=pytest.mark.slow),
        pytest.param(True, "own", np.float32, marks=pytest.mark.slow),
        pytest.param(True, "none", np.float64, marks=pytest.mark.slow),
        pytest.param(False, "shared", np.float64, marks=pytest.mark.slow),
        pytest.param(False, "own", np.float64, marks=pytest.mark.slow),
    ],
)
def test_agrees_with_statsmodels(fit_intercept, weighting, dtype, x64):
    x, y = problem(40, 4, 17, noise=5, offset=1, lead=(2,), dtype=dtype)
    each = np.random.default_rng(0).integers(0, 4, y.shape)
    weights = {"none": None, "shared": each[..., 3], "own": each}[weighting]
    result = jaxmlr.infer(x, y, fit_intercept=fit_intercept, weights=weights)
    w = np.ones(40) if weights is None else each[1, :, 3]
    design = sm.add_constant(x[1].astype(float), prepend=False) if fit_intercept else x[1].astype(float)
    want = sm.WLS(y[1, w > 0, 3].astype(float), design[w > 0], w[w > 0]).fit()
    pairs = {
        "stderr": want.bse[:4],
        "intercept_stderr": want.bse[4] if fit_intercept else np.nan,
        "t_values": want.tvalues[:4],
        "p_values": want.pvalues[:4],
        "residual_std": want.scale**0.5,
        "dof": want.df_resid,
    }
    for name, expected in pairs.items():
        np.testing.assert_allclose(getattr(result, name)[1, 3], expected, rtol=1e3 * np.finfo(dtype).eps, err_msg=name)


@pytest.mark.slow
def test_polynomial_design_keeps_its_digits(x64):
    x = np.linspace(-9, -3, 60)[:, None] ** np.arange(1, 8)
    y = np.random.default_rng(0).normal(size=60)
    with mpmath.workdps(80):
        design, target = mpmath.matrix(np.c_[x, np.ones(60)].tolist()), mpmath.matrix(y.tolist())
        inverse = (design.T * design) ** -1
        variance = mpmath.norm(target - design * inverse * design.T * target) ** 2 / 52
        want = [float(mpmath.sqrt(variance * inverse[j, j])) for j in range(8)]
    result = jaxmlr.infer(x, y, fit_intercept=True)
    np.testing.assert_allclose(np.append(result.stderr, result.intercept_stderr), want, rtol=1e-9)


@pytest.mark.slow
def test_p_values_with_a_million_samples():
    x, y = problem(1_000_000, 6, 1, noise=1000)
    result = jaxmlr.infer(x, y)
    np.testing.assert_allclose(result.p_values, 2 * scipy.stats.t.sf(np.abs(result.t_values), 999_994), rtol=1e-5)


@pytest.mark.slow
def test_p_values_without_float64_for_many_degrees_of_freedom():
    x, y = problem(500, 8, 4, noise=1000)
    with without_float64():
        summary = jaxmlr.summarize(x, y)
        for doublings in range(1, 15):
            summary = summary + summary
            if doublings % 7 == 0:
                # A negated y of almost the same weight cancels enough of the effect to keep t near one.
                copies = 2**doublings
                result = (summary + jaxmlr.summarize(x, -y, weights=np.full(500, copies - copies**0.5))).infer()
                t, dof = np.asarray(result.t_values, float), 500 * (copies + 1) - 8
                assert (result.dof == dof).all() and np.abs(t).min() < 0.5 < np.abs(t).max() < 5
                np.testing.assert_allclose(result.p_values, 2 * scipy.stats.t.sf(np.abs(t), dof), rtol=1e-4)


@pytest.mark.parametrize("level", [0, 1e4])
def test_an_idle_input_of_a_close_fit_is_not_significant(level):
    for seed in range(6):
        x, _ = problem(400, 4, 1, seed=seed)
        x[:, 0] = 1
        y = (x @ [level, 1.7, -0.6, 0]).astype(np.float32)[:, None]
        result = jaxmlr.infer(x, y)
        assert result.row_errors >= 0.97 * lstsq(x, y)[2] > 0
        assert (result.stderr > 0).all() and result.p_values[0, 3] > 1e-4


def test_a_flat_output_makes_no_input_significant():
    x, _ = problem(400, 4, 1)
    x[:, 0] = 1
    result = jaxmlr.infer(x, np.full((400, 1), 7.3, np.float32))
    assert not (result.p_values[0, 1:] < 1e-4).any()


@pytest.mark.parametrize("scale", [1e-70, 1e70])
def test_standard_errors_do_not_depend_on_the_scale_of_the_weights(scale):
    x, y = problem(40, 3, 2, noise=1)
    weights = 1.0 + np.arange(40) % 3
    plain, scaled = (jaxmlr.infer(x, y, weights=w) for w in (weights, scale * weights))
    assert_close(scaled.stderr, plain.stderr)
    assert_close(scaled.p_values, plain.p_values)


@pytest.mark.slow
def test_what_is_not_identified_is_nan():
    x, y = problem(40, 3, 1, offset=2)
    want = jaxmlr.infer(x, y[:, 0], fit_intercept=True)
    groups = np.eye(2, dtype=np.float32)[np.arange(40) % 2]
    for extra, unknown, intercept_known in [
        (x[:, [0, 0]], [0, 3, 4], True),
        (0 * groups, [3, 4], True),
        (1 + 0 * groups, [3, 4], False),
    ]:
        result = jaxmlr.infer(np.c_[x, extra], y[:, 0], fit_intercept=True)
        for name in ("stderr", "t_values", "p_values"):
            expected = np.where(np.isin(range(5), unknown), np.nan, np.r_[getattr(want, name), 0, 0])
            assert_close(getattr(result, name), expected)
        assert_close(result.intercept_stderr, want.intercept_stderr if intercept_known else np.nan)
        assert result.dof == 36
    trapped = jaxmlr.infer(np.c_[x, groups], y[:, 0], fit_intercept=True)
    assert np.isnan(trapped.stderr).tolist() == [False] * 3 + [True] * 2 and np.isnan(trapped.intercept_stderr)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_t_values_do_not_depend_on_units(unit):
    x, y = problem(40, 3, 2, noise=1)
    assert_close(jaxmlr.infer(unit * x, unit * y).t_values, jaxmlr.infer(x, y).t_values)


@pytest.mark.slow
def test_no_degrees_of_freedom():
    result = jaxmlr.infer(*problem(4, 9, 2))
    assert (result.dof == 0).all() and np.isnan(result.stderr).all() and np.isnan(result.residual_std).all()


@pytest.mark.slow
@pytest.mark.parametrize("own_weights", [False, True])
def test_derivatives_beside_unidentified_coefficients(own_weights, x64):
    x, y = problem(20, 3, 2, noise=3, offset=1, dtype=np.float64)

    @jax.jit
    def known_fields(x, y, weights):
        result = jaxmlr.infer(jnp.c_[x, 2 * x[:, 2]], y, fit_intercept=True, weights=weights)
        per_coefficient = (result.stderr[:, :2], result.t_values[:, :2], result.p_values[:, :2])
        return *per_coefficient, result.intercept_stderr, result.residual_std

    weights = 1 + np.abs(y if own_weights else y[:, 0])
    check_grads(known_fields, (x, y, weights), 1 if own_weights else 2, eps=1e-6, atol=1e-6, rtol=1e-6)
