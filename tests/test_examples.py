"""Every example runs, and shows what it says it shows."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from jaxmlr import Status

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    """The variables left by the example that the test is named after, run in an empty directory."""
    name, x64 = request.node.name.removeprefix("test_"), jax.config.jax_enable_x64
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    try:
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert (tmp_path / f"{name}.png").exists() == ("figure" in variables)
        yield SimpleNamespace(**variables)
    finally:
        jax.config.update("jax_enable_x64", x64)
        plt.close("all")


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.py"))


@pytest.mark.slow
def test_factor_model(example):
    assert example.has_gaps.sum() > 5
    for k, country in enumerate(example.changes):
        expected = sm.OLS(example.changes[country].to_numpy(), sm.add_constant(example.factors), missing="drop").fit()
        assert_allclose(example.t_values[k], expected.tvalues[1:], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_ridge_selection(example):
    assert example.test_error < 0.9 * example.plain_error
    assert example.chosen[3:-3, 3:-3].mean() > 2 * example.chosen[0].mean()


@pytest.mark.slow
def test_streamed_probe(example):
    x, y = (np.concatenate(part).astype(float) for part in zip(*example.batches(example.COPIES), strict=True))
    assert example.summary.count == len(x)
    assert_allclose(example.summary.fit(fit_intercept=True, ridge=10.0).coef, Ridge(10.0).fit(x, y).coef_, atol=1e-6)
    assert max(example.accuracies.values()) > 0.97


@pytest.mark.slow
def test_least_squares_layer(example):
    assert example.after > max(0.94, example.before + 0.1)
    assert example.trained["log_ridge"] != 0


@pytest.mark.slow
def test_descent_curve(example):
    for descent in example.descents.values():
        assert descent.status == Status.OK
        assert_allclose(descent.coef, example.closed_form.coef, rtol=1e-5)
    plain, momentum, conjugate = (int(descent.steps) for descent in example.descents.values())
    assert plain > 10 * momentum > 100 * conjugate
