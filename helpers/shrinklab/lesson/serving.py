"""Props for lessons 06 to 08."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from shrinklab.cluster import api
from shrinklab.core import hub, kit, programs
from shrinklab.core.progress import step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Workspace, fingerprint
from shrinklab.serving.server import Server
from shrinklab.storage.connection import Connection
from shrinklab.storage.shelf import Shelf


def has_kserve(settings: Settings) -> bool:
    """Whether this lab can deploy: it has a GPU to ask for, a bucket, and the right to use KServe."""
    attached = bool(settings.accelerator_count and Connection.from_variables())
    return attached and api.offers_kind(settings.namespace, "inferenceservices")


def tokens_per_second(server: Server, question: str) -> float:
    """One user's decoding speed, from the first token to the last."""
    arrivals = [(time.perf_counter(), event) for event in server.events([{"role": "user", "content": question}], 96)]
    return (arrivals[-1][1]["usage"]["completion_tokens"] - 1) / (arrivals[-1][0] - arrivals[0][0])


def per_second(count: int, work: Callable[[], object]) -> float:
    work()  # the first call is slow
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def qa_model(settings: Settings) -> Path:
    """Lesson 07's model as a folder: the one named, or a copy from the shelf or the Hub."""
    if (own := Path(settings.qa_model_id).expanduser()).is_dir():
        return own
    workspace, shelf = Workspace(settings.workspace), Shelf(settings)
    folder = workspace.folder("base", f"qa-{fingerprint(settings.qa_model_id)[:8]}")
    if not (folder / ".whole").exists():
        with step(f"Fetching {settings.qa_model_id}", workspace):
            if (manifest := shelf.manifest("qa-model")) and manifest["model_id"] == settings.qa_model_id:
                shelf.get("qa-model", manifest, folder)
            else:
                commit, names = hub.listing(settings.qa_model_id, "main")
                wanted = [n for n in names if "/" not in n and n.endswith((".json", ".txt", "model.safetensors"))]
                hub.fetch(settings.qa_model_id, commit, wanted, folder)
        (folder / ".whole").touch()
    return folder


def start_qa(settings: Settings, int8: bool = False) -> Server:
    """Run lab-materials/07/server.py on loopback, as the model `qa`."""
    workspace, port = Workspace(settings.workspace), programs.free_port()
    url, log = f"http://127.0.0.1:{port}", workspace.folder("logs") / "qa.log"
    command = [sys.executable, "-B", kit.MATERIALS / "07" / "server.py", "--model_name", "qa", "--http_port", port]
    command += ["--model_id", qa_model(settings), *(["--int8"] if int8 else [])]
    with ExitStack() as stack, step("Starting the model server", workspace):
        process = stack.enter_context(programs.running(command, log))
        programs.wait_until(lambda: programs.answers(f"{url}/v1/models/qa"), process, log, seconds=300)
        return Server(url, "qa", "kserve.ModelServer", process=process, cleanup=stack.pop_all())
