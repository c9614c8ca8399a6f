"""Every way in, at every precision, behind one signature.

A way that fits several problems, or gives outputs their own weights or ridges, puts the problem under test among
awkward neighbours. So each law that holds through it also shows that the neighbours changed nothing.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from interpreter import interpreted_kernels
from processors import pretend_processor, this_processor
from reference import without_float64

import jaxmlr
from jaxmlr.sklearn import LinearRegression, Ridge

OUTPUTS = 3
PRECISIONS = {  # the data's type, and whether x64 is on
    "float32": (np.float32, False),
    "float64": (np.float64, True),
    "float64_x64_off": (np.float64, False),
    "float32_x64_on": (np.float32, True),
}
ALL = tuple(PRECISIONS)
NATIVE = ("float32", "float64")
USUAL = (*NATIVE, "float64_x64_off")  # x64 changes only how float32 data enters a function, and not its route
UNROUNDED = (*NATIVE, "float32_x64_on")  # with x64 off, jit and device_put round float64 before the library sees it

# status      the result is a Fit; an estimator has only a model, and raises on bad values
# ridge       takes a ridge
# direct      the caller's own arrays reach the library
# traceable   works under jit
# smooth      must be differentiable; any other traceable way may raise instead
EVERYTHING = frozenset({"status", "ridge", "direct", "traceable", "smooth"})
INDIRECT = EVERYTHING - {"direct"}
ROUGH = EVERYTHING - {"smooth"}
BASIC = frozenset({"status", "ridge"})


class Model(NamedTuple):
    """The outputs under test, in NumPy. What an estimator does not report is None."""

    coef: np.ndarray
    intercept: np.ndarray
    predictions: np.ndarray
    row_errors: np.ndarray | None = None
    r2: np.ndarray | None = None
    rank: np.ndarray | None = None
    status: np.ndarray | None = None


@dataclasses.dataclass(frozen=True)
class Way:
    name: str
    call: Callable  # (x, y, **options) to a result
    pick: Callable = lambda field: field[:OUTPUTS]  # the part of a result's field that is under test
    predict: Callable = lambda result, x: result.predict(x)[:, :OUTPUTS]
    traits: frozenset = EVERYTHING
    shape: tuple = (160, 20)
    route: Callable = contextlib.nullcontext
    precisions: tuple = USUAL
    quick: tuple = ()  # the precisions in the quick tier
    effort: float = 1.0  # the share of each law's examples to run
    precision: str = "float32"

    id = property(lambda self: f"{self.name}-{self.precision}")
    is_slow = property(lambda self: self.precision not in self.quick)
    dtype = property(lambda self: PRECISIONS[self.precision][0])
    x64 = property(lambda self: PRECISIONS[self.precision][1])
    descends = property(lambda self: self.name == "descent")

    @property
    def result_dtype(self):
        return self.dtype if self.x64 or self.name == "estimators" else np.float32

    @property
    def qr_dtype(self):
        """The precision in which LAPACK sets the standard."""
        return np.float32 if self.name == "tpu" else self.dtype

    @property
    def eps(self):
        return float(np.finfo(self.result_dtype).eps)

    @property
    def tolerance(self):
        """For a tame problem, whose κ is below 5: four times QR's κ²ε. Descent finds only the error to ε."""
        return max(100 * self.eps, self.descends * np.finfo(float).eps ** 0.5)

    def has(self, *traits):
        """Beside its own traits, a way is "native" if x64 matches its data."""
        return set(traits) <= self.traits | ({"native"} if self.precision in NATIVE else set())

    def options(self, problem):
        ridge = problem.ridge if self.has("ridge") else None
        options = {"fit_intercept": problem.fit_intercept, "weights": problem.weights, "ridge": ridge}
        return {name: value for name, value in options.items() if value is not None}

    def result(self, problem):
        return self.call(problem.x, problem.y, **self.options(problem))

    def model(self, result, x):
        predictions = np.asarray(self.predict(result, x), float)
        if not self.has("status"):
            assert result.coef_.dtype == self.result_dtype
            return Model(result.coef_.astype(float), np.zeros(OUTPUTS) + result.intercept_, predictions)
        assert result.coef.dtype == self.result_dtype
        fields = {name: getattr(result, name) for name in Model._fields if name != "predictions"}
        return Model(predictions=predictions, **{name: self.pick(np.asarray(a, float)) for name, a in fields.items()})

    def solve(self, problem):
        return self.model(self.result(problem), problem.x)


def _module(array):
    return jnp if isinstance(array, jax.Array) else np


def _widened(y, m):
    """y, and then other outputs up to m in all."""
    others = np.random.default_rng(0).normal(size=(len(y), m - OUTPUTS)).astype(y.dtype)
    return _module(y).concatenate([y, others], 1)


def vmapped_rows(x, y, **options):
    return jax.vmap(lambda y_k: jaxmlr.fit_row(x, y_k, **options), 1)(_module(y).asarray(y))


def _with_neighbours(x):
    """x between a problem of rank one and an invalid one."""
    rank_one = np.arange(len(x), dtype=x.dtype)[:, None] * np.ones(x.shape, x.dtype)
    return _module(x).stack([rank_one, x, np.full(x.shape, np.nan, x.dtype)])


def leading_axis(x, y, weights=None, **options):
    y, weights = (a if a is None else _module(a).stack([a] * 3) for a in (y, weights))
    return jaxmlr.fit(_with_neighbours(x), y, weights=weights, **options)


def own_weights(x, y, weights=None, **options):
    weights = np.ones(len(x), y.dtype) if weights is None else weights
    others = np.random.default_rng(0).random((len(x), 16 - OUTPUTS)) < np.linspace(0, 1, 16 - OUTPUTS)
    each = _module(weights).concatenate([weights[:, None]] * OUTPUTS + [others.astype(weights.dtype)], 1)
    return jaxmlr.fit(x, _widened(y, 16), weights=each, **options)


def own_ridges(x, y, ridge=0.0, **options):
    ridges = np.array([ridge] * OUTPUTS + [0, 1e-9, 1e6, -1], y.dtype)
    return jaxmlr.fit(x, _widened(y, len(ridges)), ridge=ridges, **options)


def many_outputs(x, y, **options):
    return jaxmlr.fit(x, _widened(y, 600), **options)


def _batches(x, y, weights, length):
    for start in range(0, len(x), length):
        yield tuple(a[start : start + length] for a in (x, y, weights) if a is not None)


def merged(x, y, weights=None, **options):
    first, second = (
        jaxmlr.summarize(x[half], y[half], weights=None if weights is None else weights[half])
        for half in (slice(len(x) // 2), slice(len(x) // 2, None))
    )
    return (second + first).fit(**options)


def streamed(x, y, weights=None, **options):
    return jaxmlr.summarize_stream(_batches(x, y, weights, 64)).fit(**options)


def one_candidate(x, y, ridge=0.0, **options):
    return jaxmlr.fit_ridge_cv(x, y, np.array([ridge]), folds=2, **options)


def sharded(x, y, weights=None, **options):
    mesh = jax.make_mesh((4,), ("samples",), devices=jax.devices("cpu")[:4])
    x, y, weights = jax.device_put((x, y, weights), jax.NamedSharding(mesh, jax.P("samples")))
    return jaxmlr.fit(x, y, weights=weights, **options)


def estimator(x, y, fit_intercept, weights=None, ridge=0.0):
    return (Ridge(ridge) if ridge else LinearRegression()).set_params(fit_intercept=fit_intercept).fit(x, y, weights)


def _frame(values):
    return pd.DataFrame(values, index=np.arange(len(values))[::-1]).add_prefix("column ")


def frames(x, y, weights=None, **options):
    return jaxmlr.fit(_frame(x), _frame(y), weights=None if weights is None else _frame(weights).squeeze(), **options)


def _gpu(capability, precisions):
    route = functools.partial(interpreted_kernels, capability)
    return Way(f"gpu_{capability}", jaxmlr.fit, traits=BASIC, route=route, precisions=precisions, effort=0.25)


TABLE = [
    Way("fit", jaxmlr.fit, precisions=ALL, quick=NATIVE),
    Way("jit", jax.jit(jaxmlr.fit, static_argnames="fit_intercept"), traits=BASIC, precisions=UNROUNDED),
    Way(
        "vmapped_rows",
        vmapped_rows,
        predict=lambda rows, x: jax.vmap(lambda row: row.predict(x), out_axes=1)(rows),
        traits=INDIRECT,
        precisions=UNROUNDED,
    ),
    Way(
        "leading_axis",
        leading_axis,
        pick=lambda field: field[1],
        predict=lambda result, x: result.predict(_with_neighbours(x))[1],
        traits=INDIRECT,
    ),
    Way(
        "cpu_kernel_on_a_batch",
        leading_axis,
        pick=lambda field: field[1],
        predict=lambda result, x: result.predict(_with_neighbours(x))[1],
        traits=BASIC,
        route=lambda: pretend_processor(this_processor()),
        precisions=NATIVE,
    ),
    Way("cpu_kernel_in_tiles", jaxmlr.fit, traits=BASIC, shape=(160, 44), precisions=NATIVE, effort=0.25),
    Way("no_cpu_kernel", jaxmlr.fit, traits=BASIC | {"direct"}, route=lambda: pretend_processor(None)),
    Way("own_weights", own_weights, traits=INDIRECT),
    Way("own_ridges", own_ridges, traits=INDIRECT),
    Way("wide", jaxmlr.fit, shape=(16, 40)),
    Way("many_outputs", many_outputs, traits=INDIRECT, shape=(300, 100), effort=0.25),
    Way("many_wide_outputs", many_outputs, traits=BASIC, shape=(100, 130), effort=0.1),
    Way("infer", jaxmlr.infer, traits=EVERYTHING - {"ridge"}, precisions=ALL),
    Way("merged", merged, traits=ROUGH, precisions=ALL),
    Way("streamed", streamed, traits=BASIC | {"direct"}),
    Way("descent", jaxmlr.fit_descent, traits=ROUGH, precisions=ALL),
    Way("one_candidate", one_candidate, traits=ROUGH, precisions=ALL),
    Way("sharded", sharded, traits=BASIC, precisions=UNROUNDED, effort=0.5),
    Way("estimators", estimator, traits=frozenset({"ridge", "direct"})),
    Way("frames", frames, predict=lambda result, x: np.asarray(result.predict(_frame(x))), traits=BASIC),
    Way("tpu", jaxmlr.fit, route=without_float64, precisions=("float32", "float64_x64_off")),
    _gpu(90, USUAL),
    _gpu(89, ("float32",)),
]
WAYS = [dataclasses.replace(way, precision=precision) for way in TABLE for precision in way.precisions]
