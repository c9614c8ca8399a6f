"""Laws 4 and 5: rows of A are independent, and units do not matter."""

import numpy as np
import pytest
from reference import assert_close, lstsq

from jaxmlr import Status
from laws.law_designs import OPTIONS, for_all, recipes, seeds, tame
from laws.law_judge import Judge, assert_at_most, norms

shares = [-1, -0.5, -0.1, 0.1, 0.5, 1]


def unit(way, share):
    """A power of four, which scales exactly. At a share of one, its square nearly fills the results' range."""
    return way.dtype(4.0 ** round(share * 0.2 * np.finfo(way.result_dtype).maxexp))


def assert_same(way, got, want, y, y_unit=1.0, weight_unit=1.0, x_units=1.0):
    """`got` is `want` in other units."""
    y_unit, size = float(y_unit), np.abs(y).max()
    assert_close(got.coef * x_units / y_unit, want.coef, way.tolerance)
    for name in ("intercept", "predictions"):
        np.testing.assert_allclose(getattr(got, name) / y_unit, getattr(want, name), rtol=0, atol=way.tolerance * size)
    if way.has("status"):
        lengths = np.sqrt(got.row_errors / float(weight_unit)) / y_unit
        np.testing.assert_allclose(lengths, np.sqrt(want.row_errors), rtol=0, atol=way.tolerance * np.linalg.norm(y))
        np.testing.assert_allclose(got.r2, want.r2, rtol=0, atol=way.tolerance)
        np.testing.assert_array_equal((got.rank, got.status), (want.rank, want.status))


@for_all(12, seed=seeds, options=OPTIONS)
def test_law_4_every_way_agrees_with_a_loop_over_the_outputs(way, seed, options):
    problem = tame(way, seed, options)
    model = way.solve(problem)
    coef, intercept, errors = lstsq(problem.x, problem.y, **way.options(problem))
    loop = model._replace(coef=coef, intercept=intercept, predictions=problem.x @ coef.T + intercept, row_errors=errors)
    assert_same(way, model, loop, problem.y)


@for_all(40, recipe=recipes, factor=[0, 1e-12, 1e12, np.nan])
def test_law_4_no_output_changes_another(way, recipe, factor):
    problem = recipe.make(way)
    y = problem.y.copy()
    y[:, 1:] = y[::-1, 1:] * (1 if np.isnan(factor) and not way.has("status") else factor)
    before, after, judge = way.solve(problem), way.solve(problem._replace(y=y)), Judge(way, problem)
    if way.has("status"):
        assert (after.status[0], after.rank[0]) == (before.status[0], before.rank[0])
        if before.status[0] == Status.NOT_CONVERGED:
            return  # halfway down, rounding decides where a descent is
    # A stable solve moves x by its rounding. Near the least kept singular value, 16ε, that turns a direction by
    # up to a sixteenth, and so moves the predictions by that share of the residual.
    moved = norms(judge.roots * (after.predictions - before.predictions)[judge.seen])
    limit = judge.rounding(before.coef) + judge.miss(before.predictions) / 16
    assert_at_most(moved[0], limit[0], "the change in the first output's predictions")


@for_all(16, seed=seeds, options=OPTIONS, share=shares)
def test_law_5_the_units_of_y_do_not_matter(way, seed, options, share):
    problem, factor = tame(way, seed, options), unit(way, share)
    assert_same(way, way.solve(problem._replace(y=factor * problem.y)), way.solve(problem), problem.y, y_unit=factor)


@for_all(16, seed=seeds, options=["weights", "weights and ridge"], share=shares)
def test_law_5_the_scale_of_the_weights_does_not_matter(way, seed, options, share):
    problem, factor = tame(way, seed, options), unit(way, share)
    scaled = problem._replace(weights=factor * problem.weights, ridge=float(factor) * problem.ridge)
    assert_same(way, way.solve(scaled), way.solve(problem), problem.y, weight_unit=factor)


@for_all(16, seed=seeds, options=["plain", "intercept", "weights"], share=shares)
def test_law_5_the_units_of_a_column_do_not_matter(way, seed, options, share):
    problem, (d, n) = tame(way, seed, options), way.shape
    # Below full rank the smallest solution depends on the units, unless all the columns change alike.
    spread = np.random.default_rng(seed).uniform(-1, 1, n) if d > n else np.ones(n)
    units = np.array([unit(way, share * each) for each in spread])
    assert_same(way, way.solve(problem._replace(x=units * problem.x)), way.solve(problem), problem.y, x_units=units)


@pytest.mark.needs("status")
@for_all(6, seed=seeds, options=["plain", "intercept", "weights"], sign=[-1, 1])
def test_law_5_coefficients_out_of_range_are_invalid(way, seed, options, sign):
    problem, factor = tame(way, seed, options), unit(way, 1.6 * sign)
    model = way.solve(problem._replace(x=problem.x / factor, y=problem.y * np.array([factor, 1, 1], way.dtype)))
    assert model.status[0] == Status.INVALID_INPUT and np.isnan(model.coef[0]).all()
    assert_close(model.coef[1:] / float(factor), way.solve(problem).coef[1:], way.tolerance)


@pytest.mark.needs("status")
@for_all(4, seed=seeds, options=OPTIONS)
def test_law_5_an_error_out_of_range_is_infinite_beside_right_coefficients(way, seed, options):
    problem, factor = tame(way, seed, options), unit(way, 2)
    plain, scaled = way.solve(problem), way.solve(problem._replace(y=factor * problem.y))
    assert_close(scaled.coef / float(factor), plain.coef, way.tolerance)
    np.testing.assert_array_equal(scaled.status, plain.status)
    np.testing.assert_allclose(scaled.r2, plain.r2, rtol=0, atol=way.tolerance)
    assert np.isposinf(scaled.row_errors[plain.row_errors > way.eps]).all()
