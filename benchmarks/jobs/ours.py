"""jaxmlr as a contender."""

import operator
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.case import Contender
from benchmarks.data import Spec
from benchmarks.libraries import jax_for


def ours(name: str, spec: Spec, run: Callable[..., Any], way: str = "eager", **details: Any) -> Contender:
    """`run` called eagerly, under "jit", or under "vmap" over the problems."""
    run = {"eager": run, "jit": jax.jit(run), "vmap": jax.jit(jax.vmap(run))}[way]
    return Contender(f"jaxmlr.{name}", jax_for(spec.host), run, role="ours", **details)


def fitting(function: Callable[..., Any], spec: Spec, way: str = "eager", field: str = "coef") -> Contender:
    """A function with the signature of `fit`. Its whole result is returned, so that `jit` can drop none of it."""

    def run(x: Any, y: Any, weights: Any) -> Any:
        return function(x, y, weights=weights, fit_intercept=spec.intercept)

    return ours(function.__name__, spec, run, way, answer=operator.attrgetter(field))
