"""Problems as users make them, in the shape and type that a way asks for."""

import itertools
import os
from typing import NamedTuple

import numpy as np

from laws.ways import OUTPUTS


class Problem(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    fit_intercept: bool
    weights: np.ndarray | None = None
    ridge: float | None = None


def unit_polynomial(t, k, random):
    return (t if random.random() < 0.5 else 2 * t - 1)[:, None] ** np.arange(1, k + 1)


def raw_polynomial(t, k, random):
    return (100 * t[:, None]) ** np.arange(1, min(k, 12) + 1)  # higher powers would near the end of float32


def powers_of_the_year(t, k, random):
    return (1990 + 30 * t[:, None]) ** np.arange(1, 2 + k % 7)


def radial_bumps(t, k, random):
    return np.exp(-0.5 * ((t[:, None] - np.linspace(0, 1, k)) * k / random.uniform(0.5, 8)) ** 2)


def lags(t, k, random):
    steps = np.arange(len(t))[:, None] - np.arange(k)
    periods, phases = len(t) * random.uniform(0.1, 2, (2, 8))
    return np.sin(2 * np.pi * (steps[..., None] + phases) / periods).sum(-1)


def random_features(t, k, random):
    inputs = np.c_[t, random.random(len(t))][:, : random.integers(1, 3)]
    angles = inputs @ random.normal(0, 10 ** random.uniform(-0.5, 1), (inputs.shape[1], k)) + random.normal(size=k)
    return np.tanh(angles) if random.random() < 0.5 else np.cos(angles)


def dummies(t, k, random):
    """Levels of uneven frequency. Without a dropped level they add up to the intercept."""
    return np.eye(k + 1)[((k + random.integers(2)) * t**2).astype(int), :k]


def correlated(t, k, random):
    """Any condition number from 1 to past 1/ε of float64."""
    spectrum = np.geomspace(1, 10 ** -random.uniform(0, 18), k)
    return random.normal(size=(len(t), k)) * spectrum @ np.linalg.qr(random.normal(size=(k, k)))[0]


RAW = (raw_polynomial, powers_of_the_year)
FAMILIES = (*RAW, unit_polynomial, radial_bumps, lags, random_features, dummies, correlated)
TWISTS = (None, "offsets", "outliers", "units")
# Each set of options compiles a program, so there are few.
OPTIONS = ("plain", "intercept", "weights", "weights and ridge")

seeds = range(2**32)


def _finished(way, x, y, options, weights, ridge):
    x, y, weights = (a.astype(way.dtype) for a in (x, y, weights))
    if "weights" not in options:
        return Problem(x, y, options == "intercept")
    return Problem(x, y, True, weights, float(np.float32(ridge)) if "ridge" in options and way.has("ridge") else 0.0)


class Recipe(NamedTuple):
    """An everyday problem, of any condition number."""

    family: str
    twist: str | None
    options: str
    seed: int

    def make(self, way):
        (d, n), random = way.shape, np.random.default_rng([self.seed, len(self.family), len(self.options)])
        family = next(family for family in FAMILIES if family.__name__ == self.family)
        t = np.sort(random.random(d))
        x = family(t, min(n, random.integers(2, n + n // 4)), random)
        # The other columns are unrelated inputs. Zeros would keep every problem off the routes for full rank.
        x = np.c_[x, random.normal(size=(d, n - x.shape[1]))]
        if self.twist == "offsets" and family not in RAW:
            x += 10 ** random.uniform(0, 4, n) * (random.random(n) < 0.5)
        if self.twist == "outliers":
            x[random.integers(d, size=3), random.integers(n, size=3)] *= 10 ** random.uniform(1, 5, 3)
        if self.twist == "units" and family not in RAW:
            x *= 10 ** random.uniform(-6, 6, n)
        x = x.astype(way.dtype).astype(float)

        # A noisy curve, a noisy step on a pedestal, and an output that the inputs explain almost or wholly.
        noise = random.normal(size=(d, OUTPUTS)) * [0.1, 0.1, random.choice([0, 1e-6, 1e-3])]
        explained = x @ (random.normal(size=n) / np.maximum(np.abs(x).max(0), 1e-6))
        y = np.c_[np.sin(7 * t), 10 ** random.uniform(0, 3) + (t > 0.6), explained] + noise
        weights = 10 ** (random.uniform(0, 3) * random.uniform(-1, 1, d)) * (random.random(d) > 0.1)
        return _finished(way, x, y, self.options, weights, 10 ** random.uniform(-14, 2))


recipes = [
    Recipe(family.__name__, twist, options, 1000 * k + at)
    for k in range(8)
    for at, (family, twist, options) in enumerate(itertools.product(FAMILIES, TWISTS, OPTIONS))
]


def tame(way, seed, options):
    """A problem so well conditioned that every field is determined to a few roundings."""
    (d, n), random = way.shape, np.random.default_rng(seed)
    x = random.normal(size=(d, n)) + 0.2 * random.normal(size=n)
    y = x @ random.normal(size=(n, OUTPUTS)) / n**0.5 + random.normal(size=(d, OUTPUTS)) + 2
    return _finished(way, x, y, options, random.uniform(0.5, 2, d) * (np.arange(d) % 9 != 4), random.uniform(1, 10))


def tied(way, seed, options):
    """Columns in uneven units that depend on each other exactly, and their rank."""
    (d, n), random = way.shape, np.random.default_rng(seed)
    rank = random.integers(0, min(d, n) // 2)
    mix = np.c_[np.eye(rank), random.integers(-1, 2, (rank, n - rank))]
    x = random.integers(-9, 10, (d, rank)) @ mix * 2.0 ** random.integers(-2, 3, n)
    return tame(way, seed, options)._replace(x=x.astype(way.dtype)), rank


def for_all(examples, **choices):
    """Make a test of `law(way, **drawn)`, with each argument drawn from its sequence of choices.

    Hypothesis would mix in constants from whichever modules are loaded, so its draws differ between workers.
    """

    def decorate(law):
        def test(way):
            random = np.random.default_rng(int(os.environ.get("LAW_SEED", 0)))
            for _ in range(max(4, int(examples * way.effort))):
                drawn = {name: values[random.integers(len(values))] for name, values in choices.items()}
                try:
                    law(way, **drawn)
                except AssertionError as error:
                    error.add_note(f"for {drawn}")
                    raise

        test.__name__, test.__doc__, test.law = law.__name__, law.__doc__, law
        return test

    return decorate
