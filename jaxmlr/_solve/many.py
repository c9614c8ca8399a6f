"""Far more outputs than inputs, on a CPU: make the columns of x orthonormal once, and project y on them.

A product with orthonormal columns loses nothing in the data's own precision. So y, which is nearly all of
the work, needs neither widening nor a refining pass, and each block of it is finished while in cache.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._bits import minus
from jaxmlr._blocks import even_size, map_blocks, take_block
from jaxmlr._linalg import finite, nonzero, squares
from jaxmlr._precision import is_single
from jaxmlr._products.moments import row_moments
from jaxmlr._products.rows import is_mask, root_weigh
from jaxmlr._solve.report import report, with_extras
from jaxmlr._solve.single import Solver, is_wide
from jaxmlr._solve.types import Solution

_LEAST_UNEXPLAINED = 0.02  # below this share of |y|², the error is too small to find by subtraction


def has_many_outputs(solver: Solver) -> bool:
    assert solver.rows is not None
    (d, n), m, machine = solver.rows.x.shape, solver.rows.y.shape[1], solver.machine
    is_local_cpu = machine.platform == "cpu" and not machine.sample_axes
    # The orthonormal columns are a copy of x, and the correction below holds for one ridge only.
    is_possible = d <= 1 << 14 and d * n <= 1 << 23 and not (solver.precision.refines and len(solver.ridges) > 1)
    return is_local_cpu and is_possible and m >= max(512, 4 * n) and not is_wide(d, n, solver.settings.fit_intercept)


def solve_many_outputs(solver: Solver) -> Solution:
    rows, machine, settings, ridges = solver.rows, solver.machine, solver.settings, solver.ridges
    assert rows is not None
    d, m = rows.y.shape
    no_y = rows._replace(
        y=jnp.zeros((d, 1), rows.y.dtype), y_origin=rows.y_origin if rows.y_origin is None else jnp.zeros(1)
    )
    of_x, moments = dataclasses.replace(solver, rows=no_y), row_moments(no_y, machine)
    factored = of_x.factor(of_x.measure(), ridges.min(), spectral=len(ridges) > 1)
    columns = reader = finite(moments.scatter.x) @ factored.factor
    if solver.precision.refines:  # one Newton step towards columns that are exactly orthonormal
        scaled = jnp.sqrt(ridges[0]) * factored.factor
        reader = 2 * columns - columns @ (columns.conj().T @ columns + scaled.conj().T @ scaled)

    stays_single = solver.precision.gram_suffices and is_single(rows.y.dtype) and is_mask(rows.weights)
    dtype = settings.dtype if stays_single else columns.dtype
    columns, reader = columns.astype(dtype), reader.conj().T.astype(dtype)
    weights = rows.weights if is_mask(rows.weights) else rows.weights.astype(machine.widest)
    ones = root_weigh(jnp.ones((d, 1), dtype), weights)
    size = even_size(m, max(128, 2 * machine.block_elements // d), 16)

    def block(start: Any) -> tuple[Solution, Array]:
        part = rows.outputs(start, size)
        ridge = ridges if len(ridges) == 1 else take_block(ridges, start, size)
        v = root_weigh(minus(part.y, () if part.y_origin is None else (part.y_origin,), dtype), weights)
        origin = mean = jnp.zeros(size, factored.factor.dtype)
        if part.y_origin is not None:
            origin, mean = part.y_origin, _column_sums(ones * v) / nonzero(moments.weight)
            v = v - ones * mean.astype(dtype)
        targets = reader @ v
        fitted = factored.gains(ridge).T * targets
        coef = (factored.factor @ fitted).T
        total = _column_sums(v, squared=True)
        errors = total - (fitted.conj() * targets).real.sum(0) - squares(jnp.sqrt(ridge)[:, None] * coef).sum(1)
        errors = lax.cond(
            (errors < _LEAST_UNEXPLAINED * total).any(),
            lambda: _column_sums(v - columns @ fitted.astype(dtype), squared=True),
            lambda: errors,
        )
        valid = moments.valid_outputs() & jnp.isfinite(targets).all(0)
        valid &= take_block(jnp.broadcast_to(solver.valid_options, m), start, size)
        scatter = moments.scatter._replace(rest=total)
        own = moments._replace(y_origin=origin, y_mean=mean, scatter=scatter)
        rank = factored.rank_under(None if solver.ridge is None else ridge, moments.count)
        return report(own, coef, errors, rank, valid, settings), coef

    solution, coef = map_blocks(block, m, size)
    return with_extras(solution, moments, factored, coef, solver.ridge, settings)


def _column_sums(values: Array, squared: bool = False) -> Array:
    wide = values.astype(jnp.promote_types(values.dtype, jnp.float64))
    return (squares(wide) if squared else wide).sum(0)
