"""What a solve works from: Moments, and whatever else can still be asked of the samples behind them."""

import jax.numpy as jnp
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._backends.contract import Samples, Sums
from jaxmlr._jax.blocks import map_blocks, take_block
from jaxmlr._jax.linalg import column_norms, one_if_zero
from jaxmlr._jax.machine import Machine
from jaxmlr._moments.measure import Totals, gram_moments, sample_moments, triangle_moments
from jaxmlr._moments.moments import Moments
from jaxmlr._moments.origin import about_means
from jaxmlr._moments.residual import measure_magnitudes, measure_residuals
from jaxmlr._moments.scatter import Norms, Residuals


class Source:
    """Moments that are all there is, as in a Summary."""

    def __init__(self, moments: Moments) -> None:
        self.moments = moments

    def remeasured_by_qr(self) -> Moments:
        """The moments with QR's triangle in place of the Gram matrix, if the samples can be read again."""
        return self.moments

    def residuals(self, coef: Array, unit: Array, exactly: Array | bool) -> Residuals:
        """The residuals of `coef`, as precisely as they can be had. If `exactly`, long sums round only at the end."""
        return self.moments.scatter.residuals(coef, unit)

    def magnitudes(self) -> Array | None:
        """See `measure_magnitudes`."""
        return None


class TallSource(Source):
    """The normal equations of samples that can be read again."""

    def __init__(self, moments: Moments, samples: Samples, machine: Machine) -> None:
        self.moments, self.samples, self.machine = moments, samples, machine

    def remeasured_by_qr(self) -> Moments:
        return triangle_moments(self.samples, self.machine, (self.moments.weight, self.moments.sample_count))

    def residuals(self, coef: Array, unit: Array, exactly: Array | bool) -> Residuals:
        return measure_residuals(self.samples, self.moments, coef, unit, exactly, self.machine)

    def magnitudes(self) -> Array:
        return measure_magnitudes(self.samples, self.machine)


class BorrowedSource(TallSource):
    """Samples that only the CPU's kernels can read."""

    def magnitudes(self) -> Array:
        """As large as can be, so that no square out of range is trusted, and QR takes over."""
        return jnp.full(sum(self.samples.shape[1:]), jnp.finfo(self.machine.widest).max)


class WideSource(Source):
    """Fewer samples than inputs, which are their own Root.

    Attributes:
        centring: (d,) the unit vector that centring has removed from every column; zero if nothing is centred.
    """

    def __init__(self, moments: Moments, centring: Array) -> None:
        self.moments, self.centring = moments, centring

    def norms(self, machine: Machine) -> Norms:
        """Those of the scatter, taken in blocks of inputs, since XLA would copy all of x for each step."""
        x = self.moments.scatter[0]
        size = plan.samples_per_scan(x.shape[1], len(x), machine)
        of_x = map_blocks(lambda start: column_norms(take_block(x, start, size, axis=1)), x.shape[1], size)
        return self.moments.scatter.norms()._replace(x=of_x)


def is_wide(d: int, n: int, centred: bool, machine: Machine) -> bool:
    """Whether the shape alone rules out full column rank. A shard's shape says nothing of that."""
    return d - centred < n and not machine.sample_axes


def measure(samples: Samples, machine: Machine, sums: Sums | None = None) -> Source:
    """The one pass over the data that every fit needs. It forms the normal equations, unless the data is wide."""
    if is_wide(*samples.shape[:2], samples.x_origin is not None, machine):
        return measure_wide(samples, machine)
    return TallSource(gram_moments(samples, machine, sums), samples, machine)


def measure_wide(samples: Samples, machine: Machine) -> WideSource:
    moments, centred = sample_moments(samples, machine), samples.x_origin is not None
    weights = jnp.ones(samples.shape[0]) if samples.weights is None else samples.weights.astype(machine.widest)
    return WideSource(moments, centred * jnp.sqrt(weights / one_if_zero(moments.weight)))


def measure_once(samples: Samples, can_square: bool, machine: Machine, totals: Totals | None = None) -> Moments:
    """Moments for a solve that cannot come back to the samples: a Gram only if squaring loses no digits."""
    if can_square:
        return gram_moments(samples, machine, totals=totals)
    return triangle_moments(about_means(samples, machine), machine, totals)
