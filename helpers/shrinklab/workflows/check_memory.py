"""The check that the main job fits the machine's memory, and the GPU's."""

import contextlib
from pathlib import Path

import psutil

from shrinklab.runtime import device
from shrinklab.workflows.preflight import GB, ModelSize, enough


def check_memory(model: ModelSize) -> str:
    needed = (1.5 if device.has_gpu() else 3) * model.bytes + 1.5 * GB
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # a container's own limit, if it has one
            limits.append(int(Path(path).read_bytes()))
    line = enough(min(limits), needed, "of memory", "Choose a larger workbench, or a smaller model.")
    if device.has_gpu():
        remedy = "Stop other kernels and servers."
        line += "; " + enough(device.gpu().free_bytes, 1.5 * model.bytes + GB, "free on the GPU", remedy)
    return line
