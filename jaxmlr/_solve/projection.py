"""Far more outputs than inputs: factor x alone, and project one block of outputs after another on it.

X F has orthonormal columns, and a product with those loses nothing in the data's own precision. So y, which is
nearly all of the work, needs no widening, and each block of it is finished while in cache.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.samples import read_weights, root_weigh
from jaxmlr._backends.xla import as_laid_out
from jaxmlr._jax.batching import keep_or_redo
from jaxmlr._jax.bits import minus
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.linalg import column_norms, one_if_zero, squares, zero_if_bad
from jaxmlr._moments.measure import sample_moments
from jaxmlr._moments.scatter import Root
from jaxmlr._moments.source import Source, measure
from jaxmlr._solve.factor import Factor, FactoredSource
from jaxmlr._solve.options import Goal, Options
from jaxmlr._solve.ridges import with_factors

T = TypeVar("T")


class Projector:
    """Samples whose outputs are read only in blocks. `source` is that of x alone, for which to make the factors."""

    def __init__(self, samples: Samples, options: Options) -> None:
        (d, _, _), settings, machine = samples.shape, options.settings, options.machine
        y_origin = None if samples.y_origin is None else jnp.zeros(1)
        of_x = samples._replace(y=jnp.zeros((d, 1), samples.y.dtype), y_origin=y_origin)
        self.source, self.moments = measure(of_x, machine), sample_moments(of_x, machine)
        self.samples, self.size = samples, plan.outputs_per_projection(*samples.shape, machine)
        self.weights = None if samples.weights is None else read_weights(samples.weights, machine)
        is_single = options.precision.gram_suffices and settings.y_is_single
        is_single &= settings.goal is not Goal.STANDARD_ERRORS and (self.weights is None or self.weights.dtype == bool)
        self.dtype = settings.dtype if is_single else self.moments.x_mean.dtype

    def map_outputs(self, factor: Factor, finish: Callable[[Index, FactoredSource], T]) -> T:
        """Join `finish(start, source)` over the blocks of outputs."""
        x, dtype, wide = zero_if_bad(self.moments.scatter[0]), self.dtype, self.moments.x_mean.dtype
        orthonormal = factor.columns.adjoint_times(x.conj()).conj()  # X F
        to_targets, x = as_laid_out(orthonormal.conj().T, self.size).astype(dtype), x.astype(dtype)
        ones, zeros = root_weigh(jnp.ones((len(x), 1), dtype), self.weights), jnp.zeros(self.size, wide)

        def block(start: Index) -> T:
            _, y, _, _, origin = self.samples.outputs(start, self.size)
            v, mean = root_weigh(minus(y, () if origin is None else (origin,), dtype), self.weights), zeros
            if origin is not None:
                mean = (ones * v).astype(wide).sum(0) / one_if_zero(self.moments.weight)
                v -= ones * mean.astype(dtype)
            origin = zeros if origin is None else origin.astype(wide)
            moments = self.moments._replace(y_origin=origin, y_mean=mean, scatter=Root(x, v, zeros.real))
            targets = as_laid_out(to_targets @ v, self.size).astype(wide)
            norms = factor.norms._replace(y=_wide_norms(v, wide))
            return finish(start, FactoredSource(moments, factor._replace(targets=targets, norms=norms)))

        return map_blocks(block, self.samples.shape[2], self.size)


def in_blocks_of_outputs(solve: Callable[[Source, Options], T], samples: Samples, options: Options) -> T:
    """`solve`, whose results lead with 1|m, on each block, with the work on x done once."""
    projector, size = Projector(samples, options), plan.outputs_per_projection(*samples.shape, options.machine)

    def project(factor: Factor, options: Options) -> T:
        def finish(start: Index, source: FactoredSource) -> T:
            ridges, valid = (a if len(a) == 1 else take_block(a, start, size) for a in (options.ridges, options.valid))
            return solve(source, options._replace(ridges=ridges, valid=valid))

        return projector.map_outputs(factor, finish)

    return with_factors(projector.source, options.with_inverse(), project)


def _wide_norms(values: Array, dtype: np.dtype) -> Array:
    """`column_norms` in this type, but in one pass over `values` if no square can have left the range."""
    plain, limits = jnp.sqrt(squares(values.astype(dtype)).sum(0)), jnp.finfo(dtype)
    if values.dtype != dtype:
        return plain
    in_range = (plain > (limits.tiny / limits.eps) ** 0.5) & (plain < jnp.inf)
    return keep_or_redo(in_range.all(), plain, lambda: column_norms(values))
