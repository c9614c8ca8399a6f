"""Laws 8 to 10: the caller's arrays, ties and bad input, and cost."""

import jax
import numpy as np
import pytest
from reference import aligned, assert_close, largest_array, lstsq

from jaxmlr import Status
from laws.law_designs import OPTIONS, for_all, seeds, tame, tied
from laws.law_judge import Judge
from laws.ways import OUTPUTS


@pytest.mark.needs("direct")
@for_all(12, seed=seeds, options=OPTIONS)
def test_law_8_the_arrays_are_the_callers_again(way, seed, options):
    problem = tame(way, seed, options)
    arrays = {name: aligned(a) for name, a in problem._asdict().items() if isinstance(a, np.ndarray)}
    want = way.solve(problem._replace(**arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, getattr(problem, name))

    result = way.result(problem._replace(**arrays))
    for array in arrays.values():
        array.fill(np.nan)
    np.testing.assert_array_equal(way.model(result, problem.x).coef, want.coef)

    x = aligned(problem.x)
    predictions = result.predict(x)
    x.fill(np.nan)
    np.testing.assert_array_equal(np.asarray(predictions)[:, :OUTPUTS], want.predictions)


@for_all(30, seed=seeds, options=["plain", "intercept", "weights"])
def test_law_9_ties_go_to_the_smallest_coefficients(way, seed, options):
    problem, rank = tied(way, seed, options)
    model, values = way.solve(problem), np.linalg.svd(Judge(way, problem).u.astype(float), compute_uv=False)
    condition = values[0] / values[rank - 1] if rank else 1
    want = lstsq(problem.x, problem.y, **way.options(problem))[0]
    assert_close(model.coef, want, max(way.tolerance, 4 * condition**2 * way.eps))
    if way.has("status"):
        assert (model.rank == rank).all() and (model.status == Status.RANK_DEFICIENT).all()


@pytest.mark.needs("ridge")
@for_all(4, seed=seeds)
def test_law_9_the_intercept_is_never_penalised(way, seed):
    problem = tame(way, seed, "weights")._replace(ridge=1e25)
    assert_close(way.solve(problem).intercept, Judge(way, problem).y_mean.astype(float), way.tolerance)


@pytest.mark.needs("status")
@for_all(
    30,
    seed=seeds,
    options=OPTIONS,
    name=["x", "y", "weights"],
    value=[np.nan, np.inf, -np.inf],
)
def test_law_9_a_bad_value_spoils_just_what_it_touches(way, seed, options, name, value):
    problem = tame(way, seed, "weights" if name == "weights" else options)
    spoilt = getattr(problem, name).copy()
    if name == "weights":
        spoilt[7] = -1 if value < 0 else value
    else:
        spoilt[7, 1] = value
    clean, model = way.solve(problem), way.solve(problem._replace(**{name: spoilt}))
    touched = (np.arange(OUTPUTS) == 1) | (name != "y")
    np.testing.assert_array_equal(model.status, np.where(touched, Status.INVALID_INPUT, clean.status))
    for field in (model.coef, model.intercept, model.row_errors, model.r2):
        assert np.isnan(field[touched]).all() and np.isfinite(field[~touched]).all()
    assert_close(model.coef[~touched], clean.coef[~touched], way.tolerance)


@pytest.mark.needs("status")
@for_all(8, seed=seeds, value=[np.nan, np.inf, 3e38])
def test_law_9_a_sample_of_weight_zero_touches_nothing(way, seed, value):
    problem = tame(way, seed, "weights")
    x, y = (np.where(problem.weights[:, None] > 0, a, way.dtype(value)) for a in (problem.x, problem.y))
    clean, model = way.solve(problem), way.model(way.result(problem._replace(x=x, y=y)), problem.x)
    assert_close(model.coef, clean.coef, way.tolerance)
    assert_close(model.predictions, clean.predictions, way.tolerance)
    np.testing.assert_array_equal(model.status, clean.status)


@pytest.mark.needs("status")
@for_all(6, seed=seeds, level=[0, 0.1, -3e7])
def test_law_9_nothing_to_explain_has_no_r2(way, seed, level):
    problem = tame(way, seed, "weights")
    problem.y[:, 0] = level
    model = way.solve(problem)
    assert (
        np.isnan(model.r2).tolist() == [True, False, False] and (np.abs(model.coef[0]) <= way.eps**2 * abs(level)).all()
    )
    np.testing.assert_allclose(model.intercept[0], level, rtol=way.eps)

    empty = way.solve(problem._replace(weights=0 * problem.weights))
    assert np.isnan(empty.r2).all() and (empty.status == Status.RANK_DEFICIENT).all()
    assert not any(field.any() for field in (empty.coef, empty.intercept, empty.row_errors, empty.rank))


@pytest.mark.needs("direct", "status")
def test_law_9_a_bad_shape_raises_with_the_cause_and_the_fix(way):
    problem = tame(way, 0, "weights")
    with pytest.raises(ValueError, match=r"x must be .*x\[:, None\]"):
        way.result(problem._replace(x=problem.x[:, 0]))
    with pytest.raises(ValueError, match=r"y has shape .* but x has shape"):
        way.result(problem._replace(y=problem.y[:5]))
    with pytest.raises(ValueError, match=r"weights has shape .* must be"):
        way.result(problem._replace(weights=problem.weights[:5]))


@pytest.mark.needs("traceable", "native")
def test_law_10_no_array_outgrows_the_data(way):
    def largest(function, factor):
        d, n = way.shape
        d, n = (factor * d, n) if d > n else (d, factor * n)
        arrays = (jax.ShapeDtypeStruct(shape, way.dtype) for shape in [(d, n), (d, OUTPUTS), (d,)])
        return largest_array(jax.jit(function).lower(*arrays))

    def growth(function):
        return largest(function, 32) / largest(function, 8)

    assert growth(lambda x, y, weights: way.call(x, y, fit_intercept=True, weights=weights).coef) <= 4.5
    assert growth(lambda x, y, weights: (x @ x.T, x.T @ x)) > 15
