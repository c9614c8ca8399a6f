"""Which answers count as accurate, and whom jaxmlr is compared with."""

from collections.abc import Sequence

import numpy as np

from benchmarks.case import Target
from benchmarks.data import Spec
from benchmarks.measure import Row


def tolerance(spec: Spec) -> float:
    """The largest relative error that is accurate: 10 ε κ, with κ taken as at least 100.

    A backward-stable solver errs by about ε κ or less. The bar does not depend on how jaxmlr did.
    """
    return 10 * float(np.finfo(spec.precision).eps) * max(spec.condition, 100)


def judged(row: Row, spec: Spec) -> Row:
    return row | {"accurate": row.get("error") is not None and row["error"] <= tolerance(spec)}


def compare(rows: Sequence[Row], target: Target) -> Row:
    """The ratio to the fastest accurate rival, or, if none is accurate, to the fastest that ran."""
    ours, *others = rows

    def is_rival(row: Row) -> bool:
        return row["name"].startswith(target.against) if target.against else row["role"] == "peer"

    rivals = [row for row in others if "seconds" in row and is_rival(row)]
    rival = min(rivals, key=lambda row: (not row["accurate"], row["seconds"]), default=None)
    ratio = rival["seconds"] / ours["seconds"] if rival and "seconds" in ours else None
    return {"rival": rival and rival["name"], "ratio": ratio, "target": target.least}
