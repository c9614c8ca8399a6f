"""The CPU's kernels, beyond the contract that test_routes.py holds them to."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processors import pretend_processor, this_processor, with_avx2_alone
from reference import assert_close, lstsq

import jaxmlr
from jaxmlr._backends.cholesky import inverse_cholesky
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.routes import residual_products, triangle_by_kernel
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.programs import ledger, own_numerics

pytest.importorskip("llvmlite")


def data(d=6000, n=11, m=3, dtype=np.float32):
    random = np.random.default_rng(d)
    x = random.normal(3, 2, (d, n))
    return x.astype(dtype), (x @ random.normal(size=(n, m)) + random.normal(size=(d, m))).astype(dtype)


def run_alone(job, **environment):
    this_processor()
    command = [sys.executable, "-m", "tests.cpu_kernel_worker", job]
    root, environment = Path(__file__).parents[1], os.environ | environment
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.split()


@pytest.mark.slow
@pytest.mark.parametrize("job", ["guard_pages", "forked_child", "without_llvmlite"])
def test_in_a_process_of_its_own(job):
    assert run_alone(job) == ["done"]


@pytest.mark.slow
def test_programs_can_be_kept_between_runs(tmp_path):
    settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    assert [run_alone("kept_between_runs", **settings)[0] for _ in range(2)] == ["False", "True"]


@pytest.mark.slow
@pytest.mark.parametrize("target", [this_processor, with_avx2_alone, lambda: None], ids=["here", "avx2", "xla"])
def test_exact_slopes_survive_cancellation(target, x64):
    random = np.random.default_rng(0)
    x, y = random.uniform(1, 2, (2, 600, 2))
    y[300:] *= -1
    y[-1] -= x[:, 0] @ y / x[-1, 0]  # so that the first slope is only rounding
    model, lengths = np.outer([0, 0, 0, 1 / 512], [1, 1]), np.array([40.0, 40, 25])
    with pretend_processor(target()), own_numerics():
        slopes = jax.jit(lambda *a: residual_products(*a, True, Machine("cpu")))(Samples(x, y), model, lengths)
    want = [float(sum(Fraction(a) * Fraction(b) for a, b in zip(x[:, 0], y_k, strict=True)) / 512) for y_k in y.T]
    np.testing.assert_allclose((slopes.heads + slopes.tails)[:, 0], want, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("target", [this_processor, with_avx2_alone], ids=["here", "avx2"])
@pytest.mark.parametrize("n", [5, 8, 17, 43, 300])
def test_elimination_inverts_the_cholesky_factor(target, n, x64):
    x, units = np.random.default_rng(n).normal(size=(4, 3 * n, n)), np.geomspace(1e-50, 1e50, n)
    grams = x.mT @ x * units * units[:, None]
    grams[0, -1, -1] *= -1
    with pretend_processor(target()), own_numerics():
        program = jax.jit(jax.vmap(lambda gram: inverse_cholesky(gram, Machine("cpu", members=4)))).lower(grams)
        assert "jaxmlr_EliminationKernel" in program.as_text()
        indefinite, *factors = np.asarray(program.compile()(grams))
    assert not np.isfinite(indefinite).all()
    np.testing.assert_allclose(units[:, None] * factors, np.linalg.inv(np.linalg.cholesky(x.mT @ x)).mT[1:], atol=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("target", [this_processor, with_avx2_alone], ids=["here", "avx2"])
@pytest.mark.parametrize("shape", [(100_003, 5, 2), (3000, 70, 9), (30, 40, 1)])
def test_the_triangle_has_the_cross_products_of_the_samples_in_any_units(target, shape, x64):
    (x, y), (d, n, m) = data(*shape, np.float64), shape
    weights, units = np.arange(d) % 5 / 3, np.geomspace(1e-200, 1e200, n + m)
    columns = np.sqrt(weights.astype(np.longdouble))[:, None] * np.c_[np.ones(d), x, y]
    x[0], y[5] = np.nan, np.inf
    samples = Samples(x * units[:n], y * units[n:], weights, np.zeros(n), np.zeros(m))
    with pretend_processor(target()), own_numerics():
        triangle, explained, rest = map(
            np.asarray, jax.jit(lambda s: triangle_by_kernel(s, n, Machine("cpu")))(samples)
        )
    lines = np.block([[triangle, explained], [np.zeros(n + 1), rest]]) / np.r_[1, units].astype(np.longdouble)
    assert not np.tril(lines, -1).any()
    np.testing.assert_allclose(lines[:, : n + 1].T @ lines, columns[:, : n + 1].T @ columns, 1e-14, 1e-12 * d)
    np.testing.assert_allclose((lines**2).sum(0), (columns**2).sum(0), 1e-14)


def test_the_kernels_compile_for_neon():
    from jaxmlr._backends.cpu import native
    from jaxmlr._backends.cpu.elimination import EliminationKernel
    from jaxmlr._backends.cpu.layout import Stored
    from jaxmlr._backends.cpu.panel import Form
    from jaxmlr._backends.cpu.processor import Processor
    from jaxmlr._backends.cpu.slopes import SlopesKernel
    from jaxmlr._backends.cpu.sums import SumsKernel
    from jaxmlr._backends.cpu.triangle import TriangleKernel

    stored = Stored(11, np.dtype("f4"), True), Stored(3, np.dtype("f2")), Stored(1, np.dtype(bool))
    form = Form(*stored, 64, Processor("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 4))
    for kernel, operands in ((SumsKernel(form, True), 4), (SlopesKernel(form), 7)):
        code = native.machine_code(kernel, operands, "kernel")
        assert code[:4] == b"\x7fELF" and code[18] == 183  # the number of AArch64
        words = np.frombuffer(code, "<u4", len(code) // 4)
        assert (words & 0xFFE0F400 == 0x4FC01000).sum() >= 24  # a tile of fmla v.2d, v.2d, v.d[i]
    for kernel, operands in ((EliminationKernel(11, form.processor), 1), (TriangleKernel(form, True, 12), 4)):
        assert native.machine_code(kernel, operands, "kernel")[18] == 183


def misaligned(values):
    return np.frombuffer(b"\0" + values.tobytes(), values.dtype, offset=1).reshape(values.shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    "arrange",
    [np.asfortranarray, misaligned, lambda a: np.repeat(a, 2, 0)[::2], lambda a: np.flip(np.flip(a).copy())],
    ids=["fortran", "misaligned", "every other", "backwards"],
)
def test_any_layout_gives_the_same_bits(arrange):
    this_processor()
    (x, y), weights = data(), np.linspace(0, 1, 6000, dtype=np.float32)
    want = jaxmlr.fit(x, y, weights=weights, fit_intercept=True)
    assert_close(want.coef, lstsq(x, y, weights=weights, fit_intercept=True)[0], 1e-6)
    got = jaxmlr.fit(arrange(x), arrange(y), weights=arrange(weights), fit_intercept=True)
    np.testing.assert_array_equal(got.coef, want.coef)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.uint64, np.float16, jnp.bfloat16])
def test_any_real_type_is_read_in_place(dtype):
    x, y = data(300)
    x = (x > 3 if dtype is bool else np.abs(20 * x) - 100 * (np.dtype(dtype).kind == "i")).astype(dtype)
    assert_close(jaxmlr.fit(x, y, weights=abs(x[:, 0])).coef, lstsq(x, y, weights=abs(x[:, 0]))[0], 1e-5)


def test_calls_from_several_threads_give_the_same_bits():
    problems = [data(d) for d in range(60_000, 60_006)]
    want = [np.asarray(jaxmlr.fit(*problem).coef) for problem in problems]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda p: jaxmlr.fit(*p).coef, problems * 5)), want * 5)


def coef(x, y):
    return jaxmlr.fit(x, y, fit_intercept=True).coef


def on_four_shards(x, y):
    mesh = jax.make_mesh((4,), ("part",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(coef, mesh=mesh, in_specs=jax.P("part"), out_specs=jax.P("part"))(x, y)


TRANSFORMED = {
    "jit": coef,
    "vmap": lambda x, y: jax.vmap(jax.vmap(coef, (0, None)), (None, 0))(x.reshape(3, -1, 11), y.reshape(3, -1, 3)),
    "grad": jax.grad(lambda x, y: (coef(x, y) ** 2).sum()),
    "shard_map": on_four_shards,
    "scan": lambda x, y: jax.lax.map(lambda part: coef(*part), (x.reshape(3, -1, 11), y.reshape(3, -1, 3))),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", TRANSFORMED)
def test_under_a_transformation_the_kernels_run_and_agree_with_xla(name, dtype, x64):
    arrays, results = data(dtype=dtype), []
    for target in (this_processor(), None):
        with pretend_processor(target):
            lowered = jax.jit(TRANSFORMED[name]).lower(*arrays)
            assert ("SumsKernel" in lowered.as_text()) == (target is not None)
            results.append(np.asarray(lowered.compile()(*arrays)))
    assert_close(*results, 100 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_an_exported_program_needs_no_kernel():
    x, y = data()
    exported = jax.export.export(jax.jit(coef))(x, y)
    assert "SumsKernel" not in exported.mlir_module()
    assert_close(exported.call(x, y), lstsq(x, y, fit_intercept=True)[0], 1e-6)


@pytest.mark.slow
def test_numpy_constants_under_jit_are_copied_and_not_pointed_to():
    x, y = data(50)
    want = lstsq(x, y)[0]
    later = jax.jit(lambda: jaxmlr.fit(x, y).coef).lower().compile()
    x.fill(np.nan)
    assert_close(later(), want, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("is_deficient", [False, True])
def test_a_new_number_of_samples_compiles_nothing(dtype, is_deficient, caplog):
    from jaxmlr.sklearn import LinearRegression

    def compiles(d):
        x, y = data(d, dtype=dtype)
        x[:, 1] = x[:, int(not is_deficient)]
        caplog.clear()
        with jax.log_compiles():
            jaxmlr.infer(x, y, fit_intercept=True).predict(x)
            jaxmlr.summarize(x, y).fit()
            LinearRegression().fit(x, y, np.ones(d)).predict(x)
        return "Compiling" in caplog.text

    this_processor()
    jax.clear_caches()
    ledger.mappings = 0  # as no program is left
    assert [compiles(d) for d in (100, 101, 777, 20)] == [True, False, False, False]
