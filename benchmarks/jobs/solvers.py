"""Other libraries' least-squares solvers, each made to do the whole job: centring, weights and least norm."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.case import Contender
from benchmarks.data import Spec, whitened
from benchmarks.libraries import CuPy, Jax, Library, on_gpu, torch_for

NORMAL_EQUATIONS = "float32 normal equations"

Solver = Callable[[Spec, Any, Any], Any]


def peers(spec: Spec, everyone: bool = False) -> list[Contender]:
    """Those that can be the fastest on this problem, and with `everyone` the slower ones too."""
    on_host, single = spec.host or not on_gpu(), not spec.batch
    in_jax = not spec.host and (everyone or not on_host or spec.is_deficient or spec.d * spec.n < 1e5)
    drivers = ("gelsd", "gelsy") if spec.is_deficient and on_host else ("gels",)
    found = [
        _peer(f"torch.linalg.lstsq ({d})", torch_for(spec.host), functools.partial(torch_lstsq, driver=d), spec)
        for d in drivers
    ]
    if on_host and single:
        found.append(_peer("scipy.linalg.lstsq", Library(), _scipy_lstsq, spec, needs="scipy.linalg"))
    if on_host and single and everyone:
        found.append(_peer("scikit-learn", Library(), _sklearn_fit, spec, needs="sklearn.linear_model"))
    if not on_host and single:
        found.append(_peer("cupy.linalg.lstsq", CuPy(), _cupy_lstsq, spec))
    if in_jax:
        found.append(_peer("jnp.linalg.lstsq", Jax(), jnp_lstsq, spec))
    if everyone and not spec.host and not spec.is_deficient:
        found.append(_peer("lineax QR", Jax(), _lineax_qr, spec, needs="lineax"))
    if spec.dtype == "float32" and not (spec.host or spec.is_wide or spec.is_deficient):
        found.append(_peer(NORMAL_EQUATIONS, Jax(), normal_equations, spec, role="baseline"))
    return found


def whole_job(solver: Solver, spec: Spec) -> Callable[..., Any]:
    """From x, y and weights to the (..., n, m) solution."""
    return lambda *data: solver(spec, *whitened(spec, *data))


def torch_lstsq(spec: Spec, x: Any, y: Any, driver: str = "gels") -> Any:
    import torch

    return torch.linalg.lstsq(x, y, rcond=spec.cutoff, driver=driver).solution


def jnp_lstsq(spec: Spec, x: Any, y: Any) -> Any:
    return jnp.linalg.lstsq(x, y, rcond=spec.cutoff)[0]


def normal_equations(spec: Spec, x: Any, y: Any) -> Any:
    gram, cross = (jnp.matmul(x.T, right, precision="highest") for right in (x, y))
    return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), cross)


def _scipy_lstsq(spec: Spec, x: Any, y: Any) -> Any:
    import scipy.linalg

    return scipy.linalg.lstsq(x, y, cond=spec.cutoff, check_finite=False)[0]


def _sklearn_fit(spec: Spec, x: Any, y: Any) -> Any:
    from sklearn.linear_model import LinearRegression

    return np.atleast_2d(LinearRegression(fit_intercept=False, tol=spec.cutoff).fit(x, y).coef_).T


def _cupy_lstsq(spec: Spec, x: Any, y: Any) -> Any:
    import cupy

    return cupy.linalg.lstsq(x, y, rcond=spec.cutoff)[0]


def _lineax_qr(spec: Spec, x: Any, y: Any) -> Any:
    import lineax

    def solve(column: Any) -> Any:
        return lineax.linear_solve(lineax.MatrixLinearOperator(x), column, lineax.QR(), throw=False).value

    return jax.vmap(solve, 1, 1)(y)


def _peer(name: str, library: Library, solver: Solver, spec: Spec, **details: Any) -> Contender:
    run = whole_job(solver, spec)
    if isinstance(library, Jax):
        run = jax.jit(jax.vmap(run) if spec.batch else run)
    return Contender(name, library, run, lambda solution: solution.swapaxes(-1, -2), **details)
