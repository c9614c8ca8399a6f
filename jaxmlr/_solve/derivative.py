"""The one derivative rule, for every route.

Write G for the centred Gram matrix, and R and P for the projectors on its range and null space, held
fixed where the solve left them. Near that point, a row a of A and a multiplier z in the range are the
only solution of

    R slope = 0,   where slope = (G + ridge) a - Xᴴ W y        a minimises the penalised error
    R span = 0,    where span = a - G z                        this defines z
    P span = 0,    or, when a ridge decides it, P slope = 0    a is the smallest such

for as long as the rank holds. These conditions are smooth in the data, and their Jacobian in (a, z) is
inverted by the factor that the solve already has. So the implicit function theorem gives derivatives
of every order, and no decomposition is ever differentiated.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxmlr._bits import minus
from jaxmlr._linalg import finite, nonzero, squares
from jaxmlr._precision import real_dtype
from jaxmlr._seal import own_numerics
from jaxmlr._solve.types import Inverse, Problem, Settings, Solution, Status
from jaxmlr._solve.vmap import batchable_solver
from jaxmlr._transforms import has_moved, over_problems


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def solve(problem: Problem, settings: Settings) -> Solution:
    """The Solution of a Problem; differentiable, and safe under any transformation."""
    return batchable_solver(settings)(problem)


@functools.partial(solve.defjvp, symbolic_zeros=True)
@own_numerics()
def _solve_jvp(settings: Settings, primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Solution, Any]:
    (problem,), (direction,) = primals, tangents
    solution = solve(problem, settings._replace(with_inverse=True))
    moved = {name: tangent for name, tangent in direction._asdict().items() if name != "rcond" and has_moved(tangent)}
    rule = over_problems(functools.partial(_tangents, settings=settings), problem.x.ndim - 2)
    changes = rule(problem, moved, solution) if moved else {}
    if not settings.with_inverse:
        solution = solution._replace(origin=None, multiplier=None, inverse=None)
        changes.pop("multiplier", None)
    tangent = zero_from_primal(solution, symbolic_zeros=True)
    if "deviations" in changes:
        changes["spread"] = tangent.spread._replace(deviations=changes.pop("deviations"))
    return solution, tangent._replace(**changes)


class _Data(NamedTuple):
    """One problem in the results' precision, shifted, and with whatever does not count set to zero."""

    u: Array  # (d, n)
    v: Array  # (d, m)
    weights: Array | None  # (d, 1|m)
    ridge: Array  # (1|m, 1)
    settings: Settings

    @classmethod
    def of(cls, problem: Problem, solution: Solution, settings: Settings) -> "_Data":
        dtype, real = settings.dtype, real_dtype(settings.dtype)
        x_shift, y_shift = (), ()
        if solution.origin is not None:
            x_shift, y_shift = tuple(solution.origin[0]), (lax.stop_gradient(finite(solution.level)),)  # type: ignore[assignment]
        u, v = minus(problem.x, x_shift, dtype), finite(minus(problem.y, y_shift, dtype))
        # By value and not by weight, so that outputs with their own weights share one copy of x.
        u = u if problem.weights is None else finite(u)
        weights = None if problem.weights is None else finite(problem.weights.astype(real))
        ridge = jnp.zeros(1, real) if problem.ridge is None else finite(problem.ridge.astype(real))
        return cls(u, v, None if weights is None else jnp.where(weights > 0, weights, 0), ridge[:, None], settings)

    def add_shards(self, sums: Array) -> Array:
        return lax.psum(sums, self.settings.sample_axes) if self.settings.sample_axes else sums

    def live(self, values: Array) -> Array:
        return values if self.weights is None else jnp.where(self.weights > 0, values, 0)

    def weigh(self, values: Array) -> Array:
        return values if self.weights is None else self.weights * self.live(values)

    def total(self, values: Array) -> Array:
        return self.add_shards(self.weigh(values).sum(0))

    def weight(self) -> Array:
        return nonzero(self.total(jnp.ones((len(self.u), 1), self.ridge.dtype)))

    def centre(self, values: Array) -> Array:
        values = self.live(values)
        return values - self.total(values) / self.weight() if self.settings.fit_intercept else values

    def correlate(self, values: Array, scale: Array) -> Array:
        """scale · Xᴴ W values, with X centred: from (d, m) to (m, n)."""
        return self.add_shards(jnp.einsum("dm,dn->mn", self.weigh(self.centre(values)) * scale, self.u.conj()))

    def conditions(self, inverse: Inverse, coef: Array, multiplier: Array, v: Any = 0) -> Array:
        """(3, m, n) the left-hand sides above, before they are projected."""
        ridge, free = self.ridge * inverse.scale[:, None], inverse.free[:, None]
        slope = self.correlate(self.u @ coef.T - v, inverse.scale) + ridge * coef
        span = coef - self.correlate(self.u @ multiplier.T, inverse.scale)
        return jnp.stack([slope, span, jnp.where(free, slope / jnp.where(free, lax.stop_gradient(ridge), 1), span)])

    def invert(self, inverse: Inverse, sides: Array) -> tuple[Array, Array]:
        """The (a, z) whose conditions, for y = 0, are `sides`."""

        def conditions(parts: Array) -> Array:
            in_range, multiplier, in_null_space = parts
            return self.conditions(inverse, in_range + in_null_space, multiplier)

        def solve_fixed(_: Any, sides: Array) -> Array:
            slope, span, null = sides
            in_range = _sandwich(inverse.factor, inverse.gains, slope)
            multiplier = _sandwich(inverse.factor, inverse.bare_gains, in_range - span)
            return jnp.stack([in_range, multiplier, null - _sandwich(inverse.basis, 1, null)])

        def solve_transposed(_: Any, sides: Array) -> Array:
            return jax.linear_transpose(functools.partial(solve_fixed, None), sides)(sides)[0]

        in_range, multiplier, in_null_space = lax.custom_linear_solve(conditions, sides, solve_fixed, solve_transposed)
        return in_range + in_null_space, multiplier


def _sandwich(matrix: Array, gains: Any, vectors: Array) -> Array:
    """matrix · diag(gains) · matrixᴴ times each row of `vectors`, for a matrix (1|m, n, k)."""
    if len(matrix) == 1:
        return (gains * (vectors @ matrix[0].conj())) @ matrix[0].T
    return jnp.einsum("mnk,mk->mn", matrix, gains * jnp.einsum("mnk,mn->mk", matrix.conj(), vectors))


def _tangents(problem: Problem, moved: dict[str, Array], solution: Solution, settings: Settings) -> dict[str, Any]:
    """The change in each field of one problem's Solution, when the inputs in `moved` change."""
    inverse, multiplier = solution.inverse, solution.multiplier
    assert inverse is not None and multiplier is not None
    inputs = {name: getattr(problem, name) for name in moved}
    coef = jnp.where((solution.status == Status.INVALID_INPUT)[:, None], 0, solution.coef)

    def data_at(inputs: dict[str, Array]) -> _Data:
        return _Data.of(problem._replace(**inputs), solution, settings)

    def conditions(inputs: dict[str, Array]) -> Array:
        data = data_at(inputs)
        return -data.conditions(inverse, coef, multiplier, data.v)

    def results(inputs: dict[str, Array], coef: Array) -> dict[str, Array]:
        data = data_at(inputs)
        residual = data.v - data.u @ coef.T
        errors, total = (data.total(squares(data.centre(values))) for values in (residual, data.v))
        values = {"errors": errors, "r2": -finite(errors) / nonzero(finite(total))}
        if solution.origin is not None and solution.centre is not None:
            at_origin = data.total(residual) / data.weight()
            values["level"] = at_origin + (coef * (solution.centre - solution.origin).sum(1)).sum(1)
            values["intercept"] = at_origin - coef @ solution.origin[0].sum(0)
        if solution.spread is not None:
            values["residual_norms"] = jnp.sqrt(nonzero(finite(errors)))
            values["deviations"] = _deviations(data, solution)
        return values

    d_coef, d_multiplier = data_at(inputs).invert(inverse, jax.jvp(conditions, (inputs,), (moved,))[1])
    return {"coef": d_coef, "multiplier": d_multiplier, **jax.jvp(results, (inputs, coef), (moved, d_coef))[1]}


def _deviations(data: _Data, solution: Solution) -> Array:
    """`Spread.deviations` again, as a differentiable function of the data."""
    inverse, spread = solution.inverse, solution.spread
    assert inverse is not None and spread is not None
    groups, n = len(inverse.factor), data.u.shape[1]
    mean = jnp.zeros((groups, n), data.u.dtype)
    if solution.origin is not None:
        weights = jnp.ones_like(data.u[:, :1]) if data.weights is None else data.weights
        sums = data.add_shards(jnp.einsum("dm,dn->mn", weights, data.u))
        mean = solution.origin[0].sum(0) + sums / data.weight()[:, None]
    directions = jnp.concatenate([jnp.broadcast_to(jnp.eye(n, dtype=mean.dtype)[:, None], (n, groups, n)), mean[None]])

    def variance(direction: Array) -> Array:
        sides = jnp.pad(direction[None], ((0, 2), (0, 0), (0, 0)))
        return (direction * data.invert(inverse, sides)[0]).sum(1) * inverse.scale

    variances = jax.vmap(variance, out_axes=1)(directions).at[:, n].add(1 / data.weight())
    return jnp.sqrt(jnp.where(spread.identified, variances, 1))
