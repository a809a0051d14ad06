"""The serve stage: start a server with the OpenAI API on this machine's loopback address."""

import os
import shutil
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.exporting.stage import export
from shrinklab.records.model import Checkpoint, SourceModel
from shrinklab.runtime import programs
from shrinklab.serving.server import Server
from shrinklab.storage.workspace import Workspace


def serve(model: Checkpoint | SourceModel, name: str, port: int, workspace: Workspace) -> Server:
    """Start vLLM if it is installed, and otherwise llama.cpp on the CPU. Returns once the server answers."""
    port = port or programs.free_port()
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise LabError(f"Port {port} is in use. Stop what holds it, or set port to another, or to 0 for any.")
    command: list[object]
    if vllm := shutil.which("vllm", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"):
        engine, command = "vLLM", [vllm, "serve", model.path, "--served-model-name", name, "--max-model-len", 4096]
        command += ["--host", "127.0.0.1", "--port", port]
    else:
        file = workspace.folder("cache") / f"{model.digest}.gguf"
        if not file.exists():
            export(model, file, workspace)
        threads = programs.usable_cores()  # any more make llama.cpp many times slower
        engine, command = "llama.cpp", [sys.executable, "-m", f"{__package__}.llama_server", file, name, port, threads]
    url, log = f"http://127.0.0.1:{port}", workspace.folder("logs") / f"serve-{name}.log"
    with ExitStack() as stack, workspace.step(f"Starting {engine}"):
        process = stack.enter_context(programs.running(command, log))
        programs.wait_until(lambda: programs.answers(f"{url}/health"), process, log, seconds=900)
        return Server(url, name, engine, process=process, cleanup=stack.pop_all())
