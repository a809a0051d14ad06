"""`make setup`: install the lock that suits this machine into .venv, with uv. It needs only the standard library."""

import hashlib
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.runtime import kit, locks, uv_settings

VENV = kit.ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / ".ready"
INDEX_REMEDY = "Check the network and the free disk, or name an index that has these versions: PIP_INDEX_URL=... make"


def main() -> None:
    """Set up, unless the last set-up was from the same lock and pyproject.toml."""
    build = locks.build()
    lock = build.kit_lock
    inputs = hashlib.sha256(lock.read_bytes() + (kit.ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = f"{lock.name} {inputs}\n"
    if STAMP.exists() and STAMP.read_text(encoding="utf-8") == stamp:
        return
    STAMP.unlink(missing_ok=True)
    print(f"Installing {lock.name} into .venv: 7 to 9 GB, with PyTorch for CUDA {build.cuda}.", flush=True)
    if not (VENV / "bin" / "pip").exists():
        run([sys.executable, "-m", "venv", VENV], "Cannot make .venv. On Debian or Ubuntu, install python3-venv.")
    install(lock)
    # The kernel is also registered for the user, so that a workbench's own JupyterLab offers it.
    kernel = ["-m", "ipykernel", "install", "--user", "--name", "shrinklab", "--display-name", "shrinklab"]
    run([PYTHON, *kernel], "Cannot register the kernel. Set JUPYTER_DATA_DIR to a folder that you may write to.")
    STAMP.write_text(stamp, encoding="utf-8")


def install(lock: Path) -> None:
    """Install uv with pip, and then the lock and the kit with uv."""
    pins = locks.pins(lock)
    run(
        [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", f"uv=={pins['uv']}"],
        f"Cannot install uv. {INDEX_REMEDY}",
    )
    options, variables = uv_settings.from_pip(PYTHON)
    uv, target = [VENV / "bin" / "uv", "pip"], ["--python", PYTHON]
    # NVIDIA's packages for CUDA 12 and 13 have different names but share files, so the other lock's must go first.
    if others := sorted({name for other in locks.ALL for name in locks.pins(other)} - set(pins)):
        run([*uv, "uninstall", "--quiet", *target, *others], "Cannot change .venv. Delete it, and run make again.")
    # Only a terminal gets uv's progress bars. Elsewhere it would print a line for each package.
    quiet = [] if sys.stderr.isatty() else ["--quiet"]
    # Without bytecode, each import takes three times as long wherever Python may not write its own.
    packages = ["--no-deps", "--compile-bytecode", "--requirements", lock, "--editable", kit.ROOT]
    run(
        [*uv, "install", *quiet, *target, *options, *packages], f"Cannot install {lock.name}. {INDEX_REMEDY}", variables
    )


def run(command: Sequence[object], failure: str, variables: Mapping[str, str] = {}) -> None:
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if subprocess.run(list(map(str, command)), env={**inherited, **variables}).returncode:
        raise LabError(failure)


if __name__ == "__main__":
    try:
        main()
    except LabError as error:
        sys.exit(str(error))
