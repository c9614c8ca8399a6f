"""The arguments of a fit, gathered and checked."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmlr._inputs.arrays import AnyArray, accept
from jaxmlr._inputs.frames import Labels, check_indexes, check_labels, read_table
from jaxmlr._jax.bits import Numbers
from jaxmlr._jax.blocks import Index, take_block
from jaxmlr._jax.dtypes import is_complex


class Problem(NamedTuple):
    """The arrays of a fit, with the shapes that `checked` gives them. An axis 1|m is 1 when the outputs share it.

    Attributes:
        x: (..., d, n).
        y: (..., d, m).
        weights: (..., d, 1|m), or None.
        ridge: (..., 1|m), or None for zero.
        rcond: (...), or None for the default.
    """

    x: Numbers
    y: Numbers
    weights: Numbers | None = None
    ridge: Numbers | None = None
    rcond: Numbers | None = None

    @property
    def has_own_weights(self) -> bool:
        """Whether each output has weights of its own, and so cross products of its own."""
        return self.weights is not None and self.weights.shape[-1] > 1

    def outputs(self, start: Index, count: int) -> "Problem":
        """One problem with only these outputs."""

        def own(values: Numbers | None, axis: int) -> Numbers | None:
            return values if values is None or values.shape[axis] == 1 else take_block(values, start, count, axis)

        y = take_block(self.y, start, count, axis=1)
        return self._replace(y=y, weights=own(self.weights, 1), ridge=own(self.ridge, 0))

    def one_for_each_output(self) -> "Problem":
        """One problem with weights (d, m) as m problems of one output, along a first axis of length 1|m."""
        y, weights = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1)[:, :, None], (self.y, self.weights))
        x, rcond = jax.tree.map(lambda leaf: leaf[None], (self.x, self.rcond))
        return Problem(x, y, weights, jax.tree.map(lambda leaf: leaf[:, None], self.ridge), rcond)


class Data(NamedTuple):
    """x, y and weights as arrays that are still where the caller keeps them, and what their frames knew."""

    x: AnyArray
    y: AnyArray
    weights: AnyArray | None
    labels: Labels = None
    mixed_precision: tuple[bool, ...] | None = None
    y_labels: Labels = None

    def problem(self, ridge: object = None, rcond: object = None) -> Problem:
        """The arguments for a compiled program."""
        arrays = accept("x", self.x), accept("y", self.y), accept("weights", self.weights)
        return Problem(*arrays, accept_ridge(ridge), accept("rcond", rcond))

    def check(self) -> tuple[Problem, bool]:
        """`checked`, on stand-ins, so that nothing is copied or launched."""
        shapes = jax.tree.map(lambda a: np.broadcast_to(np.zeros((), a.dtype), a.shape), self[:3])
        return checked(Problem(*shapes))


def read_data(x: object, y: object, weights: object) -> Data:
    check_indexes(x=x, y=y, weights=weights)
    inputs, outputs = read_table("x", x), read_table("y", y)
    if weights is None:
        return Data(inputs.values, outputs.values, None, inputs.labels, inputs.mixed_precision, outputs.labels)
    weighing = read_table("weights", weights)
    if len(weighing.labels or ()) > 1:
        check_labels("weights", weighing.labels, outputs.labels, "y")
    return Data(inputs.values, outputs.values, weighing.values, inputs.labels, inputs.mixed_precision, outputs.labels)


def accept_ridge(ridge: object) -> Numbers | None:
    """A literal zero becomes None, so that nothing is compiled for it."""
    return None if isinstance(ridge, int | float) and ridge == 0 else accept("ridge", ridge)


def checked(problem: Problem) -> tuple[Problem, bool]:
    """The problem with an axis for the outputs everywhere, and whether y came without one."""
    x, y, weights, ridge, rcond = problem
    if x.ndim < 2:
        raise ValueError(f"x must be (..., d, n), but has shape {x.shape}; for a single input pass x[:, None].")
    samples, one_output = x.shape[:-1], y.ndim == x.ndim - 1
    if y.shape[: len(samples)] != samples or y.ndim > x.ndim:
        raise ValueError(
            f"y has shape {y.shape}, but x has shape {x.shape}; y must be {samples} for one output, or "
            f"({', '.join(map(str, samples))}, m) for m outputs. Samples come before outputs, and nothing broadcasts."
        )
    if weights is not None and weights.shape not in (samples, y.shape):
        each = "" if one_output else f", or {y.shape} to weigh each output on its own"
        raise ValueError(f"weights has shape {weights.shape}; for x of shape {x.shape} it must be {samples}{each}.")
    y = y[..., None] if one_output else y
    for name, value in (("x", x), ("y", y)):
        if value.shape[-1] == 0:
            raise ValueError(f"{name} has shape {value.shape}; it needs at least one column.")
    require_real("a fit", weights=weights)
    weights = weights[..., None] if weights is not None and weights.ndim < x.ndim else weights
    return Problem(x, y, weights, checked_ridge(ridge, rcond, y.shape[-1]), rcond), one_output


def checked_ridge(ridge: Numbers | None, rcond: Numbers | None, m: int) -> Numbers | None:
    """The ridge as (1|m,), having checked it and `rcond`."""
    require_real("a fit", ridge=ridge, rcond=rcond)
    check_shape("rcond", rcond, (), "(a scalar)")
    if ridge is None:
        return None
    check_shape("ridge", ridge, (m,) if ridge.ndim else (), "for these outputs, or a scalar")
    return ridge if ridge.ndim else ridge[None]


def drop_outputs(values: Array, axis: int, one_output: bool) -> Array:
    """Undo `checked` on a result: without its axis for the outputs, if y had none."""
    return values.squeeze(axis) if one_output else values


def check_shape(name: str, value: Numbers | AnyArray | None, expected: tuple[int, ...], why: str) -> None:
    if value is not None and value.shape != expected:
        raise ValueError(f"{name} has shape {value.shape}, but must be {expected} {why}.")


def require_real(function: str, **arrays: Numbers | AnyArray | None) -> None:
    for name, value in arrays.items():
        if value is not None and is_complex(value.dtype):
            raise TypeError(f"{name} is complex ({value.dtype}), and {function} supports only real {name}.")


def require_shared_weights(function: str, problem: Problem) -> None:
    if problem.weights is not None and problem.has_own_weights:
        raise ValueError(
            f"weights has shape {problem.weights.shape}, but {function} does not support weights for each output; "
            f"pass weights of shape {problem.weights.shape[:-1]}, or call it once for each group of outputs."
        )
