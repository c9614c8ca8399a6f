"""Timing one contender, and running one case."""

import gc
import importlib
import importlib.util
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.case import Case, Contender
from benchmarks.data import Data, generate, widened
from benchmarks.libraries import Library

Row = dict[str, Any]

_STEADY_SECONDS = 0.5  # calls repeat until this much time has passed
_SLOW_SECONDS = 2.0  # a peer slower than this is timed once, by its first call
_SLOW_COMPILED_SECONDS = 15.0  # the same for a peer whose first call includes compiling


def measure_case(case: Case, ours_only: bool = False) -> Iterator[Row]:
    """A row for each installed contender. A failure is a row too, so that it cannot end a long run."""
    spec, job = case.spec, case.job(case.spec)
    data = generate(spec)
    reference = job.reference(spec, widened(data))
    for contender in job.contenders:
        modules = (contender.library.module, contender.needs)
        installed = all(importlib.util.find_spec(module.partition(".")[0]) for module in modules)
        if not installed or (ours_only and not contender.name.startswith("jaxmlr")):
            continue
        row = {"name": contender.name, "role": contender.role}
        try:
            for module in modules:
                importlib.import_module(module)
            with warnings.catch_warnings(), jax.enable_x64(spec.precision == "float64" and not spec.host):
                if contender.role != "ours":
                    warnings.simplefilter("ignore")
                row |= _measure(contender, data, reference)
            contender.library.release()
        except Exception as error:
            row["failure"] = f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"
        yield row


def relative_error(answer: np.ndarray, reference: np.ndarray) -> float | None:
    """In the Frobenius norm; None if the answer is not finite."""
    error = np.linalg.norm(answer.reshape(reference.shape) - reference) / np.linalg.norm(reference)
    return float(error) if np.isfinite(error) else None


def _measure(contender: Contender, data: Data, reference: np.ndarray) -> Row:
    library, m = contender.library, data.y.shape[-1]
    outputs = min(contender.outputs or m, m)
    if outputs < m:
        data, reference = data._replace(y=data.y[..., :outputs]), reference[:outputs]
    arguments = library.wait(jax.tree.map(library.place, tuple(contender.arguments(data))))

    def call() -> Any:
        return library.wait(contender.run(*arguments))

    jax.clear_caches()
    gc.collect()
    (first,), scratch, result = _watch(call, library, calls=1, seconds=0)
    check = {"error": relative_error(library.fetch(contender.answer(result)), reference)} if contender.answer else {}
    notes = [contender.note(result), f"timed on {outputs} of {m} outputs and scaled" if outputs < m else ""]
    del result

    times = [first]
    if contender.role == "ours" or first < (_SLOW_COMPILED_SECONDS if library.module == "jax" else _SLOW_SECONDS):
        calls = 3 if contender.role == "ours" or first < _STEADY_SECONDS else 1
        times, scratch, _ = _watch(call, library, calls, _STEADY_SECONDS)
    if library.meter == "XLA":
        compiled = contender.run if hasattr(contender.run, "lower") else jax.jit(contender.run)
        scratch = compiled.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    return {
        "seconds": statistics.median(times) * m / outputs,
        "first_seconds": first * m / outputs,
        "calls": len(times),
        "scratch_bytes": scratch,
        "meter": library.meter,
        **check,
        "note": "; ".join(filter(None, notes)),
    }


def _watch(call: Callable[[], Any], library: Library, calls: int, seconds: float) -> tuple[list[float], Any, Any]:
    """The times of at least so many calls and seconds, the rise in peak memory, and the last result."""
    times: list[float] = []
    before = library.reset_peak()
    deadline = time.perf_counter() + seconds
    while len(times) < calls or time.perf_counter() < deadline:
        result = None  # or the last result would count as scratch
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return times, None if before is None else max(0, library.peak() - before), result
