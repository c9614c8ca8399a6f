"""One problem: try the fast solve, and fall back on the careful one."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmlr._linalg import nonzero, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import Precision
from jaxmlr._products.contract import Rows
from jaxmlr._products.moments import Moments, gram_moments, row_moments, triangle_moments
from jaxmlr._products.origin import rows_of
from jaxmlr._products.residual import magnitudes, residual_sums
from jaxmlr._products.scatter import Gram
from jaxmlr._solve.careful import factor_carefully
from jaxmlr._solve.fast import factor_dual, factor_gram, primal_of
from jaxmlr._solve.rank import shifted_norms
from jaxmlr._solve.report import report, with_extras
from jaxmlr._solve.types import Factored, Problem, Settings, Solution
from jaxmlr._transforms import keep_or_redo


def is_wide(d: int, n: int, fit_intercept: bool) -> bool:
    """Whether the shape alone rules out full column rank."""
    return d - fit_intercept < n


class _Estimate(NamedTuple):
    """Coefficients (m, n) and their errors (m,), with what they were computed from."""

    moments: Moments
    factored: Factored
    coef: Array
    errors: Array


@dataclasses.dataclass(frozen=True)
class Solver:
    """The solves of one problem whose outputs share their weights.

    Attributes:
        rows: the data, or None when only its moments are left.
        ridge: (1|m,), or None for zero. Invalid values are replaced, and marked in `valid_options`.
    """

    rows: Rows | None
    ridge: Array | None
    rcond: Array | None
    valid_options: Array
    precision: Precision
    settings: Settings
    machine: Machine

    @classmethod
    def of(
        cls, rows: Rows | None, ridge: Any, rcond: Any, precision: Precision, settings: Settings, machine: Machine
    ) -> "Solver":
        valid = jnp.ones((), bool)
        if rcond is not None:
            rcond = rcond.astype(machine.widest)
            valid &= rcond >= 0
        if ridge is not None:
            ridge = ridge.astype(machine.widest)
            usable = jnp.isfinite(ridge) & (ridge >= 0)
            # Standing in the largest valid ridge changes nothing for the other outputs.
            ridge, valid = jnp.where(usable, ridge, jnp.where(usable, ridge, 0).max()), valid & usable
        return cls(rows, ridge, rcond, valid, precision, settings, machine)

    @classmethod
    def for_problem(
        cls, problem: Problem, settings: Settings, machine: Machine, x_origin: Any = None, y_origin: Any = None
    ) -> "Solver":
        """For one problem with weights (d, 1) or None. Origins that are not given are chosen."""
        rows = rows_of(problem.x, problem.y, problem.weights, settings.fit_intercept, machine, (x_origin, y_origin))
        precision = Precision.of(problem.x.dtype, settings.dtype, machine)
        return cls.of(rows, problem.ridge, problem.rcond, precision, settings, machine)

    def solve(self, moments: Moments) -> Solution:
        if not self._has_fast_solve(moments):
            return self.careful(moments)
        solution, trusted = self.fast(moments)
        return keep_or_redo(trusted, solution, lambda: self.careful(moments))

    def factor(self, moments: Moments, least_ridge: Array, spectral: bool) -> Factored:
        """A factorisation for `least_ridge` and, if `spectral`, for every larger ridge too."""
        if not self._has_fast_solve(moments):
            return self._factor_carefully(moments)[1]
        if isinstance(moments.scatter, Gram):
            factored, trusted = self._factor_gram(moments, least_ridge, spectral)
        else:
            dual, trusted = self._factor_dual(moments, jnp.zeros_like(least_ridge), spectral=True)
            factored = primal_of(dual, moments)
        return keep_or_redo(trusted, factored, lambda: self._factor_carefully(moments)[1])

    def measure(self) -> Moments:
        """The moments that the fast solve works from."""
        assert self.rows is not None
        d, n = self.rows.x.shape
        wide = is_wide(d, n, self.settings.fit_intercept) and not self.machine.sample_axes
        return (row_moments if wide else gram_moments)(self.rows, self.machine)

    def fast(self, moments: Moments) -> tuple[Solution, Array]:
        """A solution, and whether it stands."""
        solve = self._solve_gram if isinstance(moments.scatter, Gram) else self._solve_dual
        estimate, trusted = solve(moments)
        return self._report(estimate), trusted

    def careful(self, moments: Moments) -> Solution:
        moments, factored = self._factor_carefully(moments)
        coef = factored.coef(self.ridges)
        estimate = _Estimate(moments, factored, coef, moments.scatter.errors(coef))
        if self.precision.refines and self.rows is not None:
            refined = self._refine(estimate)
            in_range = jnp.isfinite(refined.coef).all(1)  # the step squares the units, which QR did not
            coef, errors = (
                jnp.where(in_range[:, None], refined.coef, coef),
                jnp.where(in_range, refined.errors, estimate.errors),
            )
            estimate = estimate._replace(coef=coef, errors=errors)
        return self._report(estimate)

    @property
    def ridges(self) -> Array:
        return jnp.zeros(1, self.machine.widest) if self.ridge is None else self.ridge

    def without_rows(self) -> "Solver":
        return dataclasses.replace(self, rows=None)

    def _has_fast_solve(self, moments: Moments) -> bool:
        return self.rows is not None or isinstance(moments.scatter, Gram)

    def _report(self, estimate: _Estimate) -> Solution:
        moments, factored, coef, errors = estimate
        valid = moments.valid_outputs() & self.valid_options
        solution = report(
            moments, coef, errors, factored.rank_under(self.ridge, moments.row_count), valid, self.settings
        )
        return with_extras(solution, moments, factored, coef, self.ridge, self.settings)

    def _factor_carefully(self, moments: Moments) -> tuple[Moments, Factored]:
        if isinstance(moments.scatter, Gram) and not self.precision.gram_suffices and self.rows is not None:
            moments = triangle_moments(self.rows, self.machine)
        return moments, factor_carefully(moments, self.ridge, self.rcond, self.precision, self.machine)

    def _factor_gram(self, moments: Moments, ridge: Array, spectral: bool) -> tuple[Factored, Array]:
        factored, trusted = factor_gram(moments, ridge, self.rcond, self.precision, self.machine, spectral)
        if self.settings.with_spread and self.precision.refines:  # standard errors get no refinement
            condition = (shifted_norms(moments) ** 2 * squares(factored.factor).sum(1)).sum()
            trusted &= condition < self.precision.working_eps**-0.375
        trusted |= ~moments.valid_outputs().any()  # no care can mend bad values
        return factored, trusted & self._squares_in_range(moments)

    def _solve_gram(self, moments: Moments) -> tuple[_Estimate, Array]:
        ridge = self.ridges
        factored, trusted = self._factor_gram(moments, ridge.min(), spectral=len(ridge) > 1)
        coef = factored.coef(ridge)
        explained = (factored.gains(ridge) * squares(factored.targets)).sum(1)
        penalty = 0 if self.ridge is None else ridge * squares(coef).sum(1)
        estimate = _Estimate(moments, factored, coef, moments.scatter.yy - explained - penalty)
        if self.precision.gram_suffices or self.rows is None:
            return estimate, trusted
        if self.precision.refines:
            return self._refine(estimate), trusted
        # The coefficients already have all the digits that the results can hold, but a tiny error has not.
        has_cancelled = estimate.errors < self.precision.gram_limit(coef.shape[1]) * moments.scatter.yy
        return keep_or_redo(~has_cancelled.any(), estimate, lambda: self._refine(estimate)), trusted

    def _refine(self, estimate: _Estimate) -> _Estimate:
        """One Newton step on the true residual restores the digits that the normal equations lost."""
        assert self.rows is not None
        (moments, factored, coef, _), ridge = estimate, self.ridges
        offset = moments.y_mean - coef @ moments.x_mean
        total, slope, errors = residual_sums(self.rows, coef, offset, self.machine)
        if self.settings.fit_intercept:
            miss = total / nonzero(moments.weight)
            slope, errors = slope - jnp.outer(total, moments.x_mean.conj()), errors - moments.weight * squares(miss)
            moments = moments._replace(y_mean=moments.y_mean + miss)
        step = factored.apply(slope - ridge[:, None] * coef, ridge)
        errors -= (step.conj() * (slope + ridge[:, None] * (coef + step))).real.sum(1)
        return _Estimate(moments, factored, coef + step, errors)

    def _factor_dual(self, moments: Moments, ridge: Array, spectral: bool) -> tuple[Factored, Array]:
        assert self.rows is not None
        null_row = None
        if self.settings.fit_intercept:
            weights = jnp.ones(len(moments.scatter.x), bool) if self.rows.weights is None else self.rows.weights
            null_row = jnp.sqrt(weights.astype(self.machine.widest) / nonzero(moments.weight))
        dual, trusted = factor_dual(moments, null_row, ridge, self.rcond, self.precision, self.machine, spectral)
        return dual, trusted | ~moments.valid_outputs().any()

    def _solve_dual(self, moments: Moments) -> tuple[_Estimate, Array]:
        (x, y, _), ridge = moments.scatter, self.ridges
        needs_primal = self.settings.with_inverse or self.settings.with_spread
        least = jnp.zeros_like(ridge[0]) if needs_primal else ridge.min()
        dual, trusted = self._factor_dual(moments, least, spectral=needs_primal or len(ridge) > 1)
        alpha = dual.coef(ridge)
        coef = alpha @ x.conj()
        if self.precision.refines:
            step = dual.apply(y.T - coef @ x.T - ridge[:, None] * alpha, ridge)
            alpha, coef = alpha + step, coef + step @ x.conj()
        # The residual is ridge · alpha, and in a row that holds no x, all of y.
        residual = jnp.where(dual.identified, ridge[:, None] * alpha, y.T)
        factored = primal_of(dual, moments) if needs_primal else dual._replace(identified=jnp.zeros(x.shape[1], bool))
        return _Estimate(moments, factored, coef, squares(residual).sum(1)), trusted

    def _squares_in_range(self, moments: Moments) -> Array | bool:
        """Whether every square that vanished or is not finite came from such data, and not from its units."""
        rows = self.rows
        if self.precision.gram_suffices or rows is None:
            return True
        sizes = jnp.concatenate([shifted_norms(moments) ** 2, moments.scatter.yy])
        fine = jnp.isfinite(sizes) & (sizes > jnp.finfo(sizes.dtype).tiny / self.precision.working_eps)

        def explained_by_data() -> Array:
            plain = jnp.concatenate(magnitudes(rows, self.machine))
            return (fine | (plain == 0) | ~jnp.isfinite(plain)).all() | ~jnp.isfinite(moments.weight)

        return keep_or_redo(fine.all(), fine.all(), explained_by_data)
