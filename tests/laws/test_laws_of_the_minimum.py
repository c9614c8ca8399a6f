"""Laws 1 to 3: the model minimises the error, the reported error is the model's, and OK means accurate."""

import numpy as np
import pytest

from jaxmlr import Status
from laws.law_designs import OPTIONS, for_all, recipes, seeds, tame
from laws.law_judge import LONG, Judge, assert_at_most, assert_minimises, norms


@for_all(100, recipe=recipes)
def test_law_1_the_model_minimises_the_error(way, recipe):
    problem = recipe.make(way)
    model = way.solve(problem)
    if way.has("status"):
        assert set(model.status) <= {Status.OK, Status.RANK_DEFICIENT, *[Status.NOT_CONVERGED] * way.descends}
    assert_minimises(Judge(way, problem), model.coef, model.predictions, model.status == Status.NOT_CONVERGED)


@pytest.mark.needs("status")
@for_all(100, recipe=recipes)
def test_law_2_the_reported_error_is_the_models(way, recipe):
    problem = recipe.make(way)
    model, judge = way.solve(problem), Judge(way, problem)
    reported, achieved = np.sqrt(model.row_errors), judge.miss(model.predictions)
    slack = (1.03**0.5 - 1) * achieved + judge.rounding(model.coef)
    assert_at_most(np.abs(reported - achieved), slack, f"the gap from {reported} to {achieved}")
    if judge.seen.sum() > judge.n + 1:
        assert (reported[achieved > 0] > 0).all(), "rounding made an error zero"

    total = norms(judge.v)
    np.testing.assert_allclose(model.r2, 1 - (reported / total) ** 2, rtol=0.03, atol=way.tolerance)
    if problem.fit_intercept:
        assert (model.r2[model.status != Status.NOT_CONVERGED] >= -way.eps).all()


@pytest.mark.skipif(np.finfo(LONG).eps > 1e-18, reason="the exact answer needs a type wider than float64")
@pytest.mark.needs("status")
@for_all(100, recipe=recipes)
def test_law_3_ok_means_accurate(way, recipe):
    problem = recipe.make(way)
    model, judge = way.solve(problem), Judge(way, problem)
    ok = model.status == Status.OK
    if judge.clear_fit()[1] == judge.n:
        assert (model.rank == judge.n).all() and (ok.all() or way.descends), "a clear direction was dropped"
    if not ok.any():
        return
    assert (model.rank[ok] == judge.n).all()
    exact = judge.exact_fit()
    if way.descends:
        limit = 1.001 * judge.objective(exact) + judge.rounding(exact)
        assert_at_most(judge.objective(model.coef)[ok], limit[ok], "the residual")
    else:
        # A float64 Summary takes each sample through up to four QRs, whose errors add as squares.
        summarised = way.name in ("merged", "streamed") and way.precision == "float64"
        limit = 4 * np.maximum((1 + summarised) * judge.qr_distance(exact), way.eps * judge.distance(0, exact))
        assert_at_most(judge.distance(model.coef, exact)[ok], limit[ok], "the coefficients' error")


@pytest.mark.needs("status")
@for_all(8, seed=seeds, options=OPTIONS)
def test_law_3_a_tame_problem_has_its_true_rank_and_status(way, seed, options):
    problem = tame(way, seed, options)
    model, judge = way.solve(problem), Judge(way, problem)
    rank = judge.n if problem.ridge else min(judge.n, judge.seen.sum() - problem.fit_intercept)
    assert (model.rank == rank).all()
    assert (model.status == (Status.OK if rank == judge.n else Status.RANK_DEFICIENT)).all()
