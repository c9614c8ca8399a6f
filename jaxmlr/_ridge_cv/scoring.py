"""What both kinds of validation share: reading chosen samples, and their errors under every ridge at once."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples
from jaxmlr._backends.samples import read, read_weights, root_weigh
from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.blocks import Index, map_blocks, take_block
from jaxmlr._jax.linalg import one_if_zero, squares, zero_if_bad
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.origin import samples_of
from jaxmlr._moments.residual import measure_magnitudes
from jaxmlr._solve.factor import Factor
from jaxmlr._solve.options import Effort, Options

T = TypeVar("T")

NO_DERIVATIVE = (
    "fit_ridge_cv is not differentiable, because its choice of ridge is discrete. Choose the ridge on "
    "jax.lax.stop_gradient of the data, and pass it to jaxmlr.fit."
)


class Scores(NamedTuple):
    """Held-out errors (folds, ridges, m), in the square of `unit` (m,), so that they compare at any scale of y."""

    errors: Array
    unit: Array


class Scorer(NamedTuple):
    """One problem under validation. A *run* is the start and length of some samples in the ring `indices`.

    Attributes:
        options: their ridges are the candidates.
        magnitudes: see `measure_magnitudes`.
    """

    problem: Problem
    indices: Array
    options: Options
    magnitudes: Array

    @classmethod
    def of(cls, problem: Problem, indices: Array, options: Options) -> "Scorer":
        samples = samples_of(problem, options.settings.fit_intercept, options.machine)
        return cls(problem, indices, options, measure_magnitudes(samples, options.machine))

    @property
    def unit(self) -> Array:
        """(m,) about the size of one sample's y."""
        d, n = self.problem.x.shape
        return one_if_zero(zero_if_bad(self.magnitudes[n:] / d))

    def gather(self, run: Array, size: int) -> Problem:
        """The first `size` samples of a run; past its end they have weight zero."""
        offsets = jnp.arange(size, dtype=jnp.int32)
        chosen, counts = self.indices[(run[0] + offsets) % len(self.indices)], (offsets < run[1])[:, None]
        x, y, weights = jax.tree.map(lambda leaf: leaf[chosen], self.problem[:3])
        return Problem(
            x, y, counts if weights is None else jnp.where(counts, read_weights(weights, self.options.machine), 0)
        )

    def reduce_run(self, step: Callable[[T, Array], T], initial: T, run: Array, size: int) -> T:
        """Reduce `step(carry, rest of the run)` over a run, `size` samples at a time."""
        shift = jnp.array([size, -size], jnp.int32)
        return lax.fori_loop(0, -(-run[1] // size), lambda i, carry: step(carry, run + i * shift), initial)

    def centred(self, run: Array, size: int, moments: Moments) -> tuple[Array, Array, Array]:
        """x and y less the means in `moments`, times the roots of the weights, and those weights. y is in `unit`."""
        x, y, weights, *_ = self.gather(run, size)
        assert weights is not None
        u, v, w = read(Samples(x, y, weights[:, 0], moments.x_origin, moments.y_origin), self.options.machine)
        w = jnp.asarray(w, self.options.machine.widest)
        v = root_weigh(v - moments.y_mean, w) / self.unit + jnp.where(w >= 0, 0, jnp.nan)[:, None]
        return root_weigh(u - moments.x_mean, w), v, w

    def block_sizes(self, usual_run: int, factor: Factor) -> tuple[int, int]:
        k, m = factor.targets.shape
        return plan.scoring_blocks(usual_run, k, m, len(self.options.ridges), self.options.machine)

    def sum_squares(self, y: Array, design: Array, gains: Array, factor: Factor, scale: Array | None = None) -> Array:
        """(ridges, m) Σ_i (scale_ri · (y_i - design_i · diag(gains_r) · targets))², in the type of `design`."""
        dtype, m, size = design.dtype, y.shape[1], self.block_sizes(len(y), factor)[1]
        gains = gains.astype(dtype)

        def output_block(start: Index) -> Array:
            part, targets = take_block((y, factor.targets), start, size, axis=1)
            targets = (targets / take_block(self.unit, start, size)).astype(dtype)
            if plan.gains_go_on_outputs(len(design), size):
                fitted = jnp.einsum("ik,rkm->rim", design, gains[:, :, None] * targets)
            else:
                fitted = (gains[:, None] * design) @ targets
            residuals = part.astype(dtype) - fitted
            return squares(residuals if scale is None else scale.astype(dtype)[:, :, None] * residuals).sum(1).T

        return map_blocks(output_block, m, size).T.astype(self.unit.dtype)

    def held_out_errors(self, run: Array, usual_run: int, moments: Moments, factor: Factor) -> Array:
        """(ridges, m) the errors on a run, of the fits to `moments`."""
        size, gains = self.block_sizes(usual_run, factor)[0], factor.gains(self.options.ridges)

        def add(errors: Array, remaining: Array) -> Array:
            x, y, _ = self.centred(remaining, size, moments)
            return errors + self.sum_squares(y, factor.columns.adjoint_times(x), gains, factor)

        return self.reduce_run(add, self.no_errors(moments, factor), run, size)

    def no_errors(self, moments: Moments, factor: Factor) -> Array:
        """(ridges, m) zero, or NaN where the ridge or the output is invalid, or where more effort is needed."""
        valid = self.options.valid[:, None] & moments.valid_outputs(factor.norms)
        if self.options.effort is Effort.FAST:
            valid &= factor.is_trusted
        return jnp.where(valid, 0, jnp.nan).astype(self.unit.dtype)
