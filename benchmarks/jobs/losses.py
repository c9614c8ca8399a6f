"""The predictions and the error of a given matrix, and derivatives."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxmlr
from benchmarks import reference
from benchmarks.case import Contender, Job
from benchmarks.data import Data, Spec
from benchmarks.jobs.ours import fitting, ours
from benchmarks.jobs.solvers import jnp_lstsq, whole_job
from benchmarks.libraries import Jax, Library, torch_for

BY_HAND = "jnp by hand"


def loss(spec: Spec, function: Callable[..., Any], way: str = "eager") -> Job:
    """`e_mlr`, `row_errors`, or `e_lr` for m = 1."""

    def run(coef: Any, intercept: Any, x: Any, y: Any, weights: Any) -> Any:
        return function(coef, x, y, intercept=intercept, weights=weights)

    def one_row(data: Data) -> tuple[Any, ...]:
        coef, intercept, x, y, weights = _with_model(spec, data)
        return coef[0], None if intercept is None else intercept[0, ...], x, y[:, 0], weights

    def expression(*arguments: Any) -> Any:
        errors = _row_errors(*arguments)
        return errors.sum() if function is jaxmlr.e_mlr else errors

    arguments = functools.partial(_with_model, spec)
    contender = ours(function.__name__, spec, run, way, arguments=one_row if function is jaxmlr.e_lr else arguments)
    return Job(
        lambda _, data: np.asarray(expression(*arguments(data))),
        [contender, *_expressions(spec, expression, arguments)],
    )


def predict(spec: Spec, way: str = "eager") -> Job:
    def fitted(data: Data) -> tuple[Any, ...]:
        return fitting(jaxmlr.fit, spec).run(*data), data.x

    def parameters(data: Data) -> tuple[Any, ...]:
        fit, x = fitted(data)
        return np.array(fit.coef, x.dtype), np.array(fit.intercept, x.dtype) if spec.intercept else None, x

    def predictions(_: Spec, data: Data) -> np.ndarray:
        coef = reference.coef(spec, data)
        offset = np.average(data.y - data.x @ coef.T, 0, data.weights) if spec.intercept else None
        return _outputs(coef, offset, data.x)

    contender = ours("Fit.predict", spec, jaxmlr.Fit.predict, way, arguments=fitted)
    return Job(predictions, [contender, *_expressions(spec, _outputs, parameters)])


def loss_gradient(spec: Spec) -> Job:
    """E_MLR with its gradient in the coefficients."""

    def e_mlr(coef: Any, intercept: Any, x: Any, y: Any, weights: Any) -> Any:
        return jaxmlr.e_mlr(coef, x, y, intercept=intercept, weights=weights)

    def torch_gradient(coef: Any, *rest: Any) -> Any:
        coef = coef.detach().requires_grad_()
        value = _row_errors(coef, *rest).sum()
        value.backward()
        return value, coef.grad

    def gradient(_: Spec, data: Data) -> np.ndarray:
        residual = _outputs(*_with_model(spec, data)[:3]) - data.y
        return 2 * (residual if data.weights is None else data.weights[:, None] * residual).T @ data.x

    contenders = (
        ours("e_mlr", spec, jax.value_and_grad(e_mlr), "jit"),
        _by_hand(jax.value_and_grad(lambda *arguments: _row_errors(*arguments).sum())),
        Contender("torch by hand", torch_for(spec.host), torch_gradient),
    )
    details = {"arguments": functools.partial(_with_model, spec), "answer": lambda pair: pair[1]}
    return Job(gradient, [contender._replace(**details) for contender in contenders])


def fit_gradient(spec: Spec) -> Job:
    """The gradient of |A|² / 2 in x and y. torch is left out: its backward pass forms a d×d matrix."""

    def gradient(solve: Callable[..., Any]) -> Callable[..., Any]:
        return jax.grad(lambda *data: jnp.sum(solve(*data) ** 2) / 2, (0, 1))

    fit = fitting(jaxmlr.fit, spec).run
    contenders = (
        ours("fit", spec, gradient(lambda *data: fit(*data).coef), "jit"),
        _by_hand(gradient(whole_job(jnp_lstsq, spec)))._replace(name="jnp.linalg.lstsq"),
    )
    return Job(reference.coef_gradient, [contender._replace(answer=lambda pair: pair[0]) for contender in contenders])


def _expressions(spec: Spec, expression: Callable[..., Any], arguments: Callable[[Data], Any]) -> list[Contender]:
    native = Contender("NumPy by hand", Library(), expression) if spec.host else _by_hand(expression)
    torch = Contender("torch by hand", torch_for(spec.host), expression)
    return [contender._replace(arguments=arguments) for contender in (native, torch)]


def _by_hand(function: Callable[..., Any]) -> Contender:
    """Compiled at full precision, which is not a GPU's default."""

    def run(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return Contender(BY_HAND, Jax(), jax.jit(run))


def _with_model(spec: Spec, data: Data) -> tuple[Any, ...]:
    """The data after a model that is far from the best, and the same in either precision."""
    coef = np.random.default_rng(1).standard_normal((spec.m, spec.n), np.float32).astype(data.x.dtype)
    return coef, np.ones(spec.m, coef.dtype) if spec.intercept else None, *data


def _outputs(coef: Any, intercept: Any, x: Any) -> Any:
    return x @ coef.T if intercept is None else x @ coef.T + intercept


def _row_errors(coef: Any, intercept: Any, x: Any, y: Any, weights: Any) -> Any:
    squares = (_outputs(coef, intercept, x) - y) ** 2
    return (squares if weights is None else weights[:, None] * squares).sum(0)
