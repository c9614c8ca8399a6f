"""Whole scripts, from the start of Python to the answer, with only the import of the estimators changed."""

import functools
import importlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

_MODULES = ("jaxmlr.sklearn", "sklearn.linear_model")
_RUNS = 3


def _data(d: int, n: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    x = random.standard_normal((d, n))
    return x, x @ random.standard_normal(n) + random.standard_normal(d)


def one_fit(models: ModuleType, d: int = 500, n: int = 10) -> float:
    x, y = _data(d, n)
    return models.LinearRegression().fit(x, y).score(x, y)


def cross_validation(models: ModuleType) -> float:
    from sklearn.model_selection import cross_val_score

    return cross_val_score(models.LinearRegression(), *_data(503, 10), cv=10).mean()


def grid_search(models: ModuleType) -> float:
    from sklearn.model_selection import GridSearchCV

    return GridSearchCV(models.Ridge(), {"alpha": np.logspace(-3, 3, 20)}).fit(*_data(503, 10)).best_score_


def many_lengths(models: ModuleType) -> float:
    return np.mean([one_fit(models, d) for d in range(50, 650, 3)])


def ridge_selection(models: ModuleType) -> float:
    x, y = _data(500, 10)
    return models.RidgeCV(np.logspace(-3, 3, 20)).fit(x, y).score(x, y)


def large_fit(models: ModuleType) -> float:
    return one_fit(models, 2_000_000, 50)


SCRIPTS = (one_fit, cross_validation, grid_search, many_lengths, ridge_selection, large_fit)


def timings() -> Iterator[tuple[str, Callable[[float], dict[str, float]]]]:
    """A title and a measurement for each script. Their sizes do not scale."""
    for script in SCRIPTS:
        yield f"Script: {script.__name__.replace('_', ' ')}", functools.partial(_time, script.__name__)


def _time(name: str, scale: float) -> dict[str, float]:
    def run(module: str) -> tuple[float, float]:
        command, start = [sys.executable, "-m", "benchmarks.scripts", name, module], time.perf_counter()
        answer = subprocess.check_output(command, cwd=Path(__file__).parents[1])
        return time.perf_counter() - start, float(answer)

    runs = [[run(module) for module in _MODULES] for _ in range(_RUNS)]
    ours, theirs = (statistics.median(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
    (_, answer), (_, expected) = runs[0]
    return {
        "seconds": round(ours, 2),
        "scikit-learn's": round(theirs, 2),
        "times as long": round(ours / theirs, 2),
        "difference in the score": float(f"{abs(answer - expected):.1g}"),
    }


if __name__ == "__main__":
    print(globals()[sys.argv[1]](importlib.import_module(sys.argv[2])))
