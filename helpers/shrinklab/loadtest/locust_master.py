"""A Locust master, which sends the requests. It runs in child processes, since importing Locust hangs a kernel."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from shrinklab.runtime import kit, programs
from shrinklab.storage.workspace import Workspace

LOCUSTFILE = kit.MATERIALS / "08" / "locustfile.py"


@dataclass(frozen=True)
class Master:
    url: str
    workers: int


@contextmanager
def running(workspace: Workspace, workers: int) -> Iterator[Master]:
    """Run a master and its workers on loopback for the length of the block."""
    web, port, log = programs.free_port(), programs.free_port(), workspace.folder("logs") / "locust.log"
    locust: list[object] = [sys.executable, "-B", "-m", "locust", "-f", LOCUSTFILE]
    master = ["--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", port] if workers else []
    with ExitStack() as stack:
        process = stack.enter_context(
            programs.running([*locust, "--web-host", "127.0.0.1", "--web-port", web, *master], log)
        )
        for _ in range(workers):
            stack.enter_context(
                programs.running([*locust, "--worker", "--master-host", "127.0.0.1", "--master-port", port], log)
            )
        programs.wait_until(lambda: programs.answers(f"http://127.0.0.1:{web}/metrics"), process, log)
        yield Master(f"http://127.0.0.1:{web}", workers)
