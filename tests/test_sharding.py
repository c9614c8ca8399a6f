"""Eight simulated devices, and two real processes."""

import contextlib
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import assert_close, assert_fits, problem

import jaxmlr
from jaxmlr import _fit
from jaxmlr._inputs.problem import read_data
from jaxmlr._solve.options import Settings
from jaxmlr._transforms.entry import solve_problem
from jaxmlr._transforms.sharding import layout_of

D, N, M = 4000, 5, 8
LAYOUTS = {
    "samples": (P(None, ("a", "b")), P(None, ("a", "b"))),
    "outputs": (P(), P(None, None, ("a", "b"))),
    "problems": (P("a"), P("a")),
    "samples and outputs": (P(None, "a"), P(None, "a", "b")),
    "problems and samples": (P("a", "b"), P("a", "b")),
}


def make_mesh(axis_type):
    return jax.make_mesh((2, 4), ("a", "b"), (axis_type,) * 2, devices=jax.devices("cpu"))


def sharded(mesh, layout, *arrays):
    return [jax.device_put(a, NamedSharding(mesh, spec)) for a, spec in zip(arrays, LAYOUTS[layout], strict=True)]


def largest_exchange(lowered):
    """The most elements in any array that a collective of the compiled program gives."""
    collective = r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
    results = " ".join(re.findall(collective, lowered.compile().as_text()))
    return max((math.prod(map(int, dims.split(","))) for dims in re.findall(r"\[([\d,]+)\]", results)), default=0)


def everything(x, y):
    def loss(x, y):
        result = jaxmlr.fit(x, y, fit_intercept=True, ridge=np.linspace(0.1, 1, M))
        return (jaxmlr.e_mlr(0.5 * result.coef, x, y) + result.total_error).sum() + result.intercept.sum(), result

    gradients, result = jax.grad(loss, (0, 1), has_aux=True)(x, y)
    summary = jaxmlr.summarize(x, y)
    return result.coef, result.r2, result.predict(x), gradients, (summary + summary).fit().coef


@pytest.fixture(scope="module")
def data():
    x, y = problem(D, N, M, lead=(2,), offset=1)
    return x, y, jax.jit(everything)(x, y)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_explicit_meshes_never_gather_x(layout, data):
    *arrays, want = data
    mesh = make_mesh(AxisType.Explicit)
    with jax.set_mesh(mesh):
        x, y = sharded(mesh, layout, *arrays)
        jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), jax.jit(everything)(x, y), want)
        # With sharded outputs, each device holds a part of the gradient in x, and those have to be added.
        program = (lambda x, y: everything(x, y)[:3]) if "outputs" in layout else everything
        assert largest_exchange(jax.jit(program).lower(x, y)) < D // 8


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_eager_calls_on_deficient_weighted_data(axis_type, dtype, x64):
    x, y = problem(D, N, M, lead=(1,), offset=100, dtype=dtype)
    x[..., 1], x[..., 2] = x[..., 0], 0.1
    weights = (np.arange(D) > 1500)[None]
    x[~weights] = np.nan
    shards = sharded(make_mesh(axis_type), "samples", x, y)
    results = [
        jaxmlr.fit(*shards, fit_intercept=True, weights=weights),
        jaxmlr.summarize(*shards, weights=weights).fit(fit_intercept=True),
    ]
    for result in results:
        assert_fits(
            jax.tree.map(lambda leaf: np.asarray(leaf)[0], result), x[0], y[0], fit_intercept=True, weights=weights[0]
        )
    arrays = read_data(*shards, weights)
    static = {"settings": Settings.of(arrays, True), "layout": layout_of(arrays.problem())}
    solve = jax.jit(lambda problem: solve_problem(problem, solver=_fit.solve_rows, finish=_fit._fit_of, **static))
    assert 0 < largest_exchange(solve.lower(arrays.problem())) < D // 8


@pytest.mark.slow
def test_weights_for_each_output_and_inference():
    x, y = problem(D, N, M, lead=(1,), offset=1, noise=30)
    weights = np.random.default_rng(0).random(y.shape) > 0.3
    want = jaxmlr.infer(x, y, fit_intercept=True, weights=weights)
    got = jaxmlr.infer(
        *sharded(make_mesh(AxisType.Explicit), "samples and outputs", x, y), fit_intercept=True, weights=weights
    )
    assert_close(got.p_values, want.p_values, 1e-4)
    assert_close(got.predict(x), want.predict(x))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["samples", "problems"])
def test_auto_meshes_under_jit(layout, data):
    *arrays, want = data
    got = jax.jit(everything)(*sharded(make_mesh(AxisType.Auto), layout, *arrays))
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), got, want)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_inside_shard_map(axis_type, data):
    *arrays, want = data
    mesh = make_mesh(axis_type)
    got = jax.jit(jax.shard_map(everything, mesh=mesh, in_specs=P("a"), out_specs=P("a")))(
        *sharded(mesh, "problems", *arrays)
    )
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-4), got, want)


@pytest.mark.slow
@pytest.mark.parametrize("in_context", [False, True])
def test_vmap_over_a_sharded_axis(in_context, data):
    *arrays, want = data
    mesh = make_mesh(AxisType.Explicit)
    rows = jax.jit(jax.vmap(lambda x, y: jaxmlr.fit(x, y, fit_intercept=True, ridge=np.linspace(0.1, 1, M)).coef))
    with jax.set_mesh(mesh) if in_context else contextlib.nullcontext():
        shards = sharded(mesh, "problems", *arrays)
        assert_close(rows(*shards), want[0])
        assert largest_exchange(rows.lower(*shards)) < D // 8


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_other_solvers_accept_sharded_data(axis_type):
    x, y = problem(80, N, M, lead=(2,))
    for layout in ("samples and outputs", "problems"):
        shards = sharded(make_mesh(axis_type), layout, x, y)
        assert_close(jaxmlr.fit_descent(*shards).coef, jaxmlr.fit(x, y).coef)
        assert_close(jaxmlr.fit_ridge_cv(*shards, [1.0]).coef, jaxmlr.fit(x, y, ridge=1.0).coef)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tests = Path(__file__).parent
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(tests.parent)}
    commands = [[sys.executable, tests / "distributed_worker.py", str(port), str(rank)] for rank in range(2)]
    workers = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("agrees with the reference" in output for output in outputs)
