"""What fitting returns."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, Self

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmlr._inputs.arrays import accept
from jaxmlr._inputs.frames import Labels, check_labels, read_table
from jaxmlr._inputs.problem import drop_outputs
from jaxmlr._jax.programs import is_eager_on_host
from jaxmlr._jax.unstable import Tracer
from jaxmlr._results.predict import Anchor, in_blocks, predict
from jaxmlr._solve.report import Rows, Solution, Status


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit:
    """A fitted model y ≈ A x + b, as a frozen pytree. When y had no axis for the outputs, m is absent here too.

    Attributes:
        coef: (..., m, n) the matrix A.
        intercept: (..., m) b; zero if none was fitted.
        row_errors: (..., m) E_LR of each row: the weighted squared error, without the penalty.
        r2: (..., m) the explained part of y's squares, about its mean only if there is an intercept. It is NaN
            where there is nothing to explain.
        rank: (..., m) the rank of the (centred) inputs; n where a ridge settles every direction.
        status: (..., m) a `Status` for each row.
        total_error: (...) E_MLR, the sum of the row errors.

    Example:
        >>> jaxmlr.fit([[0], [1], [2], [3]], [0, 2, 2, 4], fit_intercept=True)
        Fit(coef=float32[1], total_error=0.8, r2=0.9, status: 1 OK)
    """

    __module__ = "jaxmlr"

    coef: Array
    intercept: Array
    row_errors: Array
    r2: Array
    rank: Array
    status: Array
    total_error: Array
    _anchor: Anchor | None
    _labels: Labels = dataclasses.field(metadata={"static": True})

    def predict(self, x: ArrayLike) -> Array:
        """The model's outputs A x + b, from `coef` and `intercept` as they are now.

        Args:
            x: (..., k, n) inputs. A data frame must have the columns that were fitted, in the same order.

        Returns:
            (..., k, m), NaN for a row whose status is INVALID_INPUT. While a row is as it was fitted, x is centred
            before it is multiplied, so a large offset costs no digits.

        Example:
            >>> jaxmlr.fit([[0], [1], [2]], [1, 3, 5], fit_intercept=True).predict([[10]]).tolist()
            [21.0]
        """
        table = read_table("x", x)
        check_labels("x", table.labels, self._labels, "the x that was fitted")
        fields = accept("coef", self.coef), accept("intercept", self.intercept), self._anchor
        depth, is_as_traced = np.ndim(self.total_error), vars(self).get("_is_as_traced", False)
        model = functools.partial(predict, *fields, depth=depth, is_as_traced=is_as_traced)
        is_one_table = isinstance(table.values, np.ndarray) and table.values.shape[1:] == fields[0].shape[-1:]
        if is_one_table and depth == 0 and is_eager_on_host(*jax.tree.leaves(fields)):
            return in_blocks(model, np.asarray(table.values), math.prod(fields[0].shape[:-1]))
        return model(accept("x", table.values))

    @classmethod
    def _of(cls, solution: Solution, one_output: bool, total_error: Array, **more: Any) -> Self:
        rows = Rows._make(drop_outputs(field, total_error.ndim, one_output) for field in solution.rows)
        anchor = None if solution.anchor is None else (solution.anchor, rows.level, rows.coef, rows.intercept)
        fields = rows.coef, rows.intercept, rows.error, rows.r2, rows.rank, rows.status
        return cls(*fields, total_error, anchor, None, **more)

    def _finished(self, labels: Labels) -> Self:
        """The Fit as it is handed to the caller."""
        result = self if labels is None else dataclasses.replace(self, _labels=labels)
        if isinstance(self.coef, Tracer):  # not a field, so that no edited or rebuilt copy has it
            vars(result)["_is_as_traced"] = True
        return result

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_centre" in state:  # written by 0.1.0
            centre, level = state.pop("_centre"), state.pop("_level")
            anchor = None if centre is None else (centre, level, state["coef"].copy(), state["intercept"].copy())
            state |= {"_anchor": anchor, "_labels": None}
        vars(self).update(state)

    def __repr__(self) -> str:
        name, fields = type(self).__name__, (self.coef, self.status, self.r2, self.total_error)
        if not all(isinstance(f, np.ndarray | jax.Array) and not isinstance(f, Tracer) for f in fields):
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
