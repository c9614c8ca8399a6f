"""How precise the data, the arithmetic and the answer are, and what each can be trusted with."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmlr._machine import Machine


def is_single(dtype: Any) -> bool:
    """Whether `dtype` is a float of single precision or less. Integers are exact, so they are not."""
    return bool(jnp.issubdtype(dtype, jnp.inexact)) and jnp.finfo(dtype).bits <= 32


def own_precision(*dtypes: Any) -> np.dtype:
    """The type that results from these inputs deserve. Integers follow the floats beside them."""
    floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return _complex_if_any(np.float32 if floats and all(map(is_single, floats)) else np.float64, dtypes)


def result_dtype(*dtypes: Any) -> np.dtype:
    """`own_precision`, as far as the caller's x64 setting allows."""
    return jax.dtypes.canonicalize_dtype(own_precision(*dtypes))


def real_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.finfo(dtype).dtype)


def working_dtype(machine: Machine, *dtypes: Any) -> np.dtype:
    """The type in which a sealed function computes on these inputs."""
    return _complex_if_any(machine.widest, dtypes)


def is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def _complex_if_any(real: Any, dtypes: tuple[Any, ...]) -> np.dtype:
    return np.promote_types(real, np.complex64) if any(map(is_complex, dtypes)) else np.dtype(real)


class Precision(NamedTuple):
    """The unit roundoffs of the inputs x, of the arithmetic, and of the results."""

    input_eps: float
    working_eps: float
    result_eps: float

    @classmethod
    def of(cls, x_dtype: Any, result: Any, machine: Machine) -> "Precision":
        stored = np.float32 if is_single(x_dtype) else np.float64
        return cls(*(float(jnp.finfo(dtype).eps) for dtype in (stored, machine.widest, result)))

    @property
    def gram_suffices(self) -> bool:
        """Whether the arithmetic is so much wider than the data that squaring loses nothing."""
        return self.working_eps**0.5 < min(self.input_eps, self.result_eps)

    @property
    def refines(self) -> bool:
        """Whether a solve of the normal equations must be corrected on the true residual."""
        return self.working_eps >= self.result_eps

    def without_refinement(self) -> "Precision":
        """For results such as scores, which need half the digits and get no second pass."""
        return self._replace(result_eps=max(self.result_eps, self.working_eps**0.5 / 16))

    def gram_noise(self, n: int) -> float:
        """The rounding noise in the eigenvalues of an n×n Gram matrix with a unit diagonal."""
        return self.working_eps * (64 + 2 * n)

    @property
    def root_noise(self) -> float:
        """The same for the singular values of a triangle from QR. Single precision has less to spare."""
        return self.working_eps * (512 if self.working_eps < 1e-10 else 48)

    def gram_limit(self, n: int) -> float:
        """The least such eigenvalue at which the normal equations are as accurate as QR."""
        if self.gram_suffices:
            return self.gram_noise(n)
        if self.refines:
            # One refinement squares the error 4ε/λ, which must end below QR's ε/√λ.
            return (16 * self.working_eps) ** (2 / 3)
        return 4 * self.working_eps / self.result_eps
