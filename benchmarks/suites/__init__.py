"""The cases. A suite takes whether the device is a GPU, which decides the shapes and the targets."""

from benchmarks.suites import sweep, targets

SUITES = {
    "fit": targets.fit,
    "derivatives": targets.derivatives,
    "descent": targets.descent,
    "batches": targets.batches,
    "streaming": targets.streaming,
    "ridge": targets.ridge,
    "estimators": targets.estimators,
    "scripts": targets.scripts,
    "sweep": sweep.sweep,
}
