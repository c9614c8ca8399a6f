"""What fitting returns."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._arrays import accept, drop_outputs
from jaxmlr._predict import predict
from jaxmlr._solve.types import Solution, Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A fitted model y ≈ A x + b. When y had no axis for the outputs, the m axis is absent here too.

    Attributes:
        coef: (..., m, n) the matrix A.
        intercept: (..., m) b; zero if none was fitted.
        row_errors: (..., m) E_LR of each row: the weighted squared error, without the penalty.
        r2: (..., m) the explained share of y's squares, about its mean only if there is an intercept.
        rank: (..., m) the rank of the (centred) inputs; n where a ridge settles every direction.
        status: (..., m) a `Status`.
        total_error: (...) E_MLR, the sum of the row errors.
    """

    coef: Array
    intercept: Array
    row_errors: Array
    r2: Array
    rank: Array
    status: Array
    total_error: Array
    # The mean of x and the prediction there, since a rounded intercept cannot absorb a large offset.
    _centre: Array | None
    _level: Array | None

    @classmethod
    def _of(cls, solution: Solution, one_output: bool, **more: Any) -> Self:
        depth = solution.errors.ndim - 1
        rows = (solution.coef, solution.intercept, solution.errors, solution.r2, solution.rank, solution.status)
        *rows, level = (drop_outputs(field, depth, one_output) for field in (*rows, solution.level))  # type: ignore[assignment]
        centre = (None, None) if solution.centre is None else (solution.centre, level)
        return cls(*rows, solution.errors.sum(-1), *centre, **more)  # type: ignore[call-arg]

    def predict(self, x: ArrayLike) -> Array:
        """The model's outputs (..., k, m) for inputs (..., k, n)."""
        return predict(self.coef, self._centre, self._level, accept("x", x), self.total_error.ndim)

    def __repr__(self) -> str:
        name, fields = type(self).__name__, (self.coef, self.status, self.r2, self.total_error)
        if not all(isinstance(f, np.ndarray | jax.Array) and not isinstance(f, jax.core.Tracer) for f in fields):
            return f"{name}(coef={self.coef!r}, ...)"
        status, r2, total = map(np.asarray, fields[1:])
        counts = {s.name: int((status == s).sum()) for s in Status} if status.dtype.kind == "i" else {}
        statuses = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
        coef = f"{self.coef.dtype}{list(self.coef.shape)}"
        return f"{name}(coef={coef}, total_error={_span(total)}, r2={_span(r2)}, status: {statuses})"


def _span(values: np.ndarray) -> str:
    known = values[~np.isnan(values)]
    if not known.size:
        return "nan"
    return " to ".join(dict.fromkeys(f"{end:.6g}" for end in (known.min(), known.max())))
