"""Jobs whose memory is measured in a process of their own. Each prints its measurements as JSON."""

import json
import resource
import sys
from pathlib import Path

import numpy as np

import jaxmlr
from jaxmlr.sklearn import LinearRegression

MOST_MAPPINGS = 50_000  # Linux aborts a process at 65,530 by default


def many_shapes():
    random, counts = np.random.default_rng(0), []
    for k in range(160):
        x = random.normal(size=(30 + k, 1 + k % 16))
        y = x @ random.normal(size=(x.shape[1], 1 + k // 16))
        np.testing.assert_allclose(LinearRegression().fit(x, y).predict(x), y, atol=1e-12)
        counts.append(len(Path("/proc/self/maps").read_text().splitlines()))
        if counts[-1] > MOST_MAPPINGS:
            break
    return counts


def many_folds():
    random, labels = np.random.default_rng(0), np.arange(60_000) % 20_000
    x = random.standard_normal((60_000, 3), np.float32)
    y = x.sum(1) + random.standard_normal(60_000, np.float32)
    jaxmlr.fit_ridge_cv(x, y, [10.0], folds=2).coef.block_until_ready()
    # Fail with a MemoryError, well before the machine has none left.
    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + (3 << 30),) * 2)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fold_errors = np.asarray(jaxmlr.fit_ridge_cv(x, y, [10.0], folds=labels).fold_errors)
    gained = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)

    def refit(fold):
        u, v, held = x.astype(float), y.astype(float), labels == fold
        coef = np.linalg.solve(u[~held].T @ u[~held] + 10 * np.eye(3), u[~held].T @ v[~held])
        return ((u[held] @ coef - v[held]) ** 2).sum()

    some = [0, 7777, 19_999]
    return {"gained_bytes": gained, "fold_errors": fold_errors[some, 0].tolist(), "refitted": list(map(refit, some))}


if __name__ == "__main__":
    print(json.dumps({"many_shapes": many_shapes, "many_folds": many_folds}[sys.argv[1]]()))
