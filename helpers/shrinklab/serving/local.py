"""What the servers on this machine share: a loopback port, a log, and a wait until they answer."""

import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from shrinklab.errors import LabError
from shrinklab.runtime import programs
from shrinklab.serving.server import LOOPBACK, Server
from shrinklab.storage.workspace import Workspace

START_SECONDS = 900  # vLLM compiles a model's kernels when it first starts


def choose_port(port: int) -> int:
    """Return this port, or any free one for 0. Refuses a port that is in use."""
    port = port or programs.free_port()
    with socket.socket() as probe:
        if probe.connect_ex((LOOPBACK, port)) == 0:
            raise LabError(f"Port {port} is in use. Stop what holds it, or set port to another, or to 0 for any.")
    return port


def start(
    engine: str, command: Sequence[object], variables: Mapping[str, str], name: str, port: int, workspace: Workspace
) -> Server:
    """Run a server's command, and return once it answers."""
    url, log = f"http://{LOOPBACK}:{port}", workspace.folder("logs") / f"serve-{name}.log"
    with ExitStack() as stack, workspace.step(f"Starting {engine}"):
        log.write_bytes(b"")  # so that an earlier run's error is not quoted as this one's
        process = stack.enter_context(programs.running(command, log, variables))
        programs.wait_until(lambda: programs.answers(f"{url}/health"), process, log, START_SECONDS)
        return Server(url, name, engine, process=process, cleanup=stack.pop_all())
