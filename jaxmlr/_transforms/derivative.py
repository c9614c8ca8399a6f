"""The one derivative rule, for every route.

Write G for the centred Gram matrix, and R and P for the projectors on the kept and the dropped directions,
held fixed where the solve left them. Near that point, a row a of A and a multiplier z in the range are the
only solution of

    R slope = 0,   where slope = (G + ridge) a - Xᴴ W y        a minimises the penalised error
    R span = 0,    where span = a - G z                        this defines z
    P span = 0,    or, when a ridge decides it, P slope = 0    a is the smallest such

for as long as the rank holds. These conditions are smooth in the data, and their Jacobian in (a, z) is
inverted by the factor that the solve already has. So the implicit function theorem gives derivatives
of every order, and no decomposition is ever differentiated.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.batching import has_moved, in_any_problem, over_problems
from jaxmlr._jax.bits import minus
from jaxmlr._jax.dtypes import is_single, real_dtype
from jaxmlr._jax.linalg import one_if_zero, squares, zero_if_bad
from jaxmlr._jax.machine import add_shards
from jaxmlr._jax.programs import own_numerics
from jaxmlr._jax.unstable import zero_from_primal
from jaxmlr._solve.options import Settings
from jaxmlr._solve.report import Solution, Uncertainty, report
from jaxmlr._transforms.batch import Method, Solver
from jaxmlr._transforms.linearisation import (
    Linearisation,
    Sides,
    in_weight_units,
    report_for_derivative,
    solve_conditions,
)
from jaxmlr._transforms.vmap import batchable_solver

Linearised = tuple[tuple[Solution, Linearisation], Array | None]  # and the origin of x, as terms
Inputs = dict[str, Array]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def differentiable(solver: Solver, settings: Settings, problem: Problem) -> Solution:
    """The Solution of a Problem by `solver`; differentiable, and safe under any transformation."""
    return batchable_solver(Method(solver, report), settings)(problem)[0]


@functools.partial(differentiable.defjvp, symbolic_zeros=True)
def _differentiable_jvp(solver: Solver, settings: Settings, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple:
    ((solution, _), _), ((change, _), _) = _linearised_jvp(solver, settings, primals, tangents)
    return solution, change


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _linearised(solver: Solver, settings: Settings, problem: Problem) -> Linearised:
    """The Solution, with what its derivative needs. That is differentiable in turn, which gives the higher orders."""
    return batchable_solver(Method(solver, report_for_derivative), settings._replace(uses_inverse=True))(problem)


@functools.partial(_linearised.defjvp, symbolic_zeros=True)
@own_numerics()
def _linearised_jvp(solver: Solver, settings: Settings, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple:
    (problem,), (direction,) = primals, tangents
    point = _linearised(solver, settings, problem)
    (solution, linear), origin = zeros = zero_from_primal(point, symbolic_zeros=True)
    moved = {name: tangent for name, tangent in direction._asdict().items() if name != "rcond" and has_moved(tangent)}
    if not moved:
        return point, zeros
    rule = functools.partial(_changes, settings=settings._replace(uses_inverse=True))
    rows, multiplier, uncertainty = over_problems(rule, problem.x.ndim - 2)(problem, moved, point)
    solution = solution._replace(rows=solution.rows._replace(**rows))
    if uncertainty:
        solution = solution._replace(uncertainty=solution.uncertainty._replace(**uncertainty))
    return point, ((solution, linear._replace(multiplier=multiplier)), origin)


class _Scaled(NamedTuple):
    """One problem in the results' precision and the Linearisation's units, shifted, and free of bad values.

    Attributes:
        hidden: (d, m) where a weight of zero hides a residual that is not finite; None without weights.
    """

    u: Array  # (d, n)
    v: Array  # (d, m)
    weights: Array | None  # (d, m)
    hidden: Array | None
    u_mean: Array | None  # (1|m, n), a constant
    ridge: Array  # (1|m, 1)
    x_unit: Array  # (1|m,)
    settings: Settings

    def visible(self, values: Array) -> Array:
        return values if self.hidden is None else jnp.where(self.hidden, 0, values)

    def weigh(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * self.visible(values)

    def total(self, values: Array) -> Array:
        return add_shards(self.weigh(values).sum(0), self.settings.sample_axes)

    def weight(self) -> Array:
        return one_if_zero(self.total(jnp.ones((len(self.u), 1), self.ridge.dtype)))

    def centre(self, values: Array) -> Array:
        values = self.visible(values)
        return values - self.total(values) / self.weight() if self.settings.fit_intercept else values

    def residual(self, coef: Array, known: Array | None) -> Array:
        """(d, m) r = v - X a, up to a constant if centred. Its value comes from the `known` (m, d) √w r, if any."""
        r = self.v - self.u @ coef.T
        if known is None:
            return r
        weights = 1.0 if self.weights is None else self.weights
        value = jnp.where(weights > 0, known.T / jnp.sqrt(weights), self.centre(r))
        return lax.stop_gradient(value) + (r - lax.stop_gradient(r))

    def weigh_centred(self, values: Array) -> Array:
        return self.weigh(self.centre(values))

    def correlate(self, weighed: Array) -> Array:
        """Xᴴ weighed, with X centred: from (d, m) to (m, n)."""
        sums = jnp.einsum("dm,dn->mn", weighed, self.u.conj())
        if self.u_mean is not None:  # this term is zero but for the centring's rounding, which the inverse magnifies
            sums -= weighed.sum(0)[:, None] * self.u_mean.conj()
        return add_shards(sums, self.settings.sample_axes)

    def conditions(self, coef: Array, multiplier: Array | None, residual: Array) -> Array:
        """(2, m, n) the slope and the span above, before they are projected. A multiplier of None is zero."""
        span = coef
        if multiplier is not None:
            fixed = self._replace(weights=lax.stop_gradient(self.weights))  # they do not turn the span of the samples
            span -= self.correlate(fixed.weigh_centred(self.u @ multiplier.T / self.x_unit)) / self.x_unit[:, None]
        return jnp.stack([self.ridge * coef - self.correlate(residual), span])

    def jacobian(self, unknowns: Sides) -> Sides:
        """The linear system that `solve_conditions` solves."""
        (coef, multiplier), carried = unknowns
        residual = -self.weigh_centred(self.u @ coef.T)
        return Sides(self.conditions(coef, multiplier, residual if carried is None else residual + carried), carried)


def _changes(problem: Problem, moved: Inputs, point: Linearised, settings: Settings) -> tuple[Inputs, Array, Inputs]:
    """The change in one problem's Rows, multiplier and Uncertainty, when the inputs in `moved` change."""
    ((rows, anchor, uncertainty), linear), origin = point
    inputs, y_unit = {name: getattr(problem, name) for name in moved}, linear.y_unit
    coef = zero_if_bad(rows.coef) / y_unit[:, None]  # an invalid output is NaN, and must not spoil the others' gradient
    scaled = functools.partial(_scaled, problem, point, coef, settings)
    at_point, (m, n) = scaled(inputs), coef.shape

    # Independent samples keep the solution in their span under any ridge, and following that is far more accurate
    # than dividing by a small ridge. But a weight that rises from zero brings in a new sample.
    follows_span = linear.interpolates
    if "weights" in moved:
        follows_span &= (inputs["weights"] != 0).all(0)
    by_ridge = linear.is_settled & ~follows_span

    def invert(data: _Scaled, sides: Sides) -> Array:
        def solver(transposed: bool) -> Callable[[object, Sides], Sides]:
            return lambda _, sides: solve_conditions(
                problem, linear, by_ridge[: sides[0].shape[1]], sides, settings=settings, transposed=transposed
            )

        return lax.custom_linear_solve(data.jacobian, sides, solver(False), solver(True)).conditions

    def sides(multiplier: Array | None, inputs: Inputs) -> Sides:
        data = scaled(inputs)
        moving = data.weigh_centred(data.residual(coef, linear.residual))
        if linear.residual is None and (problem.ridge is None or not is_single(settings.dtype)):
            return Sides(-data.conditions(coef, multiplier, moving))
        fixed = at_point.weigh_centred(at_point.residual(coef, linear.residual))
        if linear.residual is None:
            return Sides(-data.conditions(coef, multiplier, fixed), moving)
        # Since ridge · a = Xᴴ W r, a change in the ridge can be carried by the residual too.
        growth = jnp.where(by_ridge, data.ridge.T / jnp.where(by_ridge, at_point.ridge.T, 1), 0)
        data = data._replace(ridge=jnp.where(by_ridge[:, None], at_point.ridge, data.ridge))
        return Sides(-data.conditions(coef, multiplier, fixed), moving - growth * fixed)

    def change_of_sides(multiplier: Array | None) -> Sides:
        return jax.jvp(functools.partial(sides, multiplier), (inputs,), (moved,))[1]

    def results(inputs: Inputs, coef: Array) -> Inputs:
        data = scaled(inputs)
        residual = data.residual(coef, linear.residual)
        error, total = (data.total(squares(data.centre(values))) for values in (residual, data.v))
        values = {"error": error, "r2": -error / one_if_zero(total)}
        if origin is not None and anchor is not None:
            at_origin = data.total(residual) / data.weight()
            values["level"] = at_origin + (coef * (anchor - origin).sum(1)).sum(1)
            values["intercept"] = at_origin - coef @ origin[0].sum(0)
        if uncertainty is not None:
            values["log_error"] = jnp.log(one_if_zero(error))
            values["log_variances"] = _log_variances(data, origin, uncertainty, invert)
        return values

    if "x" in moved and linear.residual is None and plan.skips_null_space(problem.x.shape[0], n, m):
        # A checkpoint keeps the branch that is not taken from filling its arrays with zeros.
        branches = (
            jax.checkpoint(functools.partial(change_of_sides, z), prevent_cse=False) for z in (linear.multiplier, None)
        )
        d_sides = lax.cond(in_any_problem((rows.rank < n) | follows_span), *branches)
    else:
        d_sides = change_of_sides(linear.multiplier)
    d_coef, d_multiplier = invert(at_point, d_sides)
    changes = jax.jvp(results, (inputs, coef), (moved, d_coef))[1]
    error_unit = y_unit * jnp.sqrt(linear.weight_unit.astype(y_unit.dtype))
    d_rows = {name: y_unit * changes[name] for name in ("level", "intercept") if name in changes}
    d_rows |= {"coef": y_unit[:, None] * d_coef, "error": changes["error"] * error_unit * error_unit}
    d_rows["r2"] = changes["r2"]
    return d_rows, d_multiplier, {} if uncertainty is None else _uncertainty_changes(uncertainty, changes, d_rows)


def _scaled(problem: Problem, point: Linearised, coef: Array, settings: Settings, inputs: Inputs) -> _Scaled:
    ((rows, _, _), linear), origin = point
    x, y, weights, ridge, _ = problem._replace(**inputs)
    u = minus(x, () if origin is None else tuple(origin[0]), settings.dtype)
    v = (
        minus(y, () if origin is None else (lax.stop_gradient(zero_if_bad(rows.level)),), settings.dtype)
        / linear.y_unit
    )
    ridge = (
        jnp.zeros(1, real_dtype(settings.dtype))
        if ridge is None
        else in_weight_units(ridge, linear.weight_unit, settings)
    )
    w = hidden = None
    if weights is not None:
        w = zero_if_bad(in_weight_units(weights, linear.weight_unit, settings))
        hidden = (w == 0) & ~jnp.isfinite(lax.stop_gradient(squares(v - u @ coef.T)))
        # x is cleaned by value and not by weight, so that outputs with their own weights share one copy of it.
        u, w = zero_if_bad(u), jnp.where(hidden, 0, w)
    u_mean = None if origin is None or linear.centre is None else (linear.centre - origin).sum(1)
    return _Scaled(u, zero_if_bad(v), w, hidden, u_mean, zero_if_bad(ridge)[:, None], linear.x_unit, settings)


def _log_variances(
    data: _Scaled, origin: Array | None, uncertainty: Uncertainty, invert: Callable[[_Scaled, Sides], Array]
) -> Array:
    """(m, n + 1) the logarithms of the diagonal of G⁻¹ and of the intercept's entry, each up to a constant."""
    groups, n = len(data.x_unit), data.u.shape[1]  # outputs that share their weights share these
    if data.weights is not None and data.hidden is not None:
        data = data._replace(weights=data.weights[:, :groups], hidden=data.hidden[:, :groups])
    mean = jnp.zeros((groups, n), data.u.dtype)
    if origin is not None:
        weights = jnp.ones_like(data.u[:, :1]) if data.weights is None else data.weights
        sums = add_shards(jnp.einsum("dm,dn->mn", weights, data.u), data.settings.sample_axes)
        mean = origin[0].sum(0) + sums / data.weight()[:, None]
    directions = jnp.concatenate([jnp.eye(n, dtype=mean.dtype)[:, None] * data.x_unit[:, None], mean[None]])
    slopes = jnp.stack([directions, jnp.zeros_like(directions)], 1)
    variances = (directions * jax.vmap(functools.partial(invert, data))(Sides(slopes))[:, 0]).sum(2).T
    return jnp.log(jnp.where(jnp.isnan(uncertainty.stderr), 1, variances.at[:, n].add(1 / data.weight())))


def _uncertainty_changes(uncertainty: Uncertainty, changes: Inputs, d_rows: Inputs) -> Inputs:
    """What is unknown is NaN, and gets no derivative, so that it cannot spoil the gradient of what is known."""
    stderr, t_values, residual_std, _ = map(zero_if_bad, uncertainty)
    relative = (changes["log_error"][:, None] + changes["log_variances"]) / 2
    known = stderr[:, :-1] > 0
    d_t = jnp.where(known, d_rows["coef"], 0) / jnp.where(known, stderr[:, :-1], 1) - t_values * relative[:, :-1]
    return {"stderr": stderr * relative, "t_values": d_t, "residual_std": residual_std * changes["log_error"] / 2}
