"""Stand-ins for other processors, and for none that the CPU's kernels can run on."""

import contextlib
from unittest import mock

import jax
import pytest

from jaxmlr._backends import plan
from jaxmlr._backends.cpu import processor


def this_processor():
    return processor.current() or pytest.skip("needs llvmlite, and AVX2 or NEON")


def with_avx2_alone():
    if "+avx2" not in this_processor().features:
        pytest.skip("needs AVX2")
    return this_processor()._replace(name="haswell", features="", lanes=4, height=4)


@contextlib.contextmanager
def pretend_processor(target):
    """Run the kernels for `target` on problems of any size; with None, run as if llvmlite were missing."""
    jax.clear_caches()
    with (
        mock.patch.object(processor, "current", lambda: target),
        mock.patch.object(plan, "FEWEST_CPU_KERNEL_ELEMENTS", 0),
    ):
        yield
    jax.clear_caches()
