"""Memory follows the data, and a process may fit any number of shapes."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmlr

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def measure(job):
    """What a function of memory_worker.py returns, in a process of its own."""
    command = [sys.executable, "-m", "tests.memory_worker", job]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


@linux
@pytest.mark.slow
@pytest.mark.xdist_group("many shapes")
def test_any_number_of_shapes_takes_a_bounded_number_of_mappings():
    counts = measure("many_shapes")
    assert len(counts) == 160, f"{counts[-1]} mappings after {len(counts)} shapes"
    assert max(counts[80:]) <= 1.1 * max(counts[:80])  # peaks, since programs may be dropped in bulk


@linux
@pytest.mark.slow
def test_twenty_thousand_small_folds():
    measured = measure("many_folds")
    assert measured["gained_bytes"] < 1e9  # the data is 1 MB, and compiling takes a few hundred
    np.testing.assert_allclose(measured["fold_errors"], measured["refitted"], rtol=1e-4)


def planned_bytes(function, *shapes):
    """The bytes of the arguments, and all the others that the program will take."""
    arrays = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    plan = jax.jit(function).lower(*arrays).compile().memory_analysis()
    return plan.argument_size_in_bytes, plan.temp_size_in_bytes + plan.output_size_in_bytes


def test_descent_with_weights_for_each_output_does_not_copy_x_for_each():
    def descend(x, y, weights):
        return jaxmlr.fit_descent(x, y, fit_intercept=True, weights=weights)

    data, more = planned_bytes(descend, (20_000, 50), (20_000, 600), (20_000, 600))
    assert 0 < more < 4 * data


def test_a_million_small_descents_return_a_short_history():
    x, y = (jax.ShapeDtypeStruct((1_000_000, 12, k), np.float32) for k in (3, 1))
    assert jax.eval_shape(jaxmlr.fit_descent, x, y).history.size < 2 * (x.size + y.size)
