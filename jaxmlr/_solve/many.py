"""Far more outputs than inputs, on a CPU: make the columns of x orthonormal once, and project y on them.

A product with orthonormal columns loses nothing in the data's own precision. So y, which is nearly all of
the work, needs no widening, and each block of it is finished while in cache.
"""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._bits import minus
from jaxmlr._blocks import even_size, map_blocks, take_block
from jaxmlr._linalg import column_norms, finite, nonzero, squares
from jaxmlr._machine import Machine
from jaxmlr._precision import is_single
from jaxmlr._products.contract import Rows
from jaxmlr._products.moments import Moments, row_moments
from jaxmlr._products.rows import is_mask, root_weigh
from jaxmlr._solve.report import centre_of, report, with_extras
from jaxmlr._solve.single import Solver
from jaxmlr._solve.types import Factored, Solution

# Shares of |y|² left unexplained, below which the error cannot be found by subtraction, and below which
# the rounding of the projection shows in the coefficients.
_NEEDS_RESIDUAL, _NEEDS_REFINING = 0.02, 1e-6


def has_many_outputs(d: int, n: int, m: int, machine: Machine) -> bool:
    is_local_cpu = machine.platform == "cpu" and not machine.sample_axes
    fits_in_scratch = d <= 1 << 13 and d * n <= 1 << 23  # the orthonormal columns are a copy of x
    # With few columns the products are cheap in any precision, and QR is harder to match.
    return is_local_cpu and fits_in_scratch and min(d, n) >= 96 and m >= max(512, 2 * min(d, n))


def solve_many_outputs(solver: Solver) -> Solution:
    factored, ridges = factor_inputs(solver), solver.ridges
    projector = Projector.of(solver, factored)
    columns, dtype = projector.columns, projector.columns.dtype
    factor, x = factored.factor.astype(dtype), finite(projector.moments.scatter.x).astype(dtype)
    # The columns are orthonormal only to about their condition number times the roundoff.
    refinements = 1 + (column_norms(x.astype(factored.factor.dtype)) @ jnp.abs(factored.factor).max(1) > 1e6)

    def finish(start: Any, moments: Moments, v: Array, targets: Array) -> tuple[Solution, Array]:
        size, total = targets.shape[1], moments.scatter.y_squares()
        ridge = ridges if len(ridges) == 1 else take_block(ridges, start, size)
        gains = factored.gains(ridge).T
        fitted = (gains * targets).astype(dtype)
        coef = factor @ fitted
        penalty = 0 if solver.ridge is None else _sum_squares(jnp.sqrt(ridge) * coef)
        errors = total - _sum_squares(jnp.sqrt(gains) * targets) - penalty

        def refine(coef: Array) -> tuple[Array, Array]:
            residual = v - x @ coef
            slope = projector.reader @ residual
            pull = 0 if solver.ridge is None else factored.factor.conj().T @ (ridge * coef)
            step = (gains * (slope - pull)).astype(dtype)
            return coef + factor @ step, _sum_squares(residual) - (step.conj() * (slope + pull)).real.sum(0)

        if solver.precision.refines:
            coef, errors = lax.fori_loop(0, refinements, lambda _, last: refine(last[0]), (coef, errors))
        else:
            effort = sum((errors < share * total).any().astype(int) for share in (_NEEDS_RESIDUAL, _NEEDS_REFINING))
            efforts = (lambda a: (a, errors), lambda a: (a, _sum_squares(v - columns @ fitted)), refine)
            coef, errors = lax.switch(effort, efforts, coef)
        valid = moments.valid_outputs() & jnp.isfinite(targets).all(0)
        valid &= take_block(jnp.broadcast_to(solver.valid_options, projector.rows.y.shape[1]), start, size)
        rank = factored.rank_under(None if solver.ridge is None else ridge, moments.row_count)
        return report(moments, coef.T, errors, rank, valid, solver.settings)._replace(centre=None), coef.T

    solution, coef = projector.map_outputs(finish)
    solution = solution._replace(centre=centre_of(projector.moments, solver.settings))
    return with_extras(solution, projector.moments, factored, coef, solver.ridge, solver.settings)


def factor_inputs(solver: Solver) -> Factored:
    """The factorisation of x alone, for the solver's ridges."""
    of_x, ridges = dataclasses.replace(solver, rows=_without_outputs(solver)), solver.ridges
    return of_x.factor(of_x.measure(), ridges.min(), spectral=len(ridges) > 1)


def add_outputs(solver: Solver, factored: Factored) -> tuple[Moments, Factored]:
    """The means of all the outputs, and `factor_inputs(solver)` with their targets."""
    projector = Projector.of(solver, factored)
    y_origin, y_mean, targets = projector.map_outputs(lambda _, own, v, z: (own.y_origin, own.y_mean, z.T))
    return projector.moments._replace(y_origin=y_origin, y_mean=y_mean), factored._replace(targets=targets)


def _without_outputs(solver: Solver) -> Rows:
    rows = solver.rows
    assert rows is not None
    origin = None if rows.y_origin is None else jnp.zeros(1)
    return rows._replace(y=jnp.zeros((rows.x.shape[0], 1), rows.y.dtype), y_origin=origin)


class Projector(NamedTuple):
    """What is computed from x alone.

    Attributes:
        moments: of x beside one output of zeros; the scatter is the centred rows.
        columns: (d, k) those rows times the factor, in the type in which y is projected.
        reader: (k, d) their adjoint, which takes y to its targets.
    """

    rows: Rows
    machine: Machine
    moments: Moments
    columns: Array
    reader: Array

    @classmethod
    def of(cls, solver: Solver, factored: Factored) -> "Projector":
        rows, moments = solver.rows, row_moments(_without_outputs(solver), solver.machine)
        assert rows is not None
        columns = finite(moments.scatter.x) @ factored.factor
        stays_single = solver.precision.gram_suffices and is_single(rows.y.dtype) and is_mask(rows.weights)
        dtype = solver.settings.dtype if stays_single else columns.dtype
        return cls(rows, solver.machine, moments, columns.astype(dtype), columns.conj().T.astype(dtype))

    def map_outputs(self, finish: Any) -> Any:
        """Join `finish(start, moments, centred y (d, ·), targets (k, ·))` over blocks of outputs."""
        rows, dtype = self.rows, self.columns.dtype
        d, m = rows.y.shape
        weights = rows.weights if is_mask(rows.weights) else rows.weights.astype(self.machine.widest)
        ones = root_weigh(jnp.ones((d, 1), dtype), weights)
        size = even_size(m, max(128, 8 * self.machine.block_elements // max(rows.x.shape)), 16)

        def block(start: Any) -> Any:
            part = rows.outputs(start, size)
            origin = mean = jnp.zeros(size, self.moments.x_mean.dtype)
            v = root_weigh(minus(part.y, () if part.y_origin is None else (part.y_origin,), dtype), weights)
            if part.y_origin is not None:
                origin, mean = part.y_origin, (ones * v).astype(mean.dtype).sum(0) / nonzero(self.moments.weight)
                v = v - ones * mean.astype(dtype)
            scatter = self.moments.scatter._replace(rest=_sum_squares(v))
            own = self.moments._replace(y_origin=origin, y_mean=mean, scatter=scatter)
            return finish(start, own, v, self.reader @ v)

        return map_blocks(block, m, size)


def _sum_squares(values: Array) -> Array:
    """Down each column, in float64, where the squares of single precision cannot overflow."""
    return squares(values.astype(jnp.promote_types(values.dtype, jnp.float64))).sum(0)
