"""Other programs: finding or installing them, and running them so that none outlives its parent."""

import asyncio
import contextlib
import fcntl
import functools
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shrinklab.errors import LabError, first_line
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import say

# The child's group holds a watcher that waits on a pipe from the parent. Even `kill -9` closes the pipe.
WATCHER = 'exec 3<&0; (read _ <&3; trap "" TERM; kill 0; sleep 5; kill -9 0) >/dev/null 2>&1 & exec "$@" </dev/null'


def cache() -> Path:
    """Return the user's cache folder for the kit, or a temporary one for a user who has no home."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    usable = home.is_absolute() and os.access(home if home.exists() else home.parent, os.W_OK)
    return home / "shrinklab" if usable else _temporary_cache()


@functools.cache
def _temporary_cache() -> Path:
    return Path(tempfile.mkdtemp(prefix="shrinklab-"))


def find(program: str, *packages: str) -> Path:
    """Find a program on PATH, or else install it from these conda-forge packages."""
    found = shutil.which(program)
    return Path(found) if found else install(*packages) / "bin" / program


def install(*packages: str) -> Path:
    """Install these conda-forge packages on first use, and return the prefix that holds them."""
    home = cache()
    prefix = home / "programs" / fingerprint(packages)

    def fill() -> None:
        say(f"Installing {', '.join(packages)} from conda-forge, once")
        try:
            with ThreadPoolExecutor(1) as pool:  # Jupyter's event loop is already running in this thread
                pool.submit(asyncio.run, _install(packages, prefix, home)).result()
        except Exception as error:
            raise LabError(
                f"Cannot install {', '.join(packages)} from conda-forge ({first_line(error)}). "
                "Check the network, or put the program on PATH."
            ) from error

    return install_once(prefix, fill)


def install_once(prefix: Path, fill: Callable[[], None]) -> Path:
    """Call `fill` to install into a folder, unless an earlier call has finished. Other processes wait their turn."""
    prefix.mkdir(parents=True, exist_ok=True)
    with (prefix / ".installing").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_installed(prefix):
            fill()
            (prefix / ".ready").touch()
    return prefix


def is_installed(prefix: Path) -> bool:
    return (prefix / ".ready").exists()


async def _install(packages: Sequence[str], prefix: Path, home: Path) -> None:
    import rattler

    gateway = rattler.Gateway(cache_dir=home / "repodata")
    records = await rattler.solve(["conda-forge"], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, cache_dir=home / "packages", show_progress=False)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command: Sequence[object], log: Path, env: Mapping[str, str] = {}) -> Iterator[subprocess.Popen[bytes]]:
    """Run a program, and all that it starts, for the length of the block."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            ["sh", "-c", WATCHER, "sh", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **env},
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(5)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        _wait_for_group(process.pid)


def _wait_for_group(group: int, seconds: float = 30) -> None:
    """Wait until a killed process group has ended. A process holds its GPU memory until then, which can be seconds."""
    import psutil

    def is_running(process: psutil.Process) -> bool:
        try:
            ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            return os.getpgid(process.pid) == group and not ended
        except (OSError, psutil.Error):
            return False

    deadline = time.monotonic() + seconds
    while any(map(is_running, psutil.process_iter())) and time.monotonic() < deadline:
        time.sleep(0.05)


def usable_cores() -> int:
    """Count the physical cores that this process may use, within its container's CPU limit."""
    import psutil

    counts = [psutil.cpu_count(logical=False) or 1, len(getattr(os, "sched_getaffinity", lambda _: range(64))(0))]
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_bytes().split() if limit.exists() else (b"max", b"1")
    return max(1, min(counts + ([] if quota == b"max" else [int(quota) // int(period)])))


def answers(url: str) -> bool:
    """Tell whether a GET of this URL succeeds, with no proxy in between."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2):
            return True
    except OSError:
        return False


def wait_until(ready: Callable[[], bool], process: subprocess.Popen[bytes], log: Path, seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise LabError(f"A server did not start. {_first_exception(log)}The end of {log} says: {tail(log)}")
        time.sleep(0.05)


def _first_exception(log: Path) -> str:
    """Quote the first Python exception in a log. A server of several processes ends with one that only points there."""
    text = log.read_text(encoding="utf-8", errors="replace").partition("Traceback (most recent call last)")[2]
    found = re.search(r"\b\w*(?:Error|Exception): .*", text)
    return f"It first raised {found[0][:500].rstrip('.')}. " if found else ""


def tail(log: Path, lines: int = 3) -> str:
    return " | ".join(log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-lines:])


def follow(process: subprocess.Popen[bytes], log: Path) -> Iterator[str]:
    """Yield the lines of a log as they are written, until the process ends."""
    with log.open(encoding="utf-8", errors="replace") as file:
        while True:
            finished = process.poll() is not None
            yield from file
            if finished:
                return
            time.sleep(0.2)
