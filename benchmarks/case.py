"""What a benchmark is made of."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from benchmarks.data import Data, Spec
from benchmarks.libraries import Library


class Contender(NamedTuple):
    """One way to do a job.

    Attributes:
        run: the timed work, from x, y and weights in the library's own arrays.
        answer: picks from what `run` returned the array to compare with the reference; None if it has other data.
        role: a "baseline" is shown, but enters a ratio only where a target names it.
        needs: a module that must be installed, besides the library. It is imported before the timing.
        outputs: if set, only this many outputs are fitted, and the time is scaled up to all of them.
        arguments: untimed preparation, from the NumPy data to the arguments of `run`.
        note: a remark on what `run` returned.
    """

    name: str
    library: Library
    run: Callable[..., Any]
    answer: Callable[[Any], Any] | None = lambda result: result
    role: Literal["ours", "peer", "baseline"] = "peer"
    needs: str = "numpy"
    outputs: int | None = None
    arguments: Callable[[Data], Sequence[Any]] = tuple
    note: Callable[[Any], str] = lambda result: ""


class Job(NamedTuple):
    """The right answer, computed from float64 data, and the contenders, jaxmlr first."""

    reference: Callable[[Spec, Data], np.ndarray]
    contenders: Sequence[Contender]

    def beside(self, *others: Contender) -> "Job":
        return self._replace(contenders=[*self.contenders, *others])


class Target(NamedTuple):
    """The least speed-up over the contenders whose names start with `against`, or else over all the peers."""

    least: float | None = None
    against: str | None = None


class Case(NamedTuple):
    name: str
    spec: Spec
    job: Callable[[Spec], Job]
    targets: Sequence[Target] = (Target(),)

    @property
    def title(self) -> str:
        return f"{self.name} {self.spec}"

    def scaled(self, factor: float) -> "Case":
        return self._replace(spec=self.spec.scaled(factor))


class Probe(NamedTuple):
    """A measurement other than a time. `run` takes the scale and returns named facts."""

    title: str
    run: Callable[[float], dict[str, Any]]
    scale: float = 1.0

    def scaled(self, factor: float) -> "Probe":
        return self._replace(scale=factor)
