"""The cases that have targets."""

from collections.abc import Iterator
from functools import partial

from benchmarks import probes
from benchmarks.case import Case, Probe, Target
from benchmarks.data import Spec
from benchmarks.jobs import descent as descent_jobs
from benchmarks.jobs import estimators as estimator_jobs
from benchmarks.jobs import fits, inference, losses
from benchmarks.jobs.ridge import ridge_cv
from benchmarks.jobs.solvers import NORMAL_EQUATIONS
from benchmarks.scripts import timings

# name, shape, target, target in float64
_CPU_SHAPES = (
    ("thin", Spec(2_097_152, 16, 4), 25, 6),
    ("tall", Spec(524_288, 64, 16), 12, 6),
    ("mid", Spec(131_072, 256, 256), 5.5, 3),
    ("wide", Spec(16_384, 2048, 256), 2.7, 3),
    ("many", Spec(2048, 256, 20_000), 2, 3),
)
_GPU_SHAPES = (
    ("tall", Spec(4_194_304, 64, 16), 40, 2),
    ("mid", Spec(1_048_576, 256, 256), 15, 2),
    ("wide", Spec(262_144, 4096, 1024), 8, 2),
    ("many", Spec(8192, 1024, 100_000), 4, 2),
)


def fit(gpu: bool) -> Iterator[Case]:
    everyone = partial(fits.fit, everyone=True)
    for name, spec, least, least_double in _GPU_SHAPES if gpu else _CPU_SHAPES:
        odd = spec.but(d=spec.d - 1001 * (spec.d > 10_000) - 6, n=spec.n + 3, m=spec.m + 1)
        yield Case(f"headline {name}", spec, everyone, [Target(least), Target(against=NORMAL_EQUATIONS)])
        yield Case(f"centred {name}", spec.but(intercept=True, weighted=True), fits.fit, [Target(least)])
        yield Case(f"odd {name}", odd.but(d=odd.d | 1), fits.fit, [Target(least)])
        yield Case(f"double {name}", spec.in_float64(), fits.fit, [Target(least_double)])
    for spec in (Spec(1_500_007, 11, 3), Spec(300_007, 97, 1)) * (not gpu):
        yield Case("narrow", spec, fits.fit, [Target(12)])
    yield Case("tiny, eager", Spec(1000, 10, 3), everyone, [Target(1 if gpu else 0.5)])
    yield Case("vmap(fit_row)", _tall(gpu), fits.vmapped_rows, [Target(), Target(0.8, "jaxmlr.fit")])


def derivatives(gpu: bool) -> Iterator[Case]:
    yield Case("gradient of fit", Spec(262_144, 64, 16), losses.fit_gradient, [Target(5 if gpu else 6, "jnp")])
    for spec, least in ((Spec(2_097_152, 16, 4), 1.5), (_tall(gpu), 1.5), (Spec(65_536, 256, 256), 1)):
        for variant in (spec, spec.but(weighted=True)):
            yield Case("e_mlr with gradient", variant, losses.loss_gradient, [Target(least, losses.BY_HAND)])
    yield Case("predict", _tall(gpu).but(intercept=True, host=True), losses.predict)


def descent(gpu: bool) -> Iterator[Case]:
    targets = [Target(20, "Optax"), Target(1 / 3, "jaxmlr.fit")]
    yield Case("fit_descent", Spec(1_000_000, 64, 16), descent_jobs.descent, targets)


def batches(gpu: bool) -> Iterator[Case]:
    shapes = ((100_000, Spec(128, 16, 4), 6), (20_000, Spec(256, 32, 4), 8), (1_000_000, Spec(12, 3, 1), 1.5))
    specs = [spec.but(batch=size if gpu else size // 5) for size, spec, _ in shapes]
    for spec, (*_, least) in zip(specs, shapes, strict=True):
        yield Case("batch", spec, fits.fit, [Target(least if gpu else 6, "torch")])
    yield Case("few singular", specs[0].but(singular=0.001), fits.few_singular, [Target(), Target(2 / 3, "jaxmlr.fit")])
    panel = Spec(2520, 32, 50_000 if gpu else 5000)
    targets = [Target(2, NORMAL_EQUATIONS), Target(50, "statsmodels")]
    yield Case("missing outputs", panel.but(missing=0.05), fits.missing_outputs, targets)
    yield Case("more inputs than samples", Spec(75, 60_000, 5), fits.fit)
    yield Case("infer", panel.but(intercept=True), inference.infer, [Target(), Target(against="statsmodels")])


def streaming(gpu: bool) -> Iterator[Case | Probe]:
    for spec in (Spec(64 * fits.BATCH_SAMPLES, 256, 256),) * gpu + (Spec(16 * fits.BATCH_SAMPLES, 64, 16),):
        yield Case("stream", spec.but(intercept=True), fits.stream, [Target(0.8, "jaxmlr.fit")])
    yield Case("summarize", _tall(gpu).in_float64(), fits.summarize, [Target(2)])
    yield Probe("Peak memory of a stream", probes.peak_memory)
    yield Probe("A mapped file under a memory cap", probes.capped_file)
    yield Probe("A fit sharded over 8 simulated devices", probes.exchanged_bytes)


def ridge(gpu: bool) -> Iterator[Case]:
    tall, wide = (
        (Spec(3600, 2000, 50_000), Spec(2000, 8000, 50_000)) if gpu else (Spec(1200, 400, 5000), Spec(600, 2400, 5000))
    )
    yield Case("ridge selection", tall, ridge_cv, [Target(6 if gpu else 4, "himalaya")])
    yield Case("ridge selection, n > d", wide, ridge_cv, [Target(2, "himalaya")])


def estimators(gpu: bool) -> Iterator[Case]:
    """The targets are for a CPU."""
    large = Spec(524_288, 64, 16, intercept=True, host=True)
    for name, single, job, least in (
        ("LinearRegression", large, estimator_jobs.linear_regression, 5),
        ("Ridge", large, estimator_jobs.ridge, 1),
        ("RidgeCV", large.but(d=65_536, n=256, m=64), estimator_jobs.ridge_cv, 2),
    ):
        for spec in (single, single.in_float64()):
            yield Case(name, spec, job, [Target(None if gpu else least)])


def scripts(gpu: bool) -> Iterator[Probe]:
    """The small ones should take at most 2.5 times as long as with scikit-learn, and the large one 0.6 times."""
    return (Probe(*timing) for timing in timings())


def _tall(gpu: bool) -> Spec:
    return Spec(4_194_304 if gpu else 524_288, 64, 16)
