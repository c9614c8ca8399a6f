"""Far more outputs than inputs: factor x alone, and project one block of outputs after another on it.

Q = X F has orthonormal columns, so the one product Qᴴ y gives both the coefficients and the error, without squaring
the condition number. Each block of y is finished while it is in cache.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.routes import products_with_outputs
from jaxmlr._backends.samples import read, root_weigh, weigh
from jaxmlr._jax.batching import keep_or_redo
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.linalg import column_norms, one_if_zero, squares, zero_if_bad
from jaxmlr._moments.measure import sample_moments
from jaxmlr._moments.scatter import Root
from jaxmlr._moments.source import Source, measure
from jaxmlr._solve.factor import Columns, Factor, FactoredSource
from jaxmlr._solve.options import Options
from jaxmlr._solve.ridges import with_factors

T = TypeVar("T")


class Projector:
    """Samples whose outputs are read only in blocks. `source` is that of x alone, for which to make the factors."""

    def __init__(self, samples: Samples, options: Options) -> None:
        (d, _, _), machine = samples.shape, options.machine
        y_origin = None if samples.y_origin is None else jnp.zeros(1)
        self.of_x = samples._replace(y=jnp.zeros((d, 1), samples.y.dtype), y_origin=y_origin)
        self.source, self.moments = measure(self.of_x, machine), sample_moments(self.of_x, machine)
        self.samples, self.options, self.size = samples, options, plan.outputs_per_projection(*samples.shape, machine)

    def map_outputs(self, factor: Factor, finish: Callable[[Index, FactoredSource], T], polish: bool = False) -> T:
        """Join `finish(start, source)` over the blocks of outputs. With `polish`, Q is orthonormal to rounding."""
        u, _, weights = read(self.of_x, self.options.machine)
        if polish:
            factor = factor._replace(columns=Columns(factor.columns.dense()))
        q = factor.columns.adjoint_times(zero_if_bad(u - self.moments.x_mean).conj()).conj()

        def overlaps_of(q: Array) -> Array:
            return root_weigh(q, weights).conj().T @ root_weigh(q, weights)

        if polish:
            correction = factor.correction(overlaps_of(q))
            q, factor = q @ correction, factor._replace(columns=Columns(factor.columns.mix @ correction))
        overlaps, totals = None if polish else overlaps_of(q), weigh(q, weights).sum(0).conj()
        origin = None if self.samples.x_origin is None else jnp.zeros_like(totals)
        on_q = self.samples._replace(x=q, x_origin=origin)

        def block(start: Index) -> T:
            return finish(start, self._project(on_q, start, factor, overlaps, totals))

        return map_blocks(block, self.samples.shape[2], self.size)

    def _project(
        self, on_q: Samples, start: Index, factor: Factor, overlaps: Array | None, totals: Array
    ) -> FactoredSource:
        machine, weight, block = self.options.machine, self.moments.weight, on_q.outputs(start, self.size)
        y, qy, yy = products_with_outputs(block, machine)
        mean = jnp.zeros_like(qy[0]) if y is None else y / one_if_zero(weight)
        origin = jnp.zeros_like(mean) if block.y_origin is None else block.y_origin.astype(mean.dtype)

        def root() -> Root:
            _, v, weights = read(on_q.outputs(start, self.size), machine)  # again, or a branch would need a copy
            return Root(zero_if_bad(self.moments.scatter[0]), root_weigh(v - mean, weights), jnp.zeros_like(yy))

        norms = jnp.sqrt(jnp.maximum(yy - weight * squares(mean), 0))  # see `Gram.norms`
        if not self.options.precision.gram_suffices:
            limits = jnp.finfo(yy.dtype)
            in_range = ((yy > limits.tiny / limits.eps) & (yy < jnp.inf)).all()
            norms = keep_or_redo(in_range, norms, lambda: column_norms(root().y))
        moments = self.moments._replace(y_origin=origin, y_mean=mean, scatter=root())
        factor = factor._replace(targets=qy - jnp.outer(totals, mean), norms=factor.norms._replace(y=norms))
        return FactoredSource(moments, factor, overlaps, root)


def in_blocks_of_outputs(solve: Callable[[Source, Options], T], samples: Samples, options: Options) -> T:
    """`solve`, whose results lead with 1|m, on each block, with the work on x done once."""
    projector = Projector(samples, options)

    def project(factor: Factor, options: Options) -> T:
        def finish(start: Index, source: FactoredSource) -> T:
            ridges, valid = (
                a if len(a) == 1 else take_block(a, start, projector.size) for a in (options.ridges, options.valid)
            )
            return solve(source, options._replace(ridges=ridges, valid=valid))

        # Polishing multiplies out a wide F, which is worth it only where the digits are needed.
        is_worth_it = factor.columns.samples is None or not options.precision.gram_suffices
        return projector.map_outputs(factor, finish, polish=factor.can_be_corrected and is_worth_it)

    return with_factors(projector.source, options.with_inverse(), project)
