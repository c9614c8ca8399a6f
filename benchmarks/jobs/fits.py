"""Finding the coefficients."""

from typing import Any

import jax
import jax.numpy as jnp

import jaxmlr
from benchmarks import reference
from benchmarks.case import Contender, Job
from benchmarks.data import Data, Spec
from benchmarks.jobs.inference import statsmodels_loop
from benchmarks.jobs.ours import fitting, ours
from benchmarks.jobs.solvers import NORMAL_EQUATIONS, normal_equations, peers
from benchmarks.libraries import Jax, JaxLoop

BATCH_SAMPLES = 65_536


def fit(spec: Spec, way: str = "eager", everyone: bool = False) -> Job:
    return _among_solvers(fitting(jaxmlr.fit, spec, way), spec, everyone)


def fit_descent(spec: Spec, way: str = "eager") -> Job:
    return _among_solvers(fitting(jaxmlr.fit_descent, spec, way), spec)


def fit_row(spec: Spec, way: str = "eager") -> Job:
    """For m = 1."""
    contender = fitting(jaxmlr.fit_row, spec, way)
    return _among_solvers(contender._replace(arguments=lambda data: data._replace(y=data.y[..., 0])), spec)


def vmapped_rows(spec: Spec) -> Job:
    row = fitting(jaxmlr.fit_row, spec)
    rows = row._replace(name="jaxmlr.fit_row, vmapped", run=jax.jit(jax.vmap(row.run, (None, 1, None))))
    return _among_solvers(rows, spec).beside(plain_fit(spec))


def summarize(spec: Spec, way: str = "eager") -> Job:
    def run(x: Any, y: Any, weights: Any) -> jaxmlr.Fit:
        return jaxmlr.summarize(x, y, weights=weights).fit(fit_intercept=spec.intercept)

    return _among_solvers(ours("summarize", spec, run, way, answer=lambda fit: fit.coef), spec)


def stream(spec: Spec) -> Job:
    def cut(data: Data) -> list[Any]:
        arrays = [array for array in data if array is not None]
        return [[array[at : at + BATCH_SAMPLES] for array in arrays] for at in range(0, spec.d, BATCH_SAMPLES)]

    def run(*batches: Any) -> jaxmlr.Fit:
        return jaxmlr.summarize_stream(batches, progress=False).fit(fit_intercept=spec.intercept)

    contender = ours("summarize_stream", spec, run, answer=lambda fit: fit.coef, arguments=cut)
    contender = contender if spec.host else contender._replace(library=JaxLoop())
    return _among_solvers(contender, spec).beside(plain_fit(spec))


def few_singular(spec: Spec) -> Job:
    """Beside the same batch with its singular members replaced, which shows what they cost."""

    def mended(data: Data) -> Data:
        x, step = data.x.copy(), round(1 / spec.singular)
        x[::step] = x[1]
        return data._replace(x=x)

    regular = plain_fit(spec)._replace(name="jaxmlr.fit, none singular", arguments=mended, answer=None)
    return fit(spec).beside(regular)


def missing_outputs(spec: Spec) -> Job:
    def masked(x: Any, y: Any, weights: Any) -> Any:
        def one(column: Any, known: Any) -> Any:
            return normal_equations(spec, x * known[:, None], jnp.where(known, column, 0))

        return jax.vmap(one, 1)(y, weights)

    by_hand = Contender(f"{NORMAL_EQUATIONS}, vmapped", Jax(), jax.jit(masked), role="baseline")
    return Job(reference.coef, [fitting(jaxmlr.fit, spec), by_hand, statsmodels_loop(spec, "params", outputs=100)])


def plain_fit(spec: Spec) -> Contender:
    """`fit` as the yardstick for another of jaxmlr's functions."""
    return fitting(jaxmlr.fit, spec)._replace(role="baseline")


def _among_solvers(contender: Contender, spec: Spec, everyone: bool = False) -> Job:
    return Job(reference.coef, [contender, *peers(spec, everyone)])
