"""The right answers, in float64 NumPy and independent of jaxmlr."""

import numpy as np

from benchmarks.data import Data, Spec, whitened

RIDGES = np.logspace(-4, 4, 20)
FOLDS = 5


def coef(spec: Spec, data: Data, ridge: float = 0.0) -> np.ndarray:
    """(..., m, n), the solution of least norm."""
    if spec.missing:
        products = (data.x[:, :, None] * data.x[:, None]).reshape(spec.d, -1)
        grams = (data.weights.T @ products).reshape(spec.m, spec.n, spec.n)
        return np.linalg.solve(grams, (np.nan_to_num(data.y).T @ data.x)[..., None])[..., 0]
    x, y = whitened(spec, *data)
    if spec.is_wide:
        return (np.linalg.pinv(x, spec.cutoff) @ y).mT
    inverse = _inverse_gram(spec, x, ridge)
    solution = inverse @ (x.mT @ y)
    for _ in range(2 if spec.precision == "float64" else 0):  # refinement wins back what squaring lost
        solution += inverse @ (x.mT @ (y - x @ solution) - ridge * solution)
    return solution.mT


def stderr(spec: Spec, data: Data) -> np.ndarray:
    x, y = whitened(spec, *data)
    variance = ((y - x @ coef(spec, data).T) ** 2).sum(0) / (spec.d - spec.n - spec.intercept)
    return np.outer(variance**0.5, np.linalg.norm(np.linalg.inv(np.linalg.qr(x, "r")), axis=1))


def coef_gradient(spec: Spec, data: Data) -> np.ndarray:
    """The gradient of |A|² / 2 in x, at constant rank."""
    x, y = whitened(spec, *data)
    solution = coef(spec, data).T
    adjoint = _inverse_gram(spec, x) @ solution
    gradient = (y - x @ solution) @ adjoint.T - (x @ adjoint) @ solution.T
    return gradient if data.weights is None else gradient * data.weights[:, None] ** 0.5


def least_fold_errors(spec: Spec, data: Data) -> np.ndarray:
    """(m,) each output's held-out mean squared error at its best ridge, averaged over contiguous folds."""
    x, y = whitened(spec.but(intercept=False), *data)
    errors = np.zeros((len(RIDGES), spec.m))
    for test in np.array_split(np.arange(spec.d), FOLDS):
        train = np.delete(np.arange(spec.d), test)
        x_mean, y_mean = (a[train].mean(0) * spec.intercept for a in (x, y))
        u, s, vt = np.linalg.svd(x[train] - x_mean, full_matrices=False)
        left, right, wanted = (x[test] - x_mean) @ vt.T, u.T @ (y[train] - y_mean), y[test] - y_mean
        errors += [(((left * (s / (s**2 + ridge))) @ right - wanted) ** 2).mean(0) for ridge in RIDGES]
    return errors.min(0) / FOLDS


def least_leave_one_out_error(spec: Spec, data: Data) -> np.ndarray:
    """The mean squared leave-one-out error at the best ridge for all outputs."""
    x, y = whitened(spec, *data)
    weights = np.ones(spec.d) if data.weights is None else data.weights
    u, s, _ = np.linalg.svd(x, full_matrices=False)
    projected, squares, errors = u.T @ y, u**2, []
    for ridge in RIDGES:
        kept = s**2 / (s**2 + ridge)
        leverage = squares @ kept + spec.intercept * weights / weights.sum()
        errors.append((((y - u @ (kept[:, None] * projected)) / (1 - leverage[:, None])) ** 2).mean())
    return np.min(errors, keepdims=True)


def _inverse_gram(spec: Spec, x: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    gram = x.mT @ x + ridge * np.eye(spec.n)
    return np.linalg.pinv(gram, spec.cutoff**2, hermitian=True) if spec.singular else np.linalg.inv(gram)
