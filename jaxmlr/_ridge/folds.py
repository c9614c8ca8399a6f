"""Every way of naming folds, as arrays of row indices."""

import numbers
from typing import Any, NamedTuple

import jax
import numpy as np

PADDING = -1


class Folds(NamedTuple):
    """(folds, rows) indices of each fold's training and test rows, filled up with PADDING."""

    train: Any
    test: Any


def make_folds(folds: Any, d: int) -> Folds | None:
    """The Folds that the argument of `fit_ridge_cv` describes, or None for leave-one-out."""
    if isinstance(folds, str):
        if folds != "loo":
            raise ValueError(f'folds is {folds!r}; the only name it takes is "loo".')
        if d < 2:
            raise ValueError(f"Leave-one-out needs at least 2 rows, but x has {d}.")
        return None
    if isinstance(folds, jax.core.Tracer):
        raise TypeError("folds decides shapes, so it cannot be traced; close over it, or make it static.")
    if isinstance(folds, numbers.Integral) or getattr(folds, "shape", None) == ():
        if not 2 <= folds <= d:
            raise ValueError(f"folds is {folds}; it must be between 2 and the number of rows, {d}.")
        sizes = [len(part) for part in np.array_split(np.empty(d, bool), int(folds))]
        pairs = _by_label(np.repeat(np.arange(int(folds)), sizes), d)
    elif not np.iterable(folds):
        raise TypeError(f'folds must be a count, labels, (train, test) pairs or "loo", but is {folds!r}.')
    elif getattr(folds, "ndim", None) == 1:
        pairs = _by_label(np.asarray(folds), d)
    else:
        items = list(folds)
        pairs = _by_label(np.asarray(items), d) if all(map(np.isscalar, items)) else [_pair(item, d) for item in items]
    return Folds(*map(_padded, zip(*pairs, strict=True)))


def _by_label(labels: np.ndarray, d: int) -> list[tuple[np.ndarray, ...]]:
    if labels.shape != (d,):
        raise ValueError(f"folds has shape {labels.shape}; labels must be {(d,)}, one for each row.")
    if (labels != labels).any():
        raise ValueError("folds has a missing label; every row needs one.")
    names, fold_of_row = np.unique(labels, return_inverse=True)
    if len(names) < 2:
        raise ValueError("folds has only one label, which leaves no rows to train on.")
    return [(np.flatnonzero(fold_of_row != k), np.flatnonzero(fold_of_row == k)) for k in range(len(names))]


def _pair(item: Any, d: int) -> tuple[np.ndarray, ...]:
    if np.isscalar(item) or len(item) != 2:
        raise ValueError(f"Each item of folds must be a (train, test) pair of row indices, but one is {item!r:.80}.")
    try:
        pair = tuple(np.arange(d)[np.asarray(rows)] for rows in item)
    except IndexError as error:
        raise ValueError(f"folds must hold indices or masks of the {d} rows: {error}") from error
    if any(rows.ndim != 1 or not rows.size for rows in pair):
        raise ValueError("Each (train, test) pair in folds needs a list of at least one row on both sides.")
    return pair


def _padded(index_lists: tuple[np.ndarray, ...]) -> np.ndarray:
    padded = np.full((len(index_lists), max(map(len, index_lists))), PADDING, np.int32)
    for row, indices in zip(padded, index_lists, strict=True):
        row[: len(indices)] = indices
    return padded
