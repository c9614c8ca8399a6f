"""How a kernel finds its operands: from a table of words, which holds a `Schedule` and then a `Place` for each."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

_MOST_OPERANDS = 7


class Stored(NamedTuple):
    """How the caller keeps x, y or the weights. `is_strided` if a sample's entries lie apart, as in Fortran order."""

    columns: int
    dtype: np.dtype
    is_strided: bool = False


class Schedule(NamedTuple):
    """Each problem's samples are cut into `slabs`. If those are several, each has a thread to itself."""

    threads: int
    slabs: int
    problems: int
    samples: int


class Place(NamedTuple):
    """Where an operand lies, in bytes: at `address`, or if that is zero in XLA's buffer."""

    address: int
    per_problem: int
    per_sample: int
    per_column: int


TABLE_WORDS = len(Schedule._fields) + _MOST_OPERANDS * len(Place._fields)


def table(schedule: Schedule, *places: Place) -> np.ndarray:
    words = [*schedule, *(word for place in places for word in place)]
    return np.array(words + [0] * (TABLE_WORDS - len(words)), np.int64)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Borrowed:
    """Stands in `Samples` for a host array that only the kernels can read, from its address in the `table`.

    So a program knows neither the array's length nor its alignment, and serves them all.
    """

    table: Array
    stored: Stored = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, int]:
        return 0, self.stored.columns

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype


def locate(array: np.ndarray) -> tuple[Stored, Place]:
    """For (d, k) or (d,) numbers on the host."""
    columns, step = (array.shape[1], array.strides[1]) if array.ndim == 2 else (1, 0)
    stored = Stored(columns, array.dtype, columns > 1 and step != array.itemsize)
    return stored, Place(array.ctypes.data, 0, array.strides[0], step)
