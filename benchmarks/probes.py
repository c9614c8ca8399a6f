"""Measurements that need a fresh process: peak memory, a memory cap, and simulated devices."""

import functools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxmlr
from benchmarks import reference
from benchmarks.data import Spec, generate, widened
from benchmarks.jobs.fits import BATCH_SAMPLES
from benchmarks.libraries import process_bytes
from benchmarks.measure import relative_error

Facts = dict[str, Any]

_BATCH = Spec(BATCH_SAMPLES, 64, 16)
_MIB = 2**20
_DEVICES = 8
_COLLECTIVE = re.compile(r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(?:-start)?\(")
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")


def peak_memory(scale: float) -> Facts:
    return _in_new_process(_peak_memory, scale)


def capped_file(scale: float) -> Facts:
    return _in_new_process(_capped_file, scale, JAX_PLATFORMS="cpu")


def exchanged_bytes(scale: float) -> Facts:
    return _in_new_process(_exchanged_bytes, scale, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=str(_DEVICES))


def _peak_memory(scale: float) -> Facts:
    """The high-water mark never falls, so any growth with the number of batches shows in the second figure."""
    x, y, _ = generate(_BATCH.scaled(scale))
    facts = {}
    for count in (10, 100):
        jax.block_until_ready(jaxmlr.summarize_stream(((x.copy(), y.copy()) for _ in range(count)), progress=False))
        device = jax.devices()[0].memory_stats()
        meter, peak = ("allocator", device["peak_bytes_in_use"]) if device else ("RSS", process_bytes("VmHWM"))
        facts[f"peak MiB after {count} batches ({meter})"] = peak // _MIB
    return facts


def _capped_file(scale: float) -> Facts:
    """The file repeats one block, so it has that block's solution. The cap is 512 MiB above what JAX starts with."""
    import resource

    data = generate(_BATCH)
    expected = reference.coef(_BATCH, widened(data))
    jax.block_until_ready(jax.numpy.ones(1) + 1)
    cap = process_bytes("VmData") + 512 * _MIB
    repeats = math.ceil(4 * cap * scale / (data.x.nbytes + data.y.nbytes))
    with tempfile.TemporaryDirectory() as folder:
        x, y = (_mapped(Path(folder, name), getattr(data, name), repeats) for name in "xy")
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        error = relative_error(np.asarray(jaxmlr.fit(x, y).coef), expected)
    return {"file MiB": (x.nbytes + y.nbytes) // _MIB, "RLIMIT_DATA MiB": cap // _MIB, "error": float(f"{error:.2g}")}


def _mapped(path: Path, block: np.ndarray, repeats: int) -> np.memmap:
    with path.open("wb") as file:
        for _ in range(repeats):
            block.tofile(file)
    return np.memmap(path, block.dtype, "r", shape=(repeats * len(block), block.shape[1]))


def _exchanged_bytes(scale: float) -> Facts:
    """The sizes of the results of all collectives in the program. That includes branches that do not run."""
    rows = NamedSharding(jax.make_mesh((_DEVICES,), ("samples",)), PartitionSpec("samples"))
    fit = jax.jit(functools.partial(jaxmlr.fit, fit_intercept=True))
    facts = {}
    for batches in (1, 16):
        spec = _BATCH.but(d=_DEVICES * max(1024, int(batches * BATCH_SAMPLES * scale)))
        x, y = (jax.ShapeDtypeStruct((spec.d, width), spec.dtype, sharding=rows) for width in (spec.n, spec.m))
        collectives = _COLLECTIVE.findall(fit.lower(x, y).compile().as_text())
        facts[f"bytes exchanged at {spec}"] = sum(_bytes_in(shapes) for shapes, _ in collectives)
        facts["collectives"] = ", ".join(sorted({kind for _, kind in collectives}))
    return facts


def _bytes_in(shapes: str) -> int:
    arrays = _ARRAY.findall(shapes)
    return sum(int(bits or 8) // 8 * math.prod(map(int, filter(None, axes.split(",")))) for _, bits, axes in arrays)


def _in_new_process(probe: Callable[[float], Facts], scale: float, **settings: str) -> Facts:
    command = [sys.executable, "-m", "benchmarks.probes", probe.__name__, str(scale)]
    done = subprocess.run(
        command, env=os.environ | settings, cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    if done.returncode:
        return {"failure": f"exit status {done.returncode}: {' '.join(done.stderr.split())[-300:]}"}
    return json.loads(done.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](float(sys.argv[2]))))
