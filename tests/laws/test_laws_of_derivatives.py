"""Laws 6 and 7: a derivative is right or it raises, and a result is its public fields."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from reference import assert_close

from laws.law_designs import for_all, recipes, seeds, tame
from laws.law_judge import Judge, assert_at_most, assert_minimises, norms

FIELDS = {"coef": 1, "intercept": 1, "row_errors": 2, "r2": 0}  # and the power of y's unit in each
RIDGE = 2.0


def normal_equations(x, y, weights, ridge):
    """The fields, analytic in every argument, so that a step along the imaginary axis differentiates them exactly."""
    x_mean, y_mean = (weights @ a / weights.sum() for a in (x, y))
    u, v = x - x_mean, y - y_mean
    coef = np.linalg.solve(u.T * weights @ u + ridge * np.eye(x.shape[1]), u.T * weights @ v)
    errors = weights @ (u @ coef - v) ** 2
    return coef.T, y_mean - x_mean @ coef, errors, 1 - errors / (weights @ v**2)


def ridge_for(way):
    """Wide data has a derivative in a weight of zero only under a ridge, as the sample would raise the rank."""
    d, n = way.shape
    return {"ridge": RIDGE} if d < n else {}


@functools.cache
def pullback(way):
    def fields(x, y, weights):
        result = way.call(x, y, fit_intercept=True, weights=weights, **ridge_for(way))
        return [way.pick(getattr(result, name)) for name in FIELDS]

    return jax.jit(lambda point, cotangents: jax.vjp(fields, *point)[1](cotangents))


@pytest.mark.needs("traceable", "native")
@for_all(12, seed=seeds, field=list(FIELDS), y_unit=[1.0, 2.0**-40, 2.0**40])
def test_law_6_a_derivative_is_right_or_it_raises(way, seed, field, y_unit):
    problem, random = tame(way, seed, "weights"), np.random.default_rng(seed)
    point = [a.astype(float) for a in (problem.x, problem.y, problem.weights)]
    exact = functools.partial(normal_equations, ridge=ridge_for(way).get("ridge", 0))
    cotangents = [
        (random.normal(size=value.shape) * (name == field)).astype(way.dtype)
        for name, value in zip(FIELDS, exact(*point), strict=True)
    ]
    in_units = [cotangent / y_unit**power for cotangent, power in zip(cotangents, FIELDS.values(), strict=True)]
    try:
        gradients = pullback(way)((problem.x, problem.y * y_unit, problem.weights), in_units)
    except TypeError as error:
        assert not way.has("smooth") and "differentiable" in str(error)
        return

    everywhere, weights_of_zero = True, problem.weights == 0
    for argument, where in [(0, everywhere), (1, everywhere), (2, everywhere), (2, weights_of_zero)]:
        gradient = np.asarray(gradients[argument], float) * (y_unit if argument == 1 else 1)
        direction = random.normal(size=gradient.shape) * where
        stepped = exact(*(a + 1e-30j * direction if at == argument else a for at, a in enumerate(point)))
        want = sum(np.vdot(c, value.imag) for c, value in zip(cotangents, stepped, strict=True)) / 1e-30
        # An error of that share of the gradient's length, seen along a normal direction, to four deviations.
        # In wide data an error's gradient is the ridge / σ² that is left of larger terms, and σ² is about n.
        cancellation = way.shape[1] / RIDGE if ridge_for(way) and field in ("row_errors", "r2") else 1
        limit = 4 * way.tolerance * cancellation * np.linalg.norm(gradient)
        assert_at_most(np.abs(np.vdot(gradient, direction) - want), limit, f"the error in argument {argument}")


@functools.cache
def pushforward(way):
    def coef(x, y):
        return way.pick(way.call(x, y, fit_intercept=True).coef)

    return jax.jit(lambda x, y, change: jax.jvp(functools.partial(coef, x), (y,), (change,))[1])


@pytest.mark.needs("smooth", "native")
@for_all(40, recipe=recipes)
def test_law_6_the_derivative_in_y_is_the_fit_of_the_change(way, recipe):
    problem = recipe._replace(options="intercept").make(way)
    tangent = pushforward(way)(problem.x, problem.y[::-1].copy(), problem.y)
    # The n entries of Xᵀ dy are rounded, and the inverse carries that to √n κ ε of dy, for a κ up to 1 / 16ε.
    judge = Judge(way, problem)
    columns = judge.u[:, norms(judge.u) > 0]
    values = np.linalg.svdvals((columns / norms(columns)).astype(float))
    condition = 1 / values[values > 16 * way.eps].min()
    # Where no wider type exists, the inverse itself is good to κ² ε, while that is under ε^⅓; then QR takes over.
    # Wide data's κ is that of its kernel, in which the columns cannot be rescaled.
    squared = condition**2 if way.shape[0] > way.shape[1] else np.inf
    of_inverse = min(squared * way.eps, way.eps ** (1 / 3)) * (way.dtype == np.float64 or way.name == "tpu")
    slack = judge.n**0.5 * (way.eps * condition + of_inverse) * norms(judge.v)
    assert_minimises(judge, np.asarray(tangent, float), slack=slack)


@pytest.mark.needs("status")
@for_all(20, recipe=recipes, scale=[1, 0, -2], shift=[0, 100])
def test_law_7_predict_follows_the_fields(way, recipe, scale, shift):
    problem = recipe.make(way)
    result = way.result(problem)
    edited = dataclasses.replace(result, coef=scale * result.coef, intercept=result.intercept + shift)
    model, fitted, x = way.model(edited, problem.x), way.model(result, problem.x), problem.x.astype(float)
    # The intercept stands for the level at the mean of x, and may be off by the rounding of the terms there.
    at_mean = np.abs(Judge(way, problem).x_mean) @ np.abs(fitted.coef.T) + np.abs(fitted.intercept)
    terms = np.abs(x) @ np.abs(model.coef.T) + np.abs(model.intercept) + (1 + abs(scale)) * at_mean
    gap = np.abs(model.predictions - (x @ model.coef.T + model.intercept))
    assert_at_most((gap / (terms + 1e-300)).max(0), x.shape[1] ** 0.5 * way.eps, "the gap, as a share of the terms")


@pytest.mark.needs("traceable", "native")
@for_all(4, seed=seeds)
def test_law_7_gradients_reach_the_fields(way, seed):
    problem = tame(way, seed, "weights")
    result = way.result(problem)

    def overlap(coef, intercept):
        return (way.predict(dataclasses.replace(result, coef=coef, intercept=intercept), problem.x) * problem.y).sum()

    coef, intercept = map(way.pick, jax.grad(overlap, (0, 1))(result.coef, result.intercept))
    assert_close(coef, problem.y.T.astype(float) @ problem.x, way.tolerance)
    assert_close(intercept, problem.y.sum(0, dtype=float), way.tolerance)
