"""Samples that reach the device a batch at a time."""

import collections
import operator
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import numpy as np

from jaxmlr._backends import plan
from jaxmlr._inputs.arrays import device_dtype
from jaxmlr._inputs.problem import Data, Problem
from jaxmlr._jax.dtypes import is_complex
from jaxmlr._jax.programs import aligned_copy, program
from jaxmlr._jax.unstable import Tracer
from jaxmlr._moments.moments import Moments
from jaxmlr._solve.options import Settings
from jaxmlr._transforms.stowed import measure_stowed, merge_stowed

T = TypeVar("T")

_measure, _merge = program(measure_stowed), program(merge_stowed)


def add_up(batches: Iterable[Data], measure: Callable[[Problem, Data], T], add: Callable[[T, T], T]) -> T:
    """The sum of `measure` over the batches. The next is fetched while the device works on the last."""
    totals: collections.deque[T] = collections.deque(maxlen=plan.BATCHES_IN_FLIGHT)
    usual_length = 0
    for data in batches:
        data.check()
        usual_length = usual_length or data.x.shape[-2]
        problem = staged(data, usual_length)
        if len(totals) == totals.maxlen:
            jax.block_until_ready(totals[0])
        part = measure(problem, data)
        totals.append(add(totals[-1], part) if totals else part)
    if not totals:
        raise ValueError("batches is empty; summarize_stream needs at least one (x, y) to know the shapes.")
    return totals[-1]


def staged(data: Data, usual_length: int | None) -> Problem:
    """The batch in buffers of our own, so that nobody need wait. An odd length is padded with weights of zero."""
    (x, y, weights, *_), d, length = data, data.x.shape[-2], None
    is_traced = any(isinstance(array, Tracer) for array in (x, y, weights))
    if not (d == usual_length or x.ndim > 2 or is_traced or (isinstance(x, jax.Array) and len(x.devices()) > 1)):
        # Padding on the device would itself compile for every length.
        x, y, weights = (np.asarray(array) for array in (x, y, np.ones(d, bool) if weights is None else weights))
        length = plan.padded_length(d)

    def on_host(change: Callable[[np.ndarray], object], tree: T) -> T:
        return jax.tree.map(lambda leaf: change(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)

    copies = on_host(lambda array: aligned_copy(array, device_dtype(array.dtype), length), (x, y, weights))
    return on_host(jax.device_put, Data(*copies).problem())


def in_a_usual_length(data: Data) -> Problem:
    """The Problem of an eager call on the host. If small it is padded, so that few lengths compile."""
    return staged(data, None) if plan.is_worth_padding(data.x.size + data.y.size, len(data.x)) else data.problem()


def should_stream(data: Data, *options: object) -> bool:
    """Whether these are host arrays that should go to the device in batches, and can."""
    x, y, weights, *_ = data
    if not (isinstance(x, np.ndarray) and isinstance(y, np.ndarray)) or x.nbytes + y.nbytes <= plan.MAPPED_BYTES:
        return False
    is_one_tall_problem = x.ndim == 2 and len(x) > x.shape[1] and (weights is None or weights.ndim < 2)
    if not is_one_tall_problem or is_complex(x.dtype) or is_complex(y.dtype):
        return False
    is_too_large = isinstance(x, np.memmap) or isinstance(y, np.memmap) or x.nbytes + y.nbytes > plan.device_budget()
    return is_too_large and not any(isinstance(value, Tracer) for value in (weights, *options))


def measure_in_batches(data: Data, settings: Settings) -> Moments:
    """The stowed moments of host arrays."""
    (d, n), arrays = data.x.shape, jax.tree.map(np.asarray, data[:3])
    size = plan.samples_per_batch(data.x[0].nbytes + data.y[0].nbytes, n)
    batches = (Data(*jax.tree.map(operator.itemgetter(slice(at, at + size)), arrays)) for at in range(0, d, size))
    return add_up(batches, lambda problem, _: _measure(problem, settings=settings), _merge)
