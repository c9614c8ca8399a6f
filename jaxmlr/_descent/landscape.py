"""The error surface that a descent walks on, and how steep it is. Nothing here is factored."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmlr._inputs.problem import Problem
from jaxmlr._jax.linalg import one_if_zero, squares
from jaxmlr._jax.machine import Machine
from jaxmlr._jax.seal import sealed, stow
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.origin import samples_of
from jaxmlr._moments.scatter import Gram, Norms, Root
from jaxmlr._moments.source import Source, WideSource, is_wide, measure_once, measure_wide
from jaxmlr._solve.options import Options, Settings
from jaxmlr._solve.refine import unit_of_y

NO_DERIVATIVE = "fit_descent is not differentiable. jaxmlr.fit finds the same answer, and is."


class Landscape(NamedTuple):
    """One problem's penalised error. A *point* on it is `coef` in the units that standardise x and y.

    Attributes:
        moments: they hold the samples themselves when n is large.
        norms: those of the moments.
        centring: as in `WideSource`; None unless the data is wide.
        ridges: (1|m,).
        valid: (m,) the outputs that no bad value touches.
    """

    moments: Moments
    norms: Norms
    centring: Array | None
    ridges: Array
    valid: Array

    @property
    def source(self) -> Source:
        return Source(self.moments) if self.centring is None else WideSource(self.moments, self.centring)

    @property
    def x_units(self) -> Array:
        """(1|m, n)."""
        return one_if_zero(jnp.hypot(self.norms.x, jnp.sqrt(self.ridges)[:, None]))

    def point_of(self, coef: Array) -> Array:
        return coef / unit_of_y(self.norms)[:, None] * self.x_units

    def coef_of(self, point: Array) -> Array:
        return point / self.x_units * unit_of_y(self.norms)[:, None]

    @property
    def flat_size(self) -> Array:
        """(m,) the length of each constant output, which has no variation by which to measure a point."""
        moments = self.moments
        return jnp.where(self.norms.y == 0, jnp.sqrt(moments.weight) * jnp.abs(moments.y_origin + moments.y_mean), 0)

    def size(self, point: Array) -> Array:
        return jnp.hypot(jnp.linalg.norm(point, axis=1), self.flat_size)

    def gradient(self, point: Array) -> Array:
        """That of the penalised E_MLR, with each intercept at its best."""
        return jax.grad(lambda point: self._errors(self.moments.scatter, point).sum())(point)

    def curvature(self, direction: Array) -> tuple[Array, Array]:
        """Half the second derivative of the error along each row of `direction`, and the change in the gradient."""
        curvature, pull_back = jax.vjp(lambda along: self._errors(self.moments.scatter.without_y(), along), direction)
        return curvature, pull_back(jnp.ones_like(curvature))[0]

    def steepness(
        self, point: Array, gradient: Array, bias: Array | float = 0.0, noise_ratio: Array | float = 1.0
    ) -> Array:
        """(m,) the length of the gradient over that of the point; zero once it is lost in its own rounding."""
        size, of_x = self.size(point), jnp.linalg.norm(self.norms.x / self.x_units, axis=1)
        # Each entry is a sum of n + 1 rounded terms: those of G times the point, and that of XᵀY.
        noise = 4 * jnp.finfo(point.dtype).eps * (point.shape[1] ** 0.5 * size + of_x)
        slope = jnp.hypot(jnp.linalg.norm(gradient, axis=1) / 2, bias)
        return jnp.where(slope <= noise_ratio * noise, 0, slope / size)

    def excess_bias(self, coef: Array, intercept: Array, eps: float) -> Array:
        """(m,) how far `intercept` is from the best one, beyond two of its roundings, in the units of a point."""
        excess = jnp.maximum(jnp.abs(self.moments.bias(coef, intercept)) - 2 * eps * jnp.abs(intercept), 0)
        return jnp.sqrt(self.moments.weight) * excess / unit_of_y(self.norms)

    def _errors(self, scatter: Gram | Root, point: Array) -> Array:
        penalty = squares(point * (jnp.sqrt(self.ridges)[:, None] / self.x_units)).sum(1)
        return scatter.residuals(self.coef_of(point), unit_of_y(self.norms)).squares + penalty


@sealed(NO_DERIVATIVE)
def measure_landscape(machine: Machine, problem: Problem, *, settings: Settings) -> Landscape:
    """Read the data, once. The result is stowed."""
    samples = samples_of(problem, settings.fit_intercept, machine)
    options = Options.of(problem.ridge, None, settings, machine)
    if is_wide(*samples.shape[:2], settings.fit_intercept, machine):
        source = measure_wide(samples, machine)
        moments, centring = source.moments, source.centring
    else:
        moments, centring = measure_once(samples, options.precision.gram_suffices, machine), None
    norms = moments.scatter.norms()
    return stow(Landscape(moments, norms, centring, options.ridges, moments.valid_outputs(norms) & options.valid))
