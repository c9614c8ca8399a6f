"""Every route to the cross products keeps one contract: on a GPU if there is one, else interpreted."""

import contextlib
import functools
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from interpreter import HAS_GPU, interpreted_kernels, pretend_card
from processors import pretend_processor, this_processor, with_avx2_alone

from jaxmlr._backends import plan, routes
from jaxmlr._backends.contract import Samples, Sums
from jaxmlr._backends.cuda import card, digits
from jaxmlr._backends.cuda.tiles import tile_sums
from jaxmlr._backends.plan import Route
from jaxmlr._backends.xla import xla_sums
from jaxmlr._jax.machine import Machine

EPS = np.finfo(np.float32).eps
CUDA = Machine("cuda")
ROUTES = {  # the route, and whether it has kernels
    "xla": (xla_sums, False),
    "tiles": (tile_sums, True),
    "digits-triton": (routes.ROUTES[Route.DIGITS_THEN_TILES], True),
    "digits-xla": (routes.ROUTES[Route.DIGITS_THEN_XLA], False),
}
PROCESSORS = {"cpu": this_processor, "cpu-avx2": with_avx2_alone}


@pytest.fixture(autouse=True)
def _x64():
    with jax.enable_x64(True):
        yield


@contextlib.contextmanager
def on_card(has_kernels):
    if not has_kernels:
        with pretend_card(has_kernels=False):
            yield
    elif HAS_GPU and card.current().has_kernels:
        yield
    else:
        with interpreted_kernels():
            yield


@pytest.fixture(scope="class", params=[*ROUTES, *PROCESSORS])
def route(request):
    if request.param in PROCESSORS:
        with pretend_processor(PROCESSORS[request.param]()):
            from jaxmlr._backends.cpu.launch import kernel_sums

            yield jax.jit(kernel_sums, static_argnums=1)
        return
    function, has_kernels = ROUTES[request.param]
    with on_card(has_kernels):
        yield jax.jit(function, static_argnums=1)


def make_samples(d, n, m, *, centred=True, weights=np.float32, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    x, y = ((rng.normal(size=(d, k)) + 100 * centred).astype(dtype) for k in (n, m))
    w = None if weights is None else (rng.uniform(1, 3, d) * (np.arange(d) % 5 != 1)).astype(weights)
    return Samples(x, y, w, *((x[0].astype(float), y[0].astype(float)) if centred else ()))


def exact_sums(samples):
    """The sums in NumPy's float64, and the size that each one's error is measured against."""
    w = np.ones(len(samples.x)) if samples.weights is None else samples.weights.astype(float)
    centred = samples.x_origin is not None
    u, v = (
        values[w > 0].astype(float) - (origin if centred else 0)
        for values, origin in ((samples.x, samples.x_origin), (samples.y, samples.y_origin))
    )
    w = w[w > 0]
    one, x, y = np.sqrt(w.sum()), np.sqrt(w @ u**2), np.sqrt(w @ v**2)
    sums = Sums(w @ u, w @ v, u.T * w @ u, u.T * w @ v, y**2)
    sizes = Sums(one * x, one * y, np.outer(x, x), np.outer(x, y), y**2)
    return [part if centred else part._replace(x=None, y=None) for part in (sums, sizes)]


def assert_sums(got, samples, tolerance=2 * EPS):
    for name, have, want, size in zip(Sums._fields, got, *exact_sums(samples), strict=True):
        if want is None:
            assert have is None, name
        else:
            assert (have.shape, have.dtype) == (want.shape, np.float64), name
            assert (np.abs(np.asarray(have) - want) <= tolerance * size).all(), name


def member(tree, axes, index):
    return type(tree)(*(a if axis is None or a is None else a[index] for a, axis in zip(tree, axes, strict=True)))


@pytest.mark.slow
class TestContract:
    @pytest.mark.parametrize(
        ("shape", "options"),
        [
            ((1, 1, 1), dict(weights=None)),
            ((601, 5, 3), dict(centred=False, weights=None)),
            ((601, 5, 3), dict()),
            ((4200, 2, 1), dict(weights=None)),
            ((70, 131, 2), dict(weights=bool)),
            ((9, 90, 350), dict(weights=None)),
            ((45, 3, 150), dict(centred=False, weights=np.float64)),
            ((90, 40, 20), dict(dtype=jnp.bfloat16, weights=np.int32)),
            ((90, 7, 1), dict(dtype=np.float16, weights=jnp.bfloat16)),
        ],
        ids=str,
    )
    def test_sums_match_numpy(self, route, shape, options):
        samples = make_samples(*shape, **options)
        assert_sums(route(samples, CUDA), samples)

    def test_blocks_that_overlap_count_each_sample_once(self, route, monkeypatch):
        monkeypatch.setattr(plan, "temporary_elements", lambda machine: 256)
        samples = make_samples(1100, 4, 37)
        assert_sums(route(samples, CUDA), samples)

    def test_samples_of_weight_zero_may_hold_anything(self, route):
        samples = make_samples(601, 5, 3)
        samples.x[1::5], samples.y[1::5] = np.nan, np.inf
        assert_sums(route(samples, CUDA), samples)
        nothing = route(samples._replace(weights=0 * samples.weights), CUDA)
        assert not any(part.any() for part in nothing)

    def test_a_constant_column_gives_exact_zeros(self, route):
        samples = make_samples(601, 5, 3)
        samples.x[:, 2] = samples.x[0, 2]
        sums = jax.device_get(route(samples, CUDA))
        assert not any(part.any() for part in (sums.x[2], sums.xx[2], sums.xx[:, 2], sums.xy[2]))

    @pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
    def test_a_bad_value_stays_in_its_column(self, route, bad):
        samples = make_samples(601, 5, 3)
        clean = jax.device_get(route(samples, CUDA))
        samples.y[300, 1] = bad
        sums = jax.device_get(route(samples, CUDA))
        assert not np.isfinite(sums.yy[1])
        np.testing.assert_array_equal(sums.xx, clean.xx)
        for name in ("y", "xy", "yy"):
            np.testing.assert_array_equal(getattr(sums, name)[..., ::2], getattr(clean, name)[..., ::2])
        samples.x[600, 4] = bad
        assert not np.isfinite(route(samples, CUDA).xx[4, 4])

    @pytest.mark.parametrize("weight", [1e-30, 1e30])
    def test_units_do_not_matter(self, route, weight):
        x, y, w, *_ = make_samples(601, 5, 3, centred=False)
        x, y = x * np.float32([1e25, 1e-25, 1, 5e37, 1e-30]), y * np.float32([1e-25, 1e25, 1])
        samples = Samples(x, y, w * np.float32(weight), x[0].astype(float), y[0].astype(float))
        assert_sums(route(samples, CUDA), samples)

    def test_all_sums_come_from_the_same_data(self, route):
        # Sums from differently rounded data would leave an error near 1e-8 here, of either sign.
        x, _, w, x_origin, _ = make_samples(601, 5, 3)
        y = x[:, :3] - x[:, 2:] + np.float32(3)
        sums = jax.device_get(route(Samples(x, y, w, x_origin, y[7].astype(float)), CUDA))
        gram = np.block([[w.sum(dtype=float), sums.x], [sums.x[:, None], sums.xx]])
        cross = np.vstack([sums.y, sums.xy])
        errors = sums.yy - (cross * np.linalg.solve(gram, cross)).sum(0)
        assert (np.abs(errors) < 1e-12 * sums.yy).all()

    @pytest.mark.parametrize("kind", ["normal", "heavy tails", "spikes", "uneven weights"])
    @pytest.mark.parametrize("condition", [1, 1e2, 1e4])
    def test_a_solve_is_as_good_as_qr(self, route, condition, kind):
        (d, n, m), rng = (2100, 12, 8), np.random.default_rng(1)
        z = rng.standard_t(3, (d, n)) if kind == "heavy tails" else rng.normal(size=(d, n))
        x = z * np.geomspace(1, 1 / condition, n) @ np.linalg.qr(rng.normal(size=(n, n)))[0]
        x[::1000, :3] *= 1e4 if kind == "spikes" else 1
        x, y = np.float32(x), np.float32(x @ rng.normal(size=(n, m)) + 1e-3 * rng.normal(size=(d, m)))
        roots = np.ones((d, 1), np.float32)
        roots[::500] = 2**12 if kind == "uneven weights" else 1

        sums = route(Samples(x, y, roots[:, 0] ** 2), CUDA)
        exact, qr = (
            scipy.linalg.lstsq((roots * x).astype(t), (roots * y).astype(t), 1e-30, lapack_driver="gelsy")[0]
            for t in (np.float64, np.float32)
        )
        error, qr_error = (np.linalg.norm(a - exact) for a in (np.linalg.solve(sums.xx, sums.xy), qr))
        assert error <= 4 * max(qr_error, EPS * np.linalg.norm(exact))

    def test_nested_vmaps_over_different_operands(self, route):
        problems = [make_samples(50, 3, 2, seed=seed) for seed in range(6)]
        x, y, w, x_origin, y_origin = (np.stack(parts) for parts in zip(*problems, strict=True))
        samples = Samples(x[:2], y.reshape(2, 3, 50, 2), w[:3], x_origin[0], y_origin.reshape(2, 3, 2))
        outer, inner = Samples(0, 0, None, None, 0), Samples(None, 0, 0, None, 0)
        sums = jax.vmap(jax.vmap(lambda samples: route(samples, Machine("cuda", members=6)), (inner,)), (outer,))(
            samples
        )
        for i, j in np.ndindex(2, 3):
            assert_sums([part[i, j] for part in sums], member(member(samples, outer, i), inner, j))


@pytest.mark.slow
class TestDigits:
    @pytest.fixture(scope="class")
    @staticmethod
    def marked():
        """The digit route, with a fallback that answers NaN."""

        def fallback(samples, machine):
            return jax.tree.map(lambda part: jnp.nan * part, xla_sums(samples, machine))

        with pretend_card(has_kernels=False):
            yield functools.partial(digits.digit_sums, machine=CUDA, fallback=fallback)

    def test_only_spiky_problems_fall_back(self, marked):
        problems = [make_samples(2000, 4, 2) for _ in range(6)]
        problems[1].x[:, 0] = problems[1].x_origin[0] + (np.arange(2000) == 7)  # sparse, and so exact
        problems[2].x[7, 0] += 50
        problems[3].y[7, 1] += 50
        problems[4].weights[7] = 1e4
        problems[5].x_origin[0] += 50  # an origin far from the rest costs as many digits as a spike
        sums = jax.jit(jax.vmap(marked))(jax.tree.map(lambda *parts: np.stack(parts), *problems))
        assert np.isnan(sums.yy).all(1).tolist() == [False, False, True, True, True, True]

    def test_the_fallback_stays_conditional_under_vmap(self, marked):
        samples = jax.tree.map(lambda part: part[None, None], make_samples(10, 2, 1))
        assert "stablehlo.case" in jax.jit(jax.vmap(jax.vmap(marked))).lower(samples).as_text()

    def test_the_longest_chunk_does_not_overflow(self, marked, monkeypatch):
        d = plan.LONGEST_DIGIT_CHUNK
        monkeypatch.setattr(plan, "digit_blocks", lambda *_: (d, d, 1))
        samples = Samples(np.tile(np.float32([1, -1]), (d, 1)), np.ones((d, 1), np.float32))
        assert_sums(jax.jit(marked)(samples), samples, 1e-15)

    @pytest.mark.parametrize("shape", [(8192, 1024, 100_000), (1 << 20, 8, 100_000), (1 << 30, 4096, 1024)])
    def test_digits_and_their_products_fit_in_a_few_gigabytes(self, shape):
        height, chunk, width = plan.digit_blocks(*shape, CUDA)
        n, chunks = shape[1], -(-height // chunk)
        assert chunks * (3 * chunk + 36 * n) * (n + width) < 3 << 30


@pytest.mark.slow
def test_digits_on_a_card_with_slow_float64():
    samples = make_samples(300, 50, 3)
    with interpreted_kernels(89) as ran:
        assert_sums(jax.jit(routes.cross_products, static_argnums=1)(samples, CUDA), samples)
    assert ran == ["_digit_product"] * 2


def abstract_samples(d, n, m):
    return Samples(jax.ShapeDtypeStruct((d, n), np.float32), jax.ShapeDtypeStruct((d, m), np.float32))


@pytest.mark.parametrize(
    ("capability", "has_kernels", "members", "shape", "expected"),
    [
        (90, True, 1, (1000, 10, 3), Route.XLA),
        (90, True, 1, (1 << 22, 64, 16), Route.TILES),
        (80, True, 1, (2520, 32, 100_000), Route.TILES),
        (90, True, 100_000, (128, 16, 4), Route.TILES),
        (90, True, 1_000_000, (12, 3, 1), Route.XLA),
        (100, True, 1, (1 << 20, 256, 256), Route.DIGITS_THEN_TILES),
        (90, False, 1, (1 << 20, 256, 256), Route.XLA),
        (90, False, 1, (1 << 18, 4096, 1024), Route.DIGITS_THEN_XLA),
        (89, True, 1, (1 << 22, 64, 16), Route.DIGITS_THEN_XLA),
        (89, True, 100_000, (128, 16, 4), Route.XLA),
    ],
)
def test_the_route_follows_the_card_and_the_shape(monkeypatch, capability, has_kernels, members, shape, expected):
    monkeypatch.setattr(card, "current", lambda: card.Card(capability, has_kernels))
    assert plan.route(*shape, True, Machine("cuda", members=members)) is expected


@pytest.mark.parametrize("centred", [False, True])
def test_problems_that_share_x_share_its_sums(centred):
    samples, machine = make_samples(40, 3, 6, centred=centred), Machine("cuda", members=3)

    def pair_of_outputs(y, y_origin):
        pair = samples._replace(y=y, y_origin=y_origin)
        return routes.cross_products(pair, machine)

    # Asking for no batch axis on the sums of x raises if they have one.
    sums = jax.vmap(pair_of_outputs, (1, 0), Sums(None, 0, None, 1, 0))(
        samples.y.reshape(40, 3, 2), samples.y_origin.reshape(3, 2) if centred else None
    )
    y = sums.y.ravel() if centred else None
    assert_sums(sums._replace(y=y, xy=sums.xy.reshape(3, 6), yy=sums.yy.ravel()), samples)


@pytest.mark.parametrize(("shape", "in_digits"), [((1 << 22, 64, 16), False), ((1 << 18, 4096, 1024), True)])
def test_lowering_for_cuda_needs_no_card(shape, in_digits, monkeypatch):
    monkeypatch.setattr(card, "current", lambda: card.Card(90, False))
    samples = abstract_samples(*shape)
    route = jax.jit(routes.cross_products, static_argnums=1)
    text = route.trace(samples, CUDA).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert any("xf64>" in line for line in products)
    assert any("xi8>" in line for line in products) == in_digits


def test_triton_is_not_imported_until_a_kernel_is_needed():
    check = "import sys, jaxmlr._backends.routes; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[1], check=True)
