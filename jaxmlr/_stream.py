"""Summarising data that arrives in batches, or that does not fit on the device."""

import collections
import importlib.util
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxmlr._arrays import as_array, checked, host_copy, shapes_only
from jaxmlr._precision import is_complex
from jaxmlr._solve.types import Problem
from jaxmlr._summary import Summary, summarize

_BATCH_BYTES = 1 << 25
_MAPPED_BYTES = 1 << 27  # a larger file is never read whole, since memory may be capped in ways we cannot see
_IN_FLIGHT = 2


def summarize_stream(batches: Iterable[Sequence[Any]], *, progress: bool | None = None) -> Summary:
    """The Summary of all `batches`, each (x, y) or (x, y, weights), in memory that does not grow.

    The next batch is fetched and transferred while the device works on the last. Batches may differ in
    length, and the iterable may reuse its buffers.

    Args:
        progress: whether to show a progress bar, which needs tqdm. By default it appears on a terminal,
            after two seconds, if tqdm is installed.
    """
    totals: collections.deque[Summary] = collections.deque(maxlen=_IN_FLIGHT)
    usual_length = None
    for batch in _with_progress(batches, progress):
        x, y, weights = _arrays_of(batch)
        usual_length = usual_length or x.shape[-2]
        x, y, weights = staged(x, y, weights, usual_length)
        if len(totals) == _IN_FLIGHT:
            jax.block_until_ready(totals[0])
        part = summarize(x, y, weights=weights)
        totals.append(totals[-1] + part if totals else part)
    if not totals:
        raise ValueError("batches is empty; summarize_stream needs at least one (x, y) to know the shapes.")
    return totals[-1]


def device_budget() -> int:
    """How many bytes of data one call may put on the device."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] // 3
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 6 if hasattr(os, "sysconf") else 1 << 32


def too_large_for_device(x: Any, y: Any, weights: Any, *options: Any) -> bool:
    """Whether these are host arrays that should go to the device in batches, and can."""
    if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)) or x.nbytes + y.nbytes <= _MAPPED_BYTES:
        return False
    if any(isinstance(value, jax.core.Tracer) for value in (weights, *options)):
        return False
    has_summary = x.ndim == 2 and len(x) > x.shape[1] and np.ndim(weights) < 2
    if not has_summary or is_complex(x.dtype) or is_complex(y.dtype):
        return False
    return isinstance(x, np.memmap) or isinstance(y, np.memmap) or x.nbytes + y.nbytes > device_budget()


def summarize_host_rows(x: Any, y: Any, weights: Any) -> Summary:
    checked(shapes_only(Problem(x, y, weights)))
    # Enough rows that merging the n×n summaries costs little beside forming them.
    rows = max(_BATCH_BYTES // (x[0].nbytes + y[0].nbytes), min(8192, 4 * x.shape[1]))
    arrays = (x, y) if weights is None else (x, y, np.asarray(weights))
    return summarize_stream([[array[at : at + rows] for array in arrays] for at in range(0, len(x), rows)])


def _with_progress(batches: Iterable[Any], progress: bool | None) -> Iterator[Any]:
    if progress is False or (progress is None and importlib.util.find_spec("tqdm") is None):
        return iter(batches)
    from tqdm import tqdm

    when = {} if progress else {"disable": None, "delay": 2}
    return iter(tqdm(batches, desc="Summarising", unit=" batches", **when))


def _arrays_of(batch: Any) -> tuple[Any, Any, Any]:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        raise TypeError(f"Each batch must be (x, y) or (x, y, weights), but one is {batch!r:.80}.")
    x, y, weights = map(as_array, ("x", "y", "weights"), (*batch, None))
    checked(shapes_only(Problem(x, y, weights)))
    return x, y, weights


def staged(x: Any, y: Any, weights: Any, usual_length: int) -> tuple[Any, ...]:
    """The batch in buffers of our own, padded with rows of weight zero to one of a few lengths."""
    d = x.shape[-2]
    is_sharded = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and len(x.devices()) > 1
    if d == usual_length or x.ndim > 2 or is_sharded or isinstance(x, jax.core.Tracer):
        return tuple(host_copy(a, len(a)) if isinstance(a, np.ndarray) else a for a in (x, y, weights))
    length = max(1024, 1 << (d - 1).bit_length())
    # Padding on the device would itself compile for every length.
    return tuple(host_copy(np.asarray(a), length) for a in (x, y, np.ones(d, bool) if weights is None else weights))
