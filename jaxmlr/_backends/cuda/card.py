"""Which NVIDIA card is present, and whether the kernels can run on it."""

import functools
import warnings
from typing import NamedTuple

import jax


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
    """The card to compile for. With none in sight, the answer keeps to plain XLA, which runs on any."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return Card(90, has_kernels=False)
    capabilities = sorted({round(10 * float(device.compute_capability)) for device in devices})
    if obstacle := _obstacle(capabilities):
        warnings.warn(f"jaxmlr's GPU kernels are not in use, so large fits are slower: {obstacle}.", stacklevel=1)
    return Card(capabilities[0], has_kernels=not obstacle)


def _obstacle(capabilities: list[int]) -> str | None:
    """What keeps the kernels from running on these cards."""
    if len(capabilities) > 1:
        return "a kernel is built for one kind of card, and there are several; set CUDA_VISIBLE_DEVICES"
    if capabilities[0] < 80:
        return "they need a compute capability of 8.0 or higher"
    try:
        import triton
        from jax_triton import triton_lib
        from triton.backends.nvidia import compiler
    except ImportError as error:
        return f"{error}; install jaxmlr[cuda] on Python 3.12 or later"
    if getattr(triton_lib, "cb", compiler) is not compiler:  # jax-triton puts a stub there in silence
        return f"jax-triton could not load the NVIDIA backend of Triton {triton.__version__}; upgrade Triton"
    if capabilities[0] == 100 and triton.__version__.startswith(("3.6.", "3.7.")):
        return f"Triton {triton.__version__} cannot compile a float64 product for this card; upgrade Triton"
    return None
