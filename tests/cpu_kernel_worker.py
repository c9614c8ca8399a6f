"""Checks of the CPU's kernels that need a process of their own, since they fork or may crash. Each prints "done"."""

import ctypes
import functools
import itertools
import mmap
import multiprocessing
import sys
import threading
from unittest import mock

import jax
import numpy as np

import jaxmlr
from jaxmlr._backends import plan
from jaxmlr._backends.cpu import layout, native, processor
from jaxmlr._backends.cpu.elimination import EliminationKernel
from jaxmlr._backends.cpu.narrow_sums import NarrowSumsKernel
from jaxmlr._backends.cpu.panel import Form
from jaxmlr._backends.cpu.slopes import SlopesKernel
from jaxmlr._backends.cpu.sums import SumsKernel
from jaxmlr._backends.cpu.triangle import TriangleKernel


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


FUNCTION = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)


def call_as_xla_does(name, operands, results):
    """With a pool that refuses one task, runs one at once, and leaves the others until the call is over."""
    threads, errors = [], []

    @FUNCTION
    def schedule(request):
        task, team = (ctypes.c_int64 * 5).from_address(request)[3:]
        threads.append(threading.Thread(target=FUNCTION(task), args=[team]))
        if len(threads) == 2:
            threads[-1].start()
        return 404 if len(threads) == 1 else None

    destroy = FUNCTION(lambda complaint: errors.append((ctypes.c_int64 * 3).from_address(complaint)[2]))
    api = np.zeros(18, np.int64)
    api[8], api[17] = (ctypes.cast(function, ctypes.c_void_p).value for function in (destroy, schedule))
    buffers = [np.array([0, 0, 0, array.ctypes.data]) for array in (*operands, *results)]
    addresses, frame = np.array([buffer.ctypes.data for buffer in buffers]), np.zeros(16, np.int64)
    frame[2], frame[9], frame[14] = api.ctypes.data, addresses.ctypes.data, addresses[len(operands) :].ctypes.data
    FUNCTION(native._engine().get_function_address(name))(frame.ctypes.data)
    for late in threads[2:]:
        late.start()
    for thread in threads[1:]:
        thread.join()
    assert errors == [404] * bool(threads)


def run_guarded(kernel, schedule, places, operands, at_end):
    operands = [guarded(array, at_end) for array in (layout.table(schedule, *places), *operands)]
    shapes = kernel.shape, (schedule.threads, native.scratch_per_thread(kernel))
    result, scratch = (guarded(np.full(shape, np.nan), at_end) for shape in shapes)
    call_as_xla_does(native.target(kernel, len(operands) - 1), operands, (result, scratch))
    return result


def guard_pages():
    """Every operand, result and scratch buffer lies against a guard, at one end and then at the other."""
    here, random = processor.current(), np.random.default_rng(0)
    targets = [here, *[here._replace(name="haswell", features="", lanes=4, height=4)] * ("+avx2" in here.features)]
    cases = [(1, 1, 1, "f4", "C"), (67, 3, 5, "f2", "C"), (130, 13, 9, "f4", "F"), (301, 53, 31, "f8", "C")]
    for target, (d, n, m, dtype, order), at_end in itertools.product(targets, cases, (False, True)):
        arrays = [guarded(random.uniform(1, 2, s).astype(dtype), at_end, order) for s in ((d, n), (d, m), d)]
        forms, places = zip(*map(layout.locate, arrays), strict=True)
        x, y, weights = (array.astype(float) for array in arrays)
        form, want, usual = Form(*forms, 64, target), x.T * weights @ y, [np.zeros(n + m)] * 4
        run = functools.partial(run_guarded, schedule=layout.Schedule(4, 4, 1, d), places=places, at_end=at_end)

        for sums in (SumsKernel(form, True), SumsKernel(form, True, False), NarrowSumsKernel(form, True)):
            got = run(sums, operands=usual)[:n, n - sums.first_column :][:, :m]
            np.testing.assert_allclose(got, want, rtol=1e-13)
        with mock.patch.object(plan, "outgrows_cache", lambda n, m: True):
            got = run(SumsKernel(form._replace(depth=1024), False), operands=usual)
            np.testing.assert_allclose(got[:n, : n + m], x.T * weights @ np.c_[x, y], rtol=1e-13)
        lines = run(TriangleKernel(form, True, n + 1), operands=usual)[:, 1 : 1 + n + m]
        np.testing.assert_allclose(lines[:, :n].T @ lines[:, n:], want, rtol=1e-13)

        single = form._replace(processor=target._replace(lanes=2 * target.lanes), working=np.dtype("f4"))
        for slopes, is_exact in ((SlopesKernel(form), 0), (SlopesKernel(form), 1), (SlopesKernel(single), 0)):
            working = slopes.form.working
            model = np.pad(np.ones((1, slopes.shape[1]), working), ((n + 1, 0), (0, 0)))  # so that r is y
            sums = run(
                slopes, operands=[*usual, model, np.full(slopes.half, 1.5 * 2**20, working), np.array([is_exact])]
            )
            np.testing.assert_allclose(sums[:n, :m] + sums[slopes.half :][:n, :m], want, 400 * np.finfo(working).eps)

        gram, alone = x.T @ x + np.eye(n), layout.Schedule(1, 1, 1, n)
        root = run_guarded(EliminationKernel(n, target), alone, [layout.Place(0, 0, 8 * n, 0)], [gram], at_end)
        np.testing.assert_allclose(root @ gram @ root.T, np.eye(n), atol=1e-11)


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
