"""Which `vllm` program this machine uses: the user's own, or else one that the kit installs for an NVIDIA GPU."""

import os
import shutil
import sys
from pathlib import Path

from shrinklab.runtime import environments, locks, nvidia
from shrinklab.runtime.device import has_gpu
from shrinklab.storage.workspace import Workspace

POD_VARIABLE = "LAB_IN_POD"
INSTALLED_BYTES = {13: 9.3e9, 12: 11e9}  # by the CUDA version of the lock. Less if uv can link files that .venv has


def users_own() -> Path | None:
    """Return the `vllm` that is beside the kit's Python or on PATH, if there is one."""
    found = shutil.which("vllm", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")
    return Path(found) if found else None


def why_absent() -> str:
    """Say why this machine gets no vLLM, or return "" if it has one or can install one."""
    if users_own():
        return ""
    if not has_gpu():
        return "there is no GPU"
    if os.environ.get(POD_VARIABLE):
        return "pods do not install it, and this image has none"
    if not nvidia.cards():
        return "the kit installs it only where nvidia-smi reports a GPU, and there is none on PATH"
    return ""


def lock() -> Path | None:
    """Return the lock that the kit installs vLLM from, or None if it installs none here."""
    return None if users_own() or why_absent() else locks.build().vllm_lock


def version() -> tuple[int, int] | None:
    """Return the release that the kit installs here, if it installs one."""
    if not (chosen := lock()):
        return None
    major, minor, *_ = locks.pins(chosen)["vllm"].split(".")
    return int(major), int(minor)


def identity() -> str:
    """Return a cache key that changes when this machine's vLLM does. It installs and starts nothing."""
    if own := users_own():
        return f"{own} {own.stat().st_mtime_ns}"
    return environments.folder_for(locks.build().vllm_lock).name


def bytes_to_install() -> float:
    """Return the disk that the first use of vLLM will take, which is none if there is nothing to install."""
    chosen = lock()
    return INSTALLED_BYTES[locks.build().cuda] if chosen and not environments.is_installed(chosen) else 0


def find(workspace: Workspace) -> Path:
    """Return the program, and install it first if need be. Call this only if `why_absent` gives no reason."""
    log = workspace.folder("logs") / "install-vllm.log"
    return users_own() or environments.install(locks.build().vllm_lock, "vLLM", log) / "bin" / "vllm"
