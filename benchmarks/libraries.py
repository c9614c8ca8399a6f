"""How each array library takes data, finishes its work and accounts for memory."""

import contextlib
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np


def on_gpu() -> bool:
    return jax.default_backend() == "gpu"


def process_bytes(field: str) -> int | None:
    """A figure such as VmHWM from this process's status, which only Linux has."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) * 1024 if found else None


class Library:
    """NumPy arrays on the host, with memory read from the operating system."""

    module = "numpy"
    meter = "RSS"

    def place(self, array: np.ndarray) -> Any:
        return array

    def fetch(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def wait(self, result: Any) -> Any:
        return result

    def release(self) -> None:
        """Hand cached device memory back."""

    def reset_peak(self) -> int | None:
        """Start a new high-water mark, and return the bytes now in use."""
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            return process_bytes("VmRSS")
        return None

    def peak(self) -> int | None:
        return process_bytes("VmHWM")


class JaxFromHost(Library):
    module = "jax"

    def wait(self, result: Any) -> Any:
        return jax.block_until_ready(result)


class JaxLoop(JaxFromHost):
    """Device arrays, used by Python code that is not one compiled program."""

    def place(self, array: np.ndarray) -> Any:
        return jax.device_put(array)


class Jax(JaxLoop):
    meter = "XLA"


class Torch(Library):
    module = "torch"

    def place(self, array: np.ndarray) -> Any:
        import torch

        return torch.from_numpy(array)

    def fetch(self, array: Any) -> np.ndarray:
        return array.detach().cpu().numpy()


class TorchCuda(Torch):
    meter = "allocator"

    @property
    def cuda(self) -> Any:
        import torch

        return torch.cuda

    def place(self, array: np.ndarray) -> Any:
        return super().place(array).cuda()

    def wait(self, result: Any) -> Any:
        self.cuda.synchronize()
        return result

    def release(self) -> None:
        self.cuda.empty_cache()

    def reset_peak(self) -> int:
        self.cuda.reset_peak_memory_stats()
        return self.cuda.memory_allocated()

    def peak(self) -> int:
        return self.cuda.max_memory_allocated()


class CuPy(Library):
    module = "cupy"
    meter = "allocator"

    @property
    def cupy(self) -> Any:
        import cupy

        return cupy

    def place(self, array: np.ndarray) -> Any:
        return self.cupy.asarray(array)

    def fetch(self, array: Any) -> np.ndarray:
        return array.get()

    def wait(self, result: Any) -> Any:
        self.cupy.cuda.Device().synchronize()
        return result

    def release(self) -> None:
        self.cupy.get_default_memory_pool().free_all_blocks()

    def reset_peak(self) -> int:
        self.release()
        return self.peak()

    def peak(self) -> int:
        return self.cupy.get_default_memory_pool().total_bytes()


def jax_for(host: bool) -> Library:
    return JaxFromHost() if host else Jax()


def torch_for(host: bool) -> Library:
    return TorchCuda() if on_gpu() and not host else Torch()
