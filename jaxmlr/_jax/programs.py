"""`jit` for the public functions: under our own arithmetic, in bounded memory, and done with NumPy's buffers."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxmlr._jax.unstable import QUICK_TO_COMPILE, eval_context, get_opaque_trace_state

P = ParamSpec("P")
T = TypeVar("T")

ALIGNMENT = 64  # XLA's CPU client uses such a buffer in place; its own copy is several times slower

# Compiled code keeps memory mappings, and Linux ends a process that asks for more than 65,530 of them. The
# costs are what one trace, and one sealed call within it, usually keep; the limit allows for half as much again.
_MOST_MAPPINGS = 30_000
_MAPPINGS_OF_A_TRACE = 40
MAPPINGS_OF_A_SEALED_CALL = 450


class _Ledger:
    """An estimate of the mappings that our programs hold, and the means to release them."""

    def __init__(self) -> None:
        self.mappings = 0
        self.releases: list[Callable[[], None]] = []

    def release_if_full(self) -> None:
        if self.mappings > _MOST_MAPPINGS:
            self.mappings = 0
            for release in self.releases:
                release()


ledger = _Ledger()

with eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


@contextlib.contextmanager
def own_numerics() -> Iterator[None]:
    """Trace under the library's arithmetic rules, whatever the caller has configured."""
    with (
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def eager_program(function: Callable[P, T]) -> Callable[P, T]:
    """A `program` that no transformation ever encloses. Only such a one can choose how it is compiled."""
    return program(function, QUICK_TO_COMPILE)


def program(function: Callable[P, T], compiler_options: dict[str, int] | None = None) -> Callable[P, T]:
    """Compile `function`, whose keyword-only arguments are static."""

    @functools.wraps(function)
    def trace(*arrays: P.args, **static: P.kwargs) -> T:
        ledger.mappings += _MAPPINGS_OF_A_TRACE
        with own_numerics():
            return function(*arrays, **static)

    static_names = inspect.getfullargspec(function).kwonlyargs
    compiled: Any = jax.jit(trace, static_argnames=static_names, compiler_options=compiler_options)
    ledger.releases.append(compiled.clear_cache)

    @functools.wraps(function)
    def call(*arrays: P.args, **static: P.kwargs) -> T:
        ledger.release_if_full()
        leaves = jax.tree.leaves(arrays)
        if not any(map(_is_borrowed, leaves)):
            return compiled(*arrays, **static)
        # JAX goes on reading a NumPy array after the call. Waiting is cheaper than a copy, but a trace cannot wait.
        if _is_transformed():
            return compiled(*jax.tree.map(lambda a: aligned_copy(a) if _is_borrowed(a) else a, arrays), **static)
        result = compiled(*arrays, **static)
        jax.tree.leaves(result)[-1].block_until_ready()  # a program's results are all ready at once
        return result

    return call


def is_eager_on_host(*values: object) -> bool:
    """Whether a program on these values runs now, on the CPU, and leaves its results where JAX puts any new array."""
    if _is_transformed() or jax.default_backend() != "cpu":
        return False
    arrays = (value for value in values if isinstance(value, jax.Array))
    return not any(array.committed for array in arrays)


def aligned_copy(values: np.ndarray, dtype: np.dtype | None = None, length: int | None = None) -> np.ndarray:
    """A private copy of `values`, with its first axis padded to `length` with zeros."""
    copy = aligned_empty((length or len(values), *values.shape[1:]), values.dtype if dtype is None else dtype)
    copy[: len(values)], copy[len(values) :] = values, 0
    return copy


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def _is_transformed() -> bool:
    return get_opaque_trace_state() != _UNTRANSFORMED


def _is_borrowed(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.ndim > 0
