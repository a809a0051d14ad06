"""Python environments apart from the kit's own, each installed from a lock into the user's cache on first use."""

import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.runtime import digests, programs, progress, uv_settings

BAR_WIDTH = 20
_UNIT_MB = {"KiB": 2**10 / 1e6, "MiB": 2**20 / 1e6, "GiB": 2**30 / 1e6}


def folder_for(lock: Path) -> Path:
    """Return where this lock's environment is, or would be installed."""
    return programs.cache() / "environments" / digests.fingerprint(digests.sha256(lock), sys.base_prefix, sys.version)


def is_installed(lock: Path) -> bool:
    return programs.is_installed(folder_for(lock))


def install(lock: Path, name: str, log: Path) -> Path:
    """Install exactly the packages of a lock, unless that is done, and return the environment's folder."""
    folder = folder_for(lock)

    def fill() -> None:
        label = f"Installing {name}, once"
        progress.say(f"{label}, into {folder}")
        with progress.step(label, log) as shown:
            options, variables = uv_settings.from_pip()
            _uv(["venv", "--allow-existing", "--python", sys.executable, folder], variables, name, log, shown)
            packages = ["--python", folder / "bin" / "python", "--no-deps", "--requirements", lock]
            _uv(["pip", "install", "--compile-bytecode", *options, *packages], variables, name, log, shown)

    return programs.install_once(folder, fill)


def _uv(words: list[object], variables: Mapping[str, str], name: str, log: Path, shown: progress.Progress) -> None:
    log.write_bytes(b"")
    with programs.running([sys.executable, "-m", "uv", "--color=never", *words], log, variables) as process:
        show_downloads(programs.follow(process, log), shown)
    if process.returncode:
        raise LabError(
            f"Cannot install {name}. The end of {log} says: {programs.tail(log)}. "
            "Check the free disk, and that pip's index (PIP_INDEX_URL) has these versions."
        )


def show_downloads(lines: Iterable[str], shown: progress.Progress) -> None:
    """Move a progress bar by uv's output, which names each large download as it starts and as it ends."""
    label, sizes = shown.label, {}
    for line in lines:
        if started := re.match(r"\s*Downloading (\S+) \(([\d.]+)([KMG]iB)\)", line):
            sizes[started[1]] = float(started[2]) * _UNIT_MB[started[3]]
            shown.total, shown.unit = sum(sizes.values()), "MB"
        elif ended := re.match(r"\s*Downloaded (\S+)", line):
            shown.advance(sizes.get(ended[1], 0))
        if shown.total:
            shown.label = f"{label} [{'#' * round(BAR_WIDTH * shown.done / shown.total):-<{BAR_WIDTH}}]"
    shown.label = label
