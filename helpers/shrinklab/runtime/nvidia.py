"""What `nvidia-smi` reports. It needs no torch, and uses the standard library alone, so set-up can call it."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass

GKE_PROGRAMS = "/usr/local/nvidia/bin"  # GKE mounts the driver's programs here, and does not add them to PATH
MIB = 2**20


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int] | None
    total_bytes: int | None  # a container with a MIG slice may not read these two
    free_bytes: int | None


def driver() -> int | None:
    """Return the driver's branch, such as 580, or None if no driver answers."""
    rows = _query("driver_version")
    found = re.match(r"\d+(?=\.)", rows[0][0]) if rows else None
    return int(found[0]) if found else None


def cards() -> list[Card]:
    """List the GPUs that CUDA_VISIBLE_DEVICES leaves to this process, in its order."""
    rows = _query("index", "uuid", "name", "compute_cap", "memory.total", "memory.free")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and visible.startswith("MIG-"):
        return [_card(row[2], row[3], "", "") for row in rows[:1]]
    if visible is not None:
        wanted = [word.strip() for word in visible.split(",") if word.strip()]
        rows = [row for word in wanted for row in rows if word == row[0] or row[1].startswith(word)]
    return [_card(*row[2:]) for row in rows]


def _card(name: str, capability: str, total_mib: str, free_mib: str) -> Card:
    found = re.fullmatch(r"(\d+)\.(\d+)", capability)
    total, free = (int(text) * MIB if text.isdigit() else None for text in (total_mib, free_mib))
    return Card(name, (int(found[1]), int(found[2])) if found else None, total, free)


def _query(*fields: str) -> list[list[str]]:
    """Return these fields of each GPU, or no rows if nvidia-smi is absent or fails."""
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=GKE_PROGRAMS)
    if not program:
        return []
    command = [program, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in output.splitlines()]
    return [row for row in rows if len(row) == len(fields)]
