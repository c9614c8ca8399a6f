"""Every way of naming folds, as runs of one array of sample indices."""

import dataclasses
import numbers
import operator
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from jaxmlr._backends import plan
from jaxmlr._jax.unstable import Tracer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Folds:
    """Which samples each fold trains and tests on.

    Attributes:
        indices: sample indices, read as a ring.
        train: (folds, 2) the start and length of each fold's run in that ring.
        test: (folds, 2) likewise.
        is_partition: whether the tests hold each sample once, and each fold trains on all the others.
        longest_train, usual_test: lengths, for sizing blocks.
    """

    indices: Array
    train: Array
    test: Array
    is_partition: bool = dataclasses.field(metadata={"static": True})
    longest_train: int = dataclasses.field(metadata={"static": True})
    usual_test: int = dataclasses.field(metadata={"static": True})

    def in_a_usual_length(self, d: int) -> "Folds":
        """The same folds of samples that are padded to d, in a form that many numbers of samples share."""
        indices = np.resize(self.indices, 2 * plan.padded_length(len(self.indices)))  # no run then meets the end
        usual_test = max(-(-d // len(self.test)), 1 << self.usual_test.bit_length() - 1)
        return Folds(cast(Array, indices), self.train, self.test, self.is_partition, d, usual_test)


def make_folds(folds: Any, d: int) -> Folds | None:
    """The Folds that the argument of `fit_ridge_cv` describes, or None for leave-one-out."""
    if isinstance(folds, str):
        if folds != "loo":
            raise ValueError(f'folds is {folds!r}; the only name it takes is "loo".')
        if d < 2:
            raise ValueError(f"Leave-one-out needs at least 2 samples, but x has {d}.")
        return None
    if isinstance(folds, Tracer):
        raise TypeError("folds decides shapes, so it cannot be traced; close over it, or make it static.")
    if isinstance(folds, numbers.Integral) or getattr(folds, "shape", None) == ():
        count = operator.index(folds)
        if not 2 <= count <= d:
            raise ValueError(f"folds is {folds}; it must be between 2 and the number of samples, {d}.")
        return _partition(np.arange(d), d // count + (np.arange(count) < d % count))
    if not np.iterable(folds):
        raise TypeError(f'folds must be a count, labels, (train, test) pairs or "loo", but is {folds!r}.')
    if getattr(folds, "ndim", None) == 1:
        return _by_label(np.asarray(folds), d)
    items = [item if np.isscalar(item) or item is None else _pair(item, d) for item in folds]
    if not items:
        raise ValueError("folds is empty; if it is an iterator, it may have been used already.")
    return (
        _by_pair(items, d) if all(isinstance(item, tuple) for item in items) else _by_label(np.array(items, object), d)
    )


def _by_label(labels: np.ndarray, d: int) -> Folds:
    if labels.shape != (d,):
        raise ValueError(f"folds has shape {labels.shape}; labels must be {(d,)}, one for each sample.")
    try:
        names, fold_of_sample, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        is_complete = (names == names).all()
    except TypeError:
        is_complete = False
    if not is_complete:
        raise ValueError("folds has a missing label, or labels that cannot be sorted; every sample needs one.")
    if len(names) < 2:
        raise ValueError("folds has only one label, which leaves no samples to train on.")
    return _partition(np.argsort(fold_of_sample, kind="stable"), sizes)


def _by_pair(pairs: list[Any], d: int) -> Folds:
    trains, tests = [train for train, _ in pairs], [test for _, test in pairs]
    if all(train is None for train in trains) and _holds_each_once(np.concatenate(tests), d):
        return _partition(np.concatenate(tests), np.array([len(test) for test in tests]))
    parts = [np.delete(np.arange(d), b) if a is None else a for a, b in zip(trains, tests, strict=True)] + tests
    runs = _runs(np.array([len(part) for part in parts]))
    return _folds(np.concatenate(parts), runs[: len(tests)], runs[len(tests) :], is_partition=False)


def _pair(item: Any, d: int) -> tuple[np.ndarray | None, np.ndarray]:
    """A training set that is just the other samples is None, so that thousands of folds cost no more than a few."""
    if not hasattr(item, "__len__") or len(item) != 2:
        raise ValueError(f"Each item of folds must be a (train, test) pair of indices, but one is {item!r:.80}.")
    try:
        pair = tuple(np.arange(d, dtype=np.int32)[np.asarray(samples)] for samples in item)
    except IndexError as error:
        raise ValueError(f"folds must hold indices or masks of the {d} samples: {error}") from error
    if any(samples.ndim != 1 or not samples.size for samples in pair):
        raise ValueError("Each (train, test) pair in folds needs a list of at least one sample on both sides.")
    return None if _holds_each_once(np.concatenate(pair), d) else pair[0], pair[1]


def _holds_each_once(indices: np.ndarray, d: int) -> bool:
    return len(indices) == d and bool(np.bincount(indices, minlength=d).all())


def _runs(sizes: np.ndarray) -> np.ndarray:
    return np.column_stack([np.cumsum(sizes) - sizes, sizes])


def _partition(order: np.ndarray, sizes: np.ndarray) -> Folds:
    return _folds(order, np.column_stack([np.cumsum(sizes), len(order) - sizes]), _runs(sizes), is_partition=True)


def _folds(indices: np.ndarray, train: np.ndarray, test: np.ndarray, is_partition: bool) -> Folds:
    if len(indices) >= 1 << 30:  # a run may start and end a whole ring on, in 32 bits
        raise ValueError(f"folds holds {len(indices)} sample indices, and at most 2^30 are supported.")
    longest_train, usual_test = int(train[:, 1].max()), -(-int(test[:, 1].sum()) // len(test))
    ring, trains, tests = (cast(Array, array.astype(np.int32)) for array in (indices, train, test))
    return Folds(ring, trains, tests, is_partition, longest_train, usual_test)
