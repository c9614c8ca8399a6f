"""Data frames, which bring labels, an index, and a type for each column."""

from typing import Any, NamedTuple

import numpy as np

from jaxmlr._inputs.arrays import AnyArray, as_array
from jaxmlr._jax.dtypes import is_single

Labels = tuple[str, ...] | None


class Table(NamedTuple):
    """An array, and what its frame knew about the columns.

    Attributes:
        values: in a type that holds every column in full.
        labels: the columns' names, or None.
        mixed_precision: which columns were in single precision, if some were and `values` is not.
    """

    values: AnyArray
    labels: Labels = None
    mixed_precision: tuple[bool, ...] | None = None


def read_table(name: str, value: Any) -> Table:
    """`value` as a Table. Frames may be pandas', Polars' or Arrow's."""
    if isinstance(value, Table):
        return value
    if not hasattr(value, "columns"):
        return Table(as_array(name, value))
    labels = tuple(map(str, getattr(value, "column_names", value.columns)))
    is_pandas = hasattr(value, "iloc")
    if not labels or (is_pandas and len(set(value.dtypes)) == 1 and isinstance(value.dtypes.iloc[0], np.dtype)):
        return Table(as_array(name, value), labels)

    series = [column for _, column in value.items()] if is_pandas else [value[label] for label in labels]
    columns = [as_array(f"{name}[{label!r}]", column) for label, column in zip(labels, series, strict=True)]
    single = tuple(is_single(column.dtype) for column in columns)
    dtype = np.result_type(*{column.dtype for column in columns})
    return Table(np.array(columns, dtype).T, labels, single if any(single) and not is_single(dtype) else None)


def single_columns(value: Any, n: int) -> tuple[bool, ...] | None:
    """`Table.mixed_precision` for a frame or array that somebody else has converted to float64."""
    table = read_table("X", value[:0]) if hasattr(value, "columns") or isinstance(value, np.ndarray) else None
    return None if table is None else table.mixed_precision or ((True,) * n if is_single(table.values.dtype) else None)


def check_indexes(**arguments: Any) -> None:
    """Samples are paired by position, so pandas arguments must list them in one order."""
    indexes = [(name, value.index) for name, value in arguments.items() if hasattr(value, "iloc")]
    for name, index in indexes[1:]:
        first, expected = indexes[0]
        if len(index) == len(expected) and not index.equals(expected):
            raise ValueError(
                f"{first} and {name} have different indexes. Align them, as in {name}.loc[{first}.index], "
                f"or pass {name}.to_numpy() to pair the samples by position."
            )


def check_labels(name: str, labels: Labels, expected: Labels, whose: str) -> None:
    """Columns are paired by position too. Pandas' default labels 0, 1, … conflict only with their own reordering."""
    if labels is None or expected is None or labels == expected:
        return
    if tuple(map(str, range(len(labels)))) not in (labels, expected) or sorted(labels) == sorted(expected):
        raise ValueError(
            f"{name} has the columns {list(labels)!r:.200}, but {whose} has {list(expected)!r:.200}. "
            "Select the same columns in the same order, or pass an array to pair them by position."
        )
