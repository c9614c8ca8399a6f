"""What can be checked of other devices, and of huge arrays, without running on them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmlr
from jaxmlr.__main__ import main

CALLS = {
    "fit": lambda x, y: jaxmlr.fit(x, y, fit_intercept=True, ridge=jnp.ones(y.shape[1])),
    "wide": lambda x, y: jaxmlr.fit(x[:9], y[:9], ridge=1.0),
    "batch": lambda x, y: jaxmlr.fit(x.reshape(512, -1, 16), y.reshape(512, -1, 20)),
    "gaps": lambda x, y: jaxmlr.infer(x, y, fit_intercept=True, weights=~jnp.isnan(y)),
    "gradient": jax.grad(lambda x, y: jaxmlr.e_mlr(jaxmlr.fit(x, y).coef, x, y)),
    "descent": jaxmlr.fit_descent,
    "folds": lambda x, y: jaxmlr.fit_ridge_cv(x, y, jnp.ones(3)),
    "loo": lambda x, y: jaxmlr.fit_ridge_cv(x, y, jnp.ones(3), folds="loo"),
    "summary": lambda x, y: (jaxmlr.summarize(x, y) + jaxmlr.summarize(x, y)).infer(),
}


def shapes(d, n, m):
    return jax.ShapeDtypeStruct((d, n), np.float32), jax.ShapeDtypeStruct((d, m), np.float32)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "fit")) for name in CALLS])
def test_lowers_with_float64_only_where_there_is_any(name, platform):
    text = jax.jit(CALLS[name]).trace(*shapes(65_536, 16, 20)).lower(lowering_platforms=(platform,)).as_text()
    assert ("f64" in text) == (platform == "cuda")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scratch_does_not_grow_with_the_samples(dtype, x64):
    def scratch(d):
        arrays = (
            jax.ShapeDtypeStruct((d, 64), dtype),
            jax.ShapeDtypeStruct((d, 16), dtype),
            jax.ShapeDtypeStruct((d,), dtype),
        )
        program = jax.jit(lambda x, y, w: jaxmlr.fit(x, y, fit_intercept=True, weights=w)).lower(*arrays).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(2**26) <= 1.1 * scratch(2**23)  # the larger x has 2^32 elements


@pytest.mark.slow
def test_demonstration(capsys):
    main(["-d", "500", "-n", "4", "-m", "2"])
    output = capsys.readouterr().out
    assert "Device:" in output and "Route: " in output and "E_MLR = " in output
    assert float(output.split("differ by at most")[1]) < 1e-5
