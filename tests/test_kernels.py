"""The Triton kernels, built for real cards without one, in the configurations that the routes launch."""

import contextlib
import functools
import re
import subprocess
import sys
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from interpreter import HAS_GPU, interpreted_kernels, pretend_card

from jaxmlr._backends import plan as routing
from jaxmlr._backends.cholesky import inverse_cholesky
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.cuda import card
from jaxmlr._backends.routes import cross_products
from jaxmlr._jax.machine import Machine

triton = pytest.importorskip("triton")
launch = pytest.importorskip("jaxmlr._backends.cuda.launch")

CAPABILITIES = [80, 89, 90, 100]
BATCH = Machine("cuda", members=20_000)


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


def trace_sums(d, n, m, *, members=1, centred=True, weights=None, dtype="float32"):
    def array(dtype, *shape):
        return dtype and jax.ShapeDtypeStruct((members, *shape), dtype)

    def sums(samples):
        return cross_products(samples, Machine("cuda", members=members))

    origin = "float64" if centred else None
    samples = Samples(array(dtype, d, n), array(dtype, d, m), array(weights, d), array(origin, n), array(origin, m))
    return jax.jit(jax.vmap(sums)).trace(samples)


def trace_elimination(n):
    grams = jax.ShapeDtypeStruct((BATCH.members, n, n), "float64")
    return jax.jit(jax.vmap(lambda gram: inverse_cholesky(gram, BATCH))).trace(grams)


WORK = {
    "tall": functools.partial(trace_sums, 1 << 22, 64, 16, centred=False),
    "ragged": functools.partial(trace_sums, 2_000_003, 101, 10, weights="bool", dtype="bfloat16"),
    "wide": functools.partial(trace_sums, 1 << 18, 4096, 1024, weights="float32"),
    "batch": functools.partial(trace_sums, 128, 16, 4, members=100_000),
    "elimination": functools.partial(trace_elimination, 32),
}


def launches(trace):
    """What `trace` asks jax-triton to run, as (plan, inputs). Those that `vmap` replaces are left out."""
    seen = []

    def call(plan, inputs):
        if any(plan.constants["LAYOUTS"]):
            seen.append((plan, inputs))
        return jax.tree.map(jnp.zeros_like, plan.outputs)

    with mock.patch.object(launch, "call", call):
        trace()
    return seen


def build(plan, inputs):
    """Compile as jax-triton does, which takes every array to be aligned to 16 bytes."""
    arrays = dict(zip(plan.kernel.arg_names, (*inputs, *plan.outputs), strict=False))
    constants = launch.compiler_constants(plan) | {name: None for name, array in arrays.items() if array is None}
    signature = {
        name: "constexpr" if name in constants else "*" + triton._utils.canonicalize_dtype(arrays[name].dtype.name)
        for name in plan.kernel.arg_names
    }
    aligned = {(at,): [["tt.divisibility", 16]] for at, name in enumerate(signature) if name not in constants}
    return triton.compile(
        triton.compiler.ASTSource(plan.kernel, signature, constants, aligned),
        triton.backends.compiler.GPUTarget("cuda", card.current().capability, 32),
        launch.compiler_options(plan),
    )


def spilled_bytes(kernel, folder):
    (binary := folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.fixture
def scratch_cache(tmp_path):
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(tmp_path)
        yield tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 86, 90, 103, 121], ids="sm{}".format)
def test_narrow_types_compile(capability, scratch_cache):
    works = [functools.partial(trace_sums, 2_000_003, 19, 10, weights="int8", dtype="float16"), WORK["elimination"]]
    works += [functools.partial(trace_sums, 1 << 14, 160, 10, weights="bool", dtype="bfloat16")]
    with pretend_card(capability, has_kernels=True):
        for plan, inputs in (found for trace in works for found in launches(trace)):
            kernel = build(plan, inputs)
            assert kernel.metadata.shared <= card.current().shared_bytes
            assert re.search(r"\.version 8\.[78]", kernel.asm["ptx"])


def test_no_kernel_is_given_float8():
    with pretend_card(has_kernels=True):
        assert not launches(functools.partial(trace_sums, 1 << 22, 64, 16, dtype="float8_e4m3fn"))
        ((_, inputs),) = launches(functools.partial(trace_sums, 1 << 22, 64, 16, weights="float8_e5m2"))
    assert inputs[2].dtype == np.float64


@pytest.mark.parametrize(
    ("capabilities", "change", "reason"),
    [
        (["9.0", "9.0"], contextlib.nullcontext(), None),
        (["9.0", "8.0"], contextlib.nullcontext(), "several"),
        (["7.5"], contextlib.nullcontext(), "8.0 or higher"),
        (["9.0"], mock.patch.dict(sys.modules, jax_triton=None), "install jaxmlr"),
        (["9.0"], mock.patch("jax_triton.triton_lib.cb", None), "could not load"),
        (["10.0"], mock.patch("triton.__version__", "3.7.1"), "cannot compile"),
    ],
)
def test_a_card_without_kernels_warns_once_with_the_reason(capabilities, change, reason):
    devices = [mock.Mock(compute_capability=capability) for capability in capabilities]
    current = functools.cache(card.current.__wrapped__)
    with change, mock.patch("jax.local_devices", lambda **_: devices), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert current().has_kernels == current().has_kernels == (reason is None)
    assert [reason in str(warning.message) for warning in caught] == ([True] if reason else [])


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_fits_the_card(capability, scratch_cache):
    with pretend_card(capability, has_kernels=True):
        for name, trace in WORK.items():
            for plan, inputs in launches(trace):
                kernel = build(plan, inputs)
                assert kernel.metadata.shared <= card.current().shared_bytes, name
                assert spilled_bytes(kernel, scratch_cache) <= 256, name  # a few, outside the loop, are harmless
                if plan.kernel.__name__ == "_digit_product" or name == "tall":
                    assert "cp.async.cg" in kernel.asm["ptx"], "loads must be 16 bytes wide, and run ahead"


@pytest.mark.slow
@pytest.mark.parametrize(
    "trace",
    [
        functools.partial(trace_sums, 1 << 32, 16, 4, weights="float32"),
        functools.partial(trace_sums, 1 << 16, 1 << 14, 1),
        functools.partial(trace_sums, 128, 16, 4, members=1 << 21),
    ],
    ids=["samples", "columns", "problems"],
)
def test_offsets_past_2_to_the_31_have_64_bits(trace, scratch_cache):
    with pretend_card(has_kernels=True):
        plan, inputs = launches(trace)[0]
        assert max(array.size for array in jax.tree.leaves((inputs, plan.outputs))) > 1 << 31
        assert plan.programs < 1 << 31
        code = build(plan, inputs).asm["ttir"]
    # A 32-bit number may step within a tile, but must never be multiplied by a stride.
    assert re.search(r"arith\.muli .*i64", code)
    assert not re.search(r"arith\.muli .*i32", code)


def test_partial_sums_do_not_grow_with_the_samples():
    with pretend_card(has_kernels=True):
        (long, _), (longer, _) = (launches(functools.partial(trace_sums, d, 64, 16))[0] for d in (1 << 22, 1 << 30))
    assert long.outputs == longer.outputs


@pytest.mark.slow
@pytest.mark.parametrize("work", ["tall", "wide", "elimination"])
def test_jax_triton_lowers_the_call(work):
    from jaxlib import gpu_triton

    with pretend_card(has_kernels=True):
        traced = WORK[work]()
        if not hasattr(gpu_triton, "TritonKernel"):
            pytest.skip("traced, but lowering needs JAX's CUDA plugin")
        assert "triton_kernel_call" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.fixture
def eliminate():
    def run(grams):
        return np.asarray(jax.jit(jax.vmap(lambda gram: inverse_cholesky(gram, BATCH)))(grams))

    if HAS_GPU and card.current().has_kernels:
        yield run
    else:
        with interpreted_kernels():
            yield run


@pytest.mark.slow
@pytest.mark.parametrize("n", [5, 16, 27])
def test_elimination_inverts_the_cholesky_factor(eliminate, n):
    x, units = np.random.default_rng(0).normal(size=(2, 3 * n, n)), np.geomspace(1e-25, 1e25, n)
    factors = eliminate((x * units).mT @ (x * units))
    np.testing.assert_allclose(units[:, None] * factors, np.linalg.inv(np.linalg.cholesky(x.mT @ x)).mT, atol=1e-13)
    assert not np.tril(factors, -1).any()


@pytest.mark.slow
def test_elimination_marks_each_matrix_that_has_no_factor(eliminate):
    grams = np.tile(np.eye(6) + 1, (5, 1, 1))
    grams[1:, 5, 5] = 0.5, -1, np.nan, np.inf
    assert np.isfinite(eliminate(grams)).all((1, 2)).tolist() == [True, False, False, False, False]


def test_elimination_of_no_matrices_launches_nothing(eliminate):
    assert eliminate(np.zeros((0, 6, 6))).shape == (0, 6, 6)


@pytest.mark.parametrize(
    ("n", "machine"), [(4, BATCH), (33, BATCH), (16, Machine("cuda")), (16, Machine("cpu", members=20_000))]
)
def test_elimination_is_only_for_large_batches_of_small_matrices(n, machine):
    with pretend_card(has_kernels=True):
        assert routing.cholesky(n, True, machine) is not routing.Cholesky.GPU_KERNEL
