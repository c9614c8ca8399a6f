"""Which NVIDIA card is present, and whether the kernels can run on it."""

import functools
import importlib.metadata
import re
from typing import NamedTuple

import jax

_OLDEST_RELEASES = {"jax-triton": (0, 4, 1), "triton": (3, 9)}


class Card(NamedTuple):
    """An NVIDIA card.

    Attributes:
        capability: its compute capability times ten, so 90 for an H100.
        has_kernels: whether the Triton kernels can be built for it here.
    """

    capability: int
    has_kernels: bool

    @property
    def has_fast_float64(self) -> bool:
        """Whether float64 runs about as fast as float32, and not 32 to 64 times slower."""
        return self.capability in (70, 80, 90, 100)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one program may use."""
        return 1024 * {80: 163, 90: 227, 100: 227}.get(self.capability, 99)


@functools.cache
def current() -> Card:
    """The card to compile for.

    A kernel is built for one kind of card. With none in sight, or several kinds, the answer keeps to
    plain XLA, which runs on them all.
    """
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return Card(90, has_kernels=False)
    capability, *others = sorted({round(10 * float(device.compute_capability)) for device in devices})
    return Card(capability, has_kernels=capability >= 80 and not others and _triton_is_installed())


def _triton_is_installed() -> bool:
    try:
        return all(_release(name) >= oldest for name, oldest in _OLDEST_RELEASES.items())
    except importlib.metadata.PackageNotFoundError:
        return False


def _release(name: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", importlib.metadata.version(name))[:3])
