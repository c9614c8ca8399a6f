"""Seeded problems of a chosen shape and conditioning."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

_NOISE = 0.01


@dataclasses.dataclass(frozen=True)
class Spec:
    """A problem with d samples, n inputs and m outputs."""

    d: int
    n: int
    m: int
    batch: int = 0  # independent problems on a leading axis
    condition: float = 100.0
    intercept: bool = False
    weighted: bool = False
    missing: float = 0.0  # the share of y that is NaN
    singular: float = 0.0  # the share of problems whose last column repeats the first
    dtype: str = "float32"
    precision: str = "float32"  # that of the answer
    host: bool = False  # whether every contender starts from NumPy arrays

    def __str__(self) -> str:
        traits = {
            f"NumPy {self.dtype}": self.host,
            self.dtype: not self.host and self.dtype != "float32",
            f"condition {self.condition:g}": self.condition != 100,
            "intercept": self.intercept,
            "weights": self.weighted,
            f"{self.missing:.0%} missing": self.missing,
            "rank deficient" if self.singular == 1 else f"{self.singular:.1%} singular": self.singular,
        }
        shape = f"{f'{self.batch} × ' if self.batch else ''}({self.d}, {self.n}, {self.m})"
        return ", ".join([shape, *(name for name, present in traits.items() if present)])

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def in_float64(self) -> Self:
        return self.but(dtype="float64", precision="float64")

    def scaled(self, factor: float) -> Self:
        """A problem of the same kind, tall or wide, with its long axis `factor` times as long."""
        if factor == 1:
            return self
        if self.batch:
            return self.but(batch=max(2, int(self.batch * factor)))
        short, m = (max(min(size, 2), int(size * factor**0.5)) for size in (min(self.d, self.n), self.m))
        long = max(4 * short, 20, int(max(self.d, self.n) * factor))
        return self.but(d=max(short, 10), n=long, m=m) if self.is_wide else self.but(d=long, n=short, m=m)

    @property
    def is_wide(self) -> bool:
        return self.n > self.d

    @property
    def is_deficient(self) -> bool:
        return bool(self.singular) or (self.is_wide and self.intercept)

    @property
    def cutoff(self) -> float:
        """A relative singular value well below every true one. Peers are told it, as their defaults can fail."""
        return 0.01 / self.condition


class Data(NamedTuple):
    x: Any
    y: Any
    weights: Any = None


def generate(spec: Spec) -> Data:
    """Gaussian samples, mixed by a rotation so that scaling the columns cannot cure the conditioning."""
    rng = np.random.default_rng(0)
    lead = (spec.batch,) if spec.batch else ()

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, dtype=spec.dtype)

    short, long = sorted((spec.d, spec.n))
    mixing = (
        np.geomspace(1, 1 / spec.condition, short, dtype=spec.dtype)[:, None] * np.linalg.qr(normal(short, short)).Q
    )
    x = (normal(max(spec.batch, 1) * long, short) @ mixing).reshape(*lead, long, short)
    x = np.ascontiguousarray(x.mT) if spec.is_wide else x
    if spec.singular:
        members = x.reshape(-1, spec.d, spec.n)[:: round(1 / spec.singular)]
        members[..., -1] = members[..., 0]
    y = x @ normal(spec.n, spec.m)
    y += _NOISE * normal(*y.shape)
    if spec.intercept:
        x += 1
    if spec.missing:
        y[rng.random(y.shape) < spec.missing] = np.nan
        return Data(x, y, ~np.isnan(y))
    return Data(x, y, rng.uniform(0.5, 2, x.shape[:-1]).astype(spec.dtype) if spec.weighted else None)


def widened(data: Data) -> Data:
    return Data(*(None if array is None else np.asarray(array, np.float64) for array in data))


def whitened(spec: Spec, x: Any, y: Any, weights: Any) -> tuple[Any, Any]:
    """Centre and weight the arrays of any library, so that a plain solver can do the whole job."""

    def whiten(a: Any) -> Any:
        if weights is None:
            return a - a.mean(-2)[..., None, :] if spec.intercept else a
        if spec.intercept:
            a = a - (weights / weights.sum(-1)[..., None])[..., None, :] @ a
        return a * weights[..., None] ** 0.5

    return whiten(x), whiten(y)
