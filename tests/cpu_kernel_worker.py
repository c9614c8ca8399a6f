"""Checks of the CPU's kernels that need a process of their own, since they fork or may crash. Each prints "done"."""

import ctypes
import itertools
import mmap
import multiprocessing
import sys
from unittest import mock

import jax
import numpy as np

import jaxmlr
from jaxmlr._backends.cpu import layout, native, processor
from jaxmlr._backends.cpu.elimination import EliminationKernel
from jaxmlr._backends.cpu.panel import Form
from jaxmlr._backends.cpu.slopes import SlopesKernel
from jaxmlr._backends.cpu.sums import SumsKernel


def guarded(values, at_end, order="C"):
    """A copy that touches a page which may be neither read nor written."""
    pages = -(-values.nbytes // mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    for page in (0, pages + 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + at_end * (pages * mmap.PAGESIZE - values.nbytes)
    copy = memory[start : start + values.nbytes].view(values.dtype).reshape(values.shape, order=order)
    copy[...] = values
    return copy


def call_as_xla_does(name, operands, results):
    buffers = [np.array([0, 0, 0, array.ctypes.data]) for array in (*operands, *results)]
    addresses, frame = np.array([buffer.ctypes.data for buffer in buffers]), np.zeros(16, np.int64)
    frame[9], frame[14] = addresses.ctypes.data, addresses[len(operands) :].ctypes.data
    ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(native._engine().get_function_address(name))(frame.ctypes.data)


def guard_pages():
    """Every operand, result and scratch buffer lies against a guard, at one end and then at the other."""
    here, random = processor.current(), np.random.default_rng(0)
    targets = [here, *[here._replace(name="haswell", features="", lanes=4, height=4)] * ("+avx2" in here.features)]
    cases = [(1, 1, 1, "f4", "C"), (67, 3, 5, "f2", "C"), (130, 13, 9, "f4", "F"), (201, 43, 31, "f8", "C")]
    for target, (d, n, m, dtype, order), at_end in itertools.product(targets, cases, (False, True)):
        arrays = [guarded(random.uniform(1, 2, s).astype(dtype), at_end, order) for s in ((d, n), (d, m), d)]
        forms, places = zip(*map(layout.locate, arrays), strict=True)
        x, y, weights = (array.astype(float) for array in arrays)
        sums, slopes = SumsKernel(form := Form(*forms, 64, target)), SlopesKernel(form)
        model = np.pad(np.ones((1, slopes.shape[1])), ((n + 1, 0), (0, 0)))  # so that r is y
        for kernel, own in [
            (sums, []),
            *((slopes, [model, np.full(slopes.half, 1.5 * 2**20), np.array([k])]) for k in (0, 1)),
        ]:
            table, origin = layout.table(layout.Schedule(3, 3, 1, d), *places), np.zeros(n + m)
            operands = [guarded(array, at_end) for array in (table, *[origin] * 4, *own)]
            shapes = kernel.shape, (3, native.scratch_per_thread(kernel))
            result, scratch = (guarded(np.full(shape, np.nan), at_end) for shape in shapes)
            call_as_xla_does(native.target(kernel, len(operands) - 1), operands, (result, scratch))
            got = result[:n, :m] + result[slopes.half :][:n, :m] if own else result[:n, n : n + m]
            np.testing.assert_allclose(got, x.T * weights @ y, rtol=1e-13)

        kernel, gram = EliminationKernel(n, target), x.T @ x + np.eye(n)
        table = layout.table(layout.Schedule(1, 1, 1, n), layout.Place(0, 0, 8 * n, 0))
        shapes = kernel.shape, (1, native.scratch_per_thread(kernel))
        result, scratch = (guarded(np.full(shape, np.nan), at_end) for shape in shapes)
        call_as_xla_does(native.target(kernel, 1), [guarded(a, at_end) for a in (table, gram)], (result, scratch))
        np.testing.assert_allclose(result @ gram @ result.T, np.eye(n), atol=1e-11)


def fit_a_plane():
    x = np.random.default_rng(0).standard_normal((200_000, 5), np.float32)
    np.testing.assert_allclose(jaxmlr.fit(x, x.sum(1)).coef, 1, rtol=1e-6)


def forked_child():
    """The child inherits machine code from a parent that has run it on threads. XLA itself must start in the child."""
    guard_pages()
    for job in (guard_pages, fit_a_plane):
        child = multiprocessing.get_context("fork").Process(target=job)
        child.start()
        child.join(120)
        assert child.exitcode == 0


def without_llvmlite():
    with mock.patch.dict(sys.modules, llvmlite=None):
        processor.current.cache_clear()
        assert processor.current() is None
        fit_a_plane()


def kept_between_runs():
    """Prints whether the program came from the directory that the environment names."""
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
    fit_a_plane()
    print(any(hits))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
