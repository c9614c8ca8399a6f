"""Test problems, and answers to them that share no code with the library."""

import contextlib
import math
import re
from unittest import mock

import jax
import mpmath
import numpy as np
import scipy.linalg

from jaxmlr._jax.machine import Machine


def problem(d, n, m, *, condition=1.0, noise=0.1, offset=0.0, lead=(), dtype=np.float32, seed=0):
    random = np.random.default_rng(seed)

    def normal(*shape):
        real = random.normal(size=shape)
        return real + 1j * random.normal(size=shape) if np.issubdtype(dtype, np.complexfloating) else real

    mix = np.geomspace(1, 1 / condition, n)[:, None] * np.linalg.qr(normal(n, n))[0]
    x = (normal(*lead, d, n) @ mix + offset).astype(dtype)
    return x, (x @ normal(*lead, n, m) + offset + noise * normal(*lead, d, m)).astype(dtype)


def lstsq(x, y, *, fit_intercept=False, weights=None, ridge=0.0, rcond=1e-11):
    """coef (m, n), intercept (m,) and errors (m,), by a float64 SVD of each output's own rows."""
    x, y = (np.asarray(a, complex if np.iscomplexobj(y) else float) for a in (x, y))
    (d, n), m = x.shape, y.shape[1]
    weights = np.ones(d) if weights is None else np.asarray(weights, float)
    rows = []
    for y_k, w, penalty in zip(y.T, np.broadcast_to(weights.T, (m, d)), np.broadcast_to(ridge, m), strict=True):
        x_k, y_k, w = x[w > 0], y_k[w > 0], w[w > 0]
        x_mean, y_mean = (w @ a * (fit_intercept / w.sum() if len(w) else 0) for a in (x_k, y_k))
        design = np.vstack([np.sqrt(w)[:, None] * (x_k - x_mean), np.sqrt(penalty) * np.eye(n)])
        coef = np.linalg.lstsq(design, np.r_[np.sqrt(w) * (y_k - y_mean), np.zeros(n)], rcond=rcond)[0]
        rows.append((coef, y_mean - coef @ x_mean, w @ np.abs((x_k - x_mean) @ coef - (y_k - y_mean)) ** 2))
    return tuple(map(np.array, zip(*rows, strict=True)))


def exact(x, y, *, fit_intercept=False, ridge=0.0):
    """coef (m, n) in 250 digits. A vanishing ridge picks the smallest solution."""
    with mpmath.workdps(250):
        x, y = (mpmath.matrix(np.asarray(a, float).tolist()) for a in (x, y))
        if fit_intercept:
            x, y = (a - mpmath.ones(a.rows) * a / a.rows for a in (x, y))
        penalty = mpmath.mpf(float(ridge)) + mpmath.mpf(10) ** -120
        return np.array(((x.T * x + penalty * mpmath.eye(x.cols)) ** -1 * x.T * y).T.tolist(), float)


def refined(x, y):
    """coef (m, n) for float64 data of full rank, by Björck's refinement with residuals in exact integers."""
    to_integers = np.vectorize(lambda value: int(value * 2.0**200), otypes=[object])
    whole_x, whole_y, (q, r) = to_integers(x), to_integers(y), np.linalg.qr(x)
    coef, residual = to_integers(np.zeros((x.shape[1], y.shape[1]))), 0 * whole_y
    for _ in range(8):
        miss = (((whole_y - residual) * 2**200 - whole_x @ coef) / 2**400).astype(float)
        slope = (whole_x.T @ residual / 2**400).astype(float)
        step = q.T @ miss + scipy.linalg.solve_triangular(r, slope, trans="T")
        coef, residual = (
            coef + to_integers(scipy.linalg.solve_triangular(r, step)),
            residual + to_integers(miss - q @ step),
        )
    return (coef.T / 2**200).astype(float)


def error(got, want):
    return np.linalg.norm(np.asarray(got) - want) / np.linalg.norm(want)


def assert_close(got, want, tolerance=1e-5):
    """Every entry is within `tolerance` of the largest."""
    want = np.asarray(want)
    assert np.shape(got) == want.shape
    scale = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(np.asarray(got), want, rtol=0, atol=tolerance * scale)


def assert_fits(result, x, y, tolerance=1e-5, **options):
    coef, intercept, errors = lstsq(x, y, **options)
    assert_close(result.coef, coef, tolerance)
    np.testing.assert_allclose(result.intercept, intercept, rtol=tolerance, atol=tolerance * np.abs(coef).max())
    residual_floor = tolerance * np.sqrt(np.nansum(np.abs(y) ** 2))
    np.testing.assert_allclose(np.sqrt(result.row_errors), np.sqrt(errors), rtol=tolerance, atol=residual_floor / 10)


def assert_as_good_as_qr(coef, x, y):
    want = refined(x, y) if x.dtype == np.float64 else lstsq(x, y, rcond=1e-15)[0]
    lapack = scipy.linalg.lstsq(x, y, cond=1e-30, lapack_driver="gelsy")[0].T
    assert error(coef, want) <= 4 * max(error(lapack, want), np.finfo(x.dtype).eps)


def aligned(values):
    """A copy that starts on a 64-byte boundary, which JAX reads in place."""
    spare = np.empty(values.size + 64, values.dtype)
    start = next(at for at in range(64) if spare[at:].ctypes.data % 64 == 0)
    spare[start : start + values.size] = values.ravel()
    return spare[start : start + values.size].reshape(values.shape)


def array_shapes(lowered):
    """The shape of every array in a lowered program, with its axes sorted and those of length one left out."""
    shapes = (map(int, axes.split("x")[:-1]) for axes in set(re.findall(r"tensor<((?:\d+x)+)", lowered.as_text())))
    return {tuple(sorted(length for length in shape if length != 1)) for shape in shapes}


def largest_array(lowered):
    return max(map(math.prod, array_shapes(lowered)))


@contextlib.contextmanager
def without_float64():
    """Run a TPU's route on the CPU."""
    jax.clear_caches()
    with mock.patch("jaxmlr._jax.machine.machine_for", lambda *_: Machine("tpu", has_float64=False)):
        yield
    jax.clear_caches()
