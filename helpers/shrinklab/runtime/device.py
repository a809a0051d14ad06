"""The device that models compute on. No other module asks torch about GPUs."""

import ctypes
import gc
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either one under WSL


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    is_amd: bool
    free_bytes: int


def has_gpu() -> bool:
    """Tell whether torch can use a GPU. A machine with no driver is spared the time that importing torch takes."""
    if "torch" not in sys.modules and not any(Path(path).exists() for path in DRIVER_FILES):
        return False
    import torch

    return torch.cuda.is_available()


def current() -> "torch.device":
    """Return the GPU if there is one, and otherwise the CPU."""
    import torch

    return torch.device("cuda" if has_gpu() else "cpu")


def gpu() -> Gpu:
    """Describe the GPU. Call this only if there is one."""
    import torch

    card = torch.cuda.get_device_properties(0)
    return Gpu(card.name, (card.major, card.minor), bool(torch.version.hip), torch.cuda.mem_get_info(0)[0])


def name() -> str:
    """Name the device, for a record."""
    return gpu().name if has_gpu() else "CPU"


def gpu_has_bfloat16() -> bool:
    import torch

    return torch.cuda.is_bf16_supported(including_emulation=False)


def trim_host_memory() -> None:
    """Return freed memory to the system. glibc keeps freed tensors that lie between live ones, up to a model's size."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def release_memory() -> None:
    """Give back the GPU and host memory of models that are no longer referred to."""
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    trim_host_memory()
