"""The hardware and software that a run was made on."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

_PACKAGES = re.compile(r"jax.*|triton|numpy|scipy|scikit-learn|torch|cupy.*|lineax|optax|statsmodels|himalaya")
_SETTINGS = ("OPENBLAS_", "OMP_", "MKL_", "XLA_", "JAX_")


def describe() -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "device": jax.devices()[0].device_kind,
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in sorted(filter(_PACKAGES.fullmatch, installed))},
        "settings": {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)},
    }
