import functools
import itertools
import operator
import sys
from pathlib import Path
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_as_good_as_qr, assert_close, assert_fits, lstsq, problem, without_float64

import jaxmlr
from jaxmlr import Status, Summary, summarize, summarize_stream
from jaxmlr._backends import plan
from jaxmlr._transforms import stream

DATA = Path(__file__).parent / "data"


def scanned(x, y):
    """The summary of (batches, samples, ·) arrays, carried through a scan."""
    empty = summarize(x[0, :0], y[0, :0])
    return jax.jit(lambda x, y: jax.lax.scan(lambda total, xy: (total + summarize(*xy), None), empty, (x, y))[0])(x, y)


@pytest.mark.slow
@given(st.integers(0, 2**31), st.sampled_from([np.float32, np.float64]), st.booleans())
def test_any_split_and_order_gives_the_fit_on_all_samples(seed, dtype, fit_intercept):
    x, y = problem(40, 4, 2, offset=3, dtype=dtype, seed=seed)
    random = np.random.default_rng(seed)
    weights, owner = random.random(40), random.integers(0, 6, 40) ** 2 // 5
    parts = [summarize(x, y, weights=weights * (owner == k)) for k in random.permutation(6)]
    total = sum(parts[:2]) + sum(parts[2:])
    assert total.count == 40
    options = {"fit_intercept": fit_intercept, "ridge": random.random(2)}
    assert_fits(total.fit(**options), x, y, weights=weights, **options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_thousand_merges_with_drift_and_a_dead_column(dtype):
    x, y = problem(8000, 5, 2, condition=10)
    x[:, 0] += np.linspace(0, 1000, 8000)
    x[:, 1] = 0.1
    x = x.astype(dtype)
    total = scanned(x.reshape(1000, 8, 5), y.reshape(1000, 8, 2))
    result = total.fit(fit_intercept=True)
    assert_fits(result, x.astype(float), y, 1e-6, fit_intercept=True)
    assert (result.rank == 4).all()
    assert_close(result.predict(x), jaxmlr.fit(x, y, fit_intercept=True).predict(x))


@pytest.mark.slow
@pytest.mark.parametrize("batches", [4, 1000])
def test_ill_conditioned_float64(batches, x64):
    x, y = problem(1000, 6, 3, condition=1e9, noise=1e-6, dtype=np.float64)
    assert_as_good_as_qr(scanned(x.reshape(batches, -1, 6), y.reshape(batches, -1, 3)).fit().coef, x, y)


@pytest.mark.slow
def test_without_float64():
    x, y = problem(1000, 6, 3, condition=1e3, noise=1e-3)
    with without_float64():
        assert_as_good_as_qr(scanned(x.reshape(4, -1, 6), y.reshape(4, -1, 3)).fit().coef, x, y)


@pytest.mark.slow
def test_keeps_its_precision_and_range():
    x, y = problem(40, 4, 2, dtype=np.float64)
    double = jax.jit(operator.add)(summarize(x[:9], y[:9]), summarize(x[9:], y[9:]))
    huge = summarize((1e25 * x).astype(np.float32), (1e25 * y).astype(np.float32))
    mixed = summarize(x[:9], y[:9]) + summarize(x[9:].astype(np.float32), y[9:].astype(np.float32))
    with jax.enable_x64(True):
        assert_close(double.fit().coef, lstsq(x, y)[0], 1e-14)
        assert huge.fit().coef.dtype == mixed.fit().coef.dtype == np.float32
        assert_close(huge.fit().coef, lstsq(x, y)[0])
        assert_fits(mixed.fit(), x, y)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_infer_and_e_mlr_match_the_functions(dtype):
    x, y = problem(40, 4, 1, noise=3, offset=2, lead=(2,), dtype=dtype)
    y = y[..., 0]
    total = summarize(x[:, :1], y[:, :1]) + summarize(x[:, 1:], y[:, 1:])
    got, want = total.infer(fit_intercept=True), jaxmlr.infer(x, y, fit_intercept=True)
    for name in ("coef", "r2", "stderr", "intercept_stderr", "p_values", "dof"):
        assert_close(getattr(got, name), getattr(want, name))
    direct = functools.partial(jaxmlr.e_mlr, x=x, y=y)
    for transform in (lambda f: f, jax.jacrev, jax.hessian):
        pair = [transform(lambda a, f=f: f(a, intercept=a[:, 0]))(jnp.ones((2, 4))) for f in (total.e_mlr, direct)]
        assert_close(*pair)


@pytest.mark.slow
def test_weighted_batch_of_several_blocks():
    x, y = problem(4096, 64, 16)
    assert_fits(summarize(x, y, weights=np.ones(4096, np.float32)).fit(), x, y)


@pytest.mark.slow
def test_bad_values_outlive_merges():
    x, y = problem(40, 4, 2)
    y[0, 1] = np.nan
    assert (summarize(x, y) + summarize(x[1:], y[1:])).fit().status.tolist() == [Status.OK, Status.INVALID_INPUT]
    negative = summarize(x[1:], y[1:], weights=np.arange(39) - 1) + summarize(x[1:], y[1:])
    assert (negative.fit().status == Status.INVALID_INPUT).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "combine",
    [jnp.add, jnp.subtract, lambda a, b: (a + b) / 2, lambda a, _: 2 * a],
    ids=["sum", "gap", "mean", "twice"],
)
def test_arithmetic_on_the_leaves_is_refused(combine, dtype):
    first, second = (summarize(*problem(40, 4, 2, dtype=dtype, seed=seed)) for seed in range(2))
    try:
        status = jax.tree.map(combine, first, second).fit().status
    except (TypeError, ValueError):
        return
    assert (status == Status.INVALID_INPUT).all()


def test_clear_errors():
    x, y = problem(40, 4, 2)
    with pytest.raises(TypeError, match="not differentiable"):
        jax.grad(lambda x: summarize(x, y).fit().coef.sum())(x)
    with pytest.raises(ValueError, match="weights for each output"):
        summarize(x, y, weights=y > 0)
    with pytest.raises(ValueError, match="different shapes"):
        summarize(x, y) + summarize(x[:, :3], y)
    with pytest.raises(ValueError, match="batches is empty"):
        summarize_stream([])
    with pytest.raises(TypeError, match=r"must be \(x, y\)"):
        summarize_stream((x, y))


def test_stream_of_ragged_batches_in_a_reused_buffer(caplog):
    x, y = problem(3000, 4, 2)
    ends = np.cumsum([0, 100, 0, 1, *range(30, 80)])

    def batches():
        buffer = np.empty((100, 4), np.float32)
        for start, stop in itertools.pairwise(ends):
            buffer[: stop - start] = x[start:stop]
            yield buffer[: stop - start], jnp.asarray(y[start:stop])

    jax.clear_caches()
    with jax.log_compiles():
        assert_fits(summarize_stream(batches()).fit(), x[: ends[-1]], y[: ends[-1]])
    assert caplog.text.count("Compiling jit(_summarize)") == 2


def test_progress_bar_is_optional(capsys, monkeypatch):
    batches = [problem(40, 4, 2)] * 3
    summarize_stream(batches, progress=True)
    assert "3/3" in capsys.readouterr().err
    summarize_stream(batches)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert summarize_stream(batches).count == 120 and not capsys.readouterr().err


@pytest.mark.slow
def test_fit_streams_a_mapped_file(tmp_path, monkeypatch):
    x, y = problem(3000, 4, 2, offset=1)
    np.save(tmp_path / "x.npy", x)
    monkeypatch.setattr(plan, "MAPPED_BYTES", 1000)
    monkeypatch.setattr(plan, "_STREAM_BYTES", 10_000)
    monkeypatch.setattr(stream, "staged", staged := mock.Mock(wraps=stream.staged))
    options = {"fit_intercept": True, "weights": np.arange(3000) % 3, "ridge": 0.1}
    assert_fits(jaxmlr.fit(np.load(tmp_path / "x.npy", mmap_mode="r"), y, **options), x, y, **options)
    assert staged.call_count > 5


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_save_is_exact(dtype, tmp_path):
    summary = summarize(*problem(40, 4, 2, dtype=dtype))
    summary.save(tmp_path / "summary")
    chex.assert_trees_all_equal(Summary.load(tmp_path / "summary"), summary)


@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_version_1_files_open(precision):
    """The files summarise x = (t, t²) and y = (1 + 2t - 3t², t) for t = 0 … 9."""
    summary = Summary.load(DATA / f"summary_v1_{precision}.npz")
    result = summary.fit(fit_intercept=True)
    assert repr(summary) == f"Summary(count=10, coef_shape=(2, 2), precision={precision})"
    assert_close(result.coef, [[2, -3], [1, 0]])
    assert_close(result.intercept, [1, 0])


def test_interrupted_save_keeps_the_old_file(tmp_path, monkeypatch):
    path, summary = tmp_path / "summary.npz", summarize(*problem(40, 4, 2))
    summary.save(path)

    def interrupted(file, **_):
        file.write(b"PK")
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "savez", interrupted)
    with pytest.raises(KeyboardInterrupt):
        (summary + summary).save(path)
    assert Summary.load(path).count == 40 and list(tmp_path.iterdir()) == [path]


def test_bad_files_are_named(tmp_path):
    source, path = DATA / "summary_v1_float32.npz", tmp_path / "bad.npz"
    with np.load(source) as archive:
        entries = dict(archive)
    for content in (b"", b"text", source.read_bytes()[:-50], source.read_bytes()[:700]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, damaged or not"):
            Summary.load(path)
    changes = {
        "version 2": {"version": 2},
        "not a jaxmlr": {"format": "other"},
        "damaged.*gram_xx": {"gram_xx": np.eye(3)},
    }
    for message, change in changes.items():
        np.savez(path, **entries | change)
        with pytest.raises(ValueError, match=message):
            Summary.load(path)
