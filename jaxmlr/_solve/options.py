"""What a solve is asked for, and what each precision involved can be trusted with."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmlr._inputs.problem import Data
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.dtypes import is_single, result_dtype
from jaxmlr._jax.machine import Machine


class Goal(enum.Enum):
    """What has to be accurate."""

    COEFFICIENTS = enum.auto()
    STANDARD_ERRORS = enum.auto()  # the inverse and the error too, however close the fit
    SCORES = enum.auto()  # held-out errors, which need half the digits and get no refinement


class Effort(enum.Enum):
    """Which factorisations to try. A batch tries the fast one on all its members, and then repairs a few."""

    FAST = enum.auto()
    CAREFUL = enum.auto()
    AS_NEEDED = enum.auto()


class Settings(NamedTuple):
    """The static choices of a fit.

    Attributes:
        fit_intercept: whether to centre.
        dtype: the type of the results.
        x_is_single: whether x was stored in single precision or less; for a frame, column by column.
        y_is_single: the same for y.
        goal: what has to be accurate.
        uses_inverse: whether the factor will be used for more than the coefficients.
        sample_axes: the mesh axes over which the samples are sharded.
    """

    fit_intercept: bool
    dtype: np.dtype
    x_is_single: bool | tuple[bool, ...]
    y_is_single: bool
    goal: Goal = Goal.COEFFICIENTS
    uses_inverse: bool = False
    sample_axes: tuple[str, ...] = ()

    @classmethod
    def of(cls, data: Data, fit_intercept: bool, goal: Goal = Goal.COEFFICIENTS) -> "Settings":
        x, y = data.x.dtype, data.y.dtype
        return cls(bool(fit_intercept), result_dtype(x, y), data.mixed_precision or is_single(x), is_single(y), goal)

    @property
    def all_single(self) -> bool:
        return self.x_is_single is True and self.y_is_single


class Precision(NamedTuple):
    """Unit roundoffs: of each column of x as it was stored, of the arithmetic, of the results, and the one to reach."""

    stored: np.ndarray
    working: float
    result: float
    wanted: float

    @classmethod
    def of(cls, settings: Settings, machine: Machine) -> "Precision":
        single, double, working, result = (
            float(jnp.finfo(dtype).eps) for dtype in (np.float32, np.float64, machine.widest, settings.dtype)
        )
        # Nine digits of a score are more than any choice between ridges rests on.
        wanted = max(result, working**0.5 / 16) if settings.goal is Goal.SCORES else result
        return cls(np.where(settings.x_is_single, single, double).astype(machine.widest), working, result, wanted)

    @property
    def gram_suffices(self) -> bool:
        """Whether the arithmetic is so much wider than the data that squaring loses nothing."""
        return bool(self.working**0.5 < min(self.stored.min(), self.wanted))

    @property
    def refines(self) -> bool:
        """Whether a solve of the normal equations must be corrected on the true residual."""
        return self.working >= self.wanted

    def gram_noise(self, n: int) -> float:
        """The noise in the eigenvalues of an n×n Gram matrix with a unit diagonal: the long sums', and eigh's."""
        return self.working * (64 + 2 * n)

    @property
    def root_noise(self) -> float:
        """The same for the singular values of a triangle from QR.

        Exact dependencies among 200,000 samples were seen to leave up to a hundred roundings. Single precision
        has too few digits to spare for a wide margin.
        """
        return self.working * (512 if self.working < 1e-10 else 48)

    @property
    def largest_condition(self) -> float:
        """The condition number of a matrix that can be inverted, by normal equations, as accurately as is wanted."""
        if self.refines:
            return (16 * self.working) ** (-2 / 3)  # one refinement squares the error 4 ε κ, to end below QR's ε √κ
        return self.wanted / (4 * self.working)  # without one, that error must itself be within what is wanted

    def least_eigenvalue(self, n: int) -> float:
        """The least, in a Gram matrix with a unit diagonal, at which the normal equations are as accurate as QR."""
        return self.gram_noise(n) if self.gram_suffices else 1 / self.largest_condition


class Options(NamedTuple):
    """All that a solve needs besides the data.

    Attributes:
        ridges: (1|m,) in the working type. An invalid one is replaced, and marked in `valid`.
        has_ridge: false if they are known to be zero.
        rcond: the caller's, or None.
        valid: (1|m,) the outputs whose ridge and rcond are valid.
    """

    ridges: Array
    has_ridge: bool
    rcond: Array | None
    valid: Array
    settings: Settings
    machine: Machine
    effort: Effort = Effort.AS_NEEDED

    @classmethod
    def of(cls, ridge: Numbers | None, rcond: Numbers | None, settings: Settings, machine: Machine) -> "Options":
        ridges = jnp.zeros(1, machine.widest) if ridge is None else ridge.astype(machine.widest)
        valid = jnp.isfinite(ridges) & (ridges >= 0)
        ridges = jnp.where(valid, ridges, jnp.where(valid, ridges, 0).max())  # which costs the others no work
        if rcond is not None:
            rcond = rcond.astype(machine.widest)
            valid &= rcond >= 0
        return cls(ridges, ridge is not None, rcond, valid, settings, machine)

    def with_inverse(self) -> "Options":
        return self._replace(settings=self.settings._replace(uses_inverse=True))

    @property
    def precision(self) -> Precision:
        return Precision.of(self.settings, self.machine)
