"""Which lock file suits this machine. It uses the standard library alone, since it runs before any install."""

import re
from dataclasses import dataclass
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.runtime import kit, nvidia


@dataclass(frozen=True)
class Build:
    """The locks for one major version of CUDA."""

    cuda: int
    oldest_driver: int
    kit_lock: Path
    vllm_lock: Path


BUILDS = (  # newest first
    Build(13, 580, kit.LOCK, kit.ROOT / "requirements-vllm.txt"),
    Build(12, 525, kit.ROOT / "requirements-cuda12.txt", kit.ROOT / "requirements-vllm-cuda12.txt"),
)
ALL: tuple[Path, ...] = tuple(build.kit_lock for build in BUILDS)


def build() -> Build:
    """Return the newest build that this machine's NVIDIA driver runs, or the newest of all if it has none."""
    driver = nvidia.driver()
    for each in BUILDS:
        if driver is None or driver >= each.oldest_driver:
            return each
    raise LabError(
        f"This machine's NVIDIA driver is {driver}, and the kit's PyTorch needs {BUILDS[-1].oldest_driver} or later. "
        "Upgrade the driver (on a cluster, ask its administrator), or use a machine with no GPU."
    )


def for_this_machine() -> Path:
    """Return the lock of the kit's own packages that suits this machine's NVIDIA driver."""
    return build().kit_lock


def pins(lock: Path) -> dict[str, str]:
    """Return the version of each package in a lock."""
    return dict(re.findall(r"^([\w.-]+)==(\S+)", lock.read_text(encoding="utf-8"), re.MULTILINE))
