"""Summarising data that arrives in batches."""

from __future__ import annotations

import importlib.util
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from jax.typing import ArrayLike

from jaxmlr._inputs.problem import Data, read_data
from jaxmlr._summary import Summary, summarize_problem
from jaxmlr._transforms.stream import add_up

T = TypeVar("T")


def summarize_stream(batches: Iterable[Sequence[ArrayLike]], *, progress: bool | None = None) -> Summary:
    """Reduce any number of batches to one Summary, in memory that does not grow.

    The next batch is fetched and transferred while the device works on the last.

    Args:
        batches: each (x, y) or (x, y, weights), as for `summarize`. They may differ in length, and the iterable
            may reuse its buffers.
        progress: whether to show a progress bar, which needs tqdm. By default it appears on a terminal,
            after two seconds, if tqdm is installed.

    Returns:
        The `Summary` of all their samples. A bad value in any batch gives INVALID_INPUT for the outputs it touches.

    Example:
        >>> batches = (([[k], [k + 1]], [2 * k, 2 * k + 2]) for k in range(3))
        >>> jaxmlr.summarize_stream(batches).fit().coef.round(3).tolist()
        [2.0]
    """
    return add_up(map(_read_batch, _with_progress(batches, progress)), summarize_problem, operator.add)


def _read_batch(batch: Sequence[ArrayLike]) -> Data:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise TypeError(f"Each batch must be (x, y) or (x, y, weights), but one is {batch!r:.80}.")
    return read_data(batch[0], batch[1], batch[2] if len(batch) == 3 else None)


def _with_progress(batches: Iterable[T], progress: bool | None) -> Iterator[T]:
    if progress is False or (progress is None and importlib.util.find_spec("tqdm") is None):
        return iter(batches)
    from tqdm import tqdm

    when = {} if progress else {"disable": None, "delay": 2}
    return iter(tqdm(batches, desc="Summarising", unit=" batches", **when))
