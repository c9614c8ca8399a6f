"""Stand-ins for an NVIDIA card, so that the GPU routes and their kernels run on a CPU."""

import contextlib
import importlib.util
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxmlr._backends import plan as routing
from jaxmlr._backends.cuda import card
from jaxmlr._jax.machine import Machine

HAS_TRITON = all(importlib.util.find_spec(name) for name in ("triton", "jax_triton"))
HAS_GPU = jax.default_backend() == "gpu"

_ONE_AT_A_TIME = threading.Lock()  # the interpreter works by patching `triton.language`
_MARGIN = 256  # bytes on either side of an output, which a kernel must leave alone


@contextlib.contextmanager
def pretend_card(capability=90, *, has_kernels):
    """Choose routes as if this card were present."""
    if has_kernels and not HAS_TRITON:
        pytest.skip("needs triton and jax-triton")
    jax.clear_caches()
    try:
        with mock.patch.object(card, "current", lambda: card.Card(capability, has_kernels)):
            yield
    finally:
        jax.clear_caches()


@contextlib.contextmanager
def interpreted_kernels(capability=90):
    """Run the whole library as if on this card, with its kernels in Triton's interpreter.

    Small problems take the routes of large ones: on 90, tiles up to 128 inputs and digits beyond; on
    89, digits always. Yields a list that gains the name of each kernel as it runs, so wait for results
    before reading it or leaving. Skips the test if Triton is missing.
    """
    ran = []

    def call(plan, inputs):
        def on_host(buffers):
            ran.append(plan.kernel.__name__)
            return _interpret(plan, buffers, dtypes)

        # The callback's thread has x64 off and would round float64, so arrays travel as bytes.
        dtypes = [getattr(array, "dtype", None) for array in (*inputs, *plan.outputs)]
        shapes = jax.eval_shape(lambda outputs: jax.tree.map(_to_bytes, outputs), plan.outputs)
        results = jax.pure_callback(on_host, shapes, jax.tree.map(_to_bytes, inputs))
        return jax.tree.map(lambda raw, out: lax.bitcast_convert_type(raw, out.dtype), results, plan.outputs)

    with (
        pretend_card(capability, has_kernels=True),
        mock.patch("jaxmlr._backends.cuda.launch.call", call),
        mock.patch("jaxmlr._jax.machine.machine_for", lambda *_: Machine("cuda")),
        mock.patch.multiple(routing, _FEWEST_KERNEL_ELEMENTS=0, _FEWEST_DIGIT_SAMPLES=0, _FEWEST_KERNEL_ELIMINATIONS=2),
    ):
        yield ran


def _to_bytes(array):
    return array.astype(jnp.uint8) if array.dtype == bool else lax.bitcast_convert_type(array, jnp.uint8)


class _Pointer:
    """As much of a tensor as the interpreter needs."""

    def __init__(self, buffer, dtype):
        self.buffer, self.dtype = buffer, str(dtype)

    def data_ptr(self):
        return self.buffer.ctypes.data


def _interpret(plan, inputs, dtypes):
    """Run every program of a launch. Outputs start as NaN, or -1, so that a missed store shows."""
    import triton
    from triton.runtime import interpreter

    def as_python(function, *args, **kwargs):
        return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

    padded = jax.tree.map(lambda out: np.full(out.size * out.dtype.itemsize + 2 * _MARGIN, 255, np.uint8), plan.outputs)
    outputs = jax.tree.map(lambda raw, out: raw[_MARGIN:-_MARGIN].reshape(*out.shape, -1), padded, plan.outputs)
    buffers = (*jax.tree.map(np.ascontiguousarray, inputs), *outputs)
    pointers = [None if raw is None else _Pointer(raw, dtype) for raw, dtype in zip(buffers, dtypes, strict=True)]
    with (
        _ONE_AT_A_TIME,
        np.errstate(all="ignore"),
        mock.patch.object(triton.JITFunction, "__call__", as_python),
        # The buffers are on the host already, so there is nothing to copy there and back.
        mock.patch.object(interpreter.GridExecutor, "_init_args_hst", lambda _, *arguments: arguments),
        mock.patch.object(interpreter.GridExecutor, "_restore_args_dev"),
        contextlib.ExitStack() as undo,
    ):
        # Triton's own helpers, such as `tl.sum`, reach the language through `tl.core`.
        undo.callback(interpreter._patch_lang(triton.language.sum.fn).restore)
        interpreter.InterpretedFunction(plan.kernel.fn)[(plan.programs,)](*pointers, **plan.constants)
    for raw in jax.tree.leaves(padded):
        assert (raw[:_MARGIN] == 255).all() and (raw[-_MARGIN:] == 255).all(), "a store out of bounds"
    return outputs
