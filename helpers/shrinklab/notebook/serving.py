"""Helpers for lessons 06 to 08: timing a server, and lesson 07's question-answering model."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from shrinklab.api.deploy import service_name
from shrinklab.api.serve import ROLES
from shrinklab.config.settings import Settings
from shrinklab.models import hub
from shrinklab.openshift import capacity, kserve, kube
from shrinklab.openshift.placement import Placement
from shrinklab.runtime import device, kit, programs
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import say
from shrinklab.serving.server import Server
from shrinklab.storage.connection import Connection
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace


def can_deploy(settings: Settings) -> bool:
    """Tell whether to serve on the cluster: it takes a bucket, KServe, and a GPU to be had there.

    A workbench with no GPU of its own always uses the cluster, where a wait for one is explained.
    """
    namespace, placement = settings.cluster.namespace, Placement.of(settings.placement)
    if not (placement.count and Connection.from_variables() and kube.offers_kind(namespace, "inferenceservices")):
        return False
    cluster = kube.Cluster(namespace)
    already_holds_one = any(kserve.ready_server(cluster, service_name(settings, role, cluster)) for role in ROLES)
    if device.has_gpu() and not already_holds_one and (reason := capacity.why_no_accelerator(cluster, placement)):
        say(f"The cluster has no GPU to spare, so this workbench's will serve. {reason}")
        return False
    return True


def tokens_per_second(server: Server, question: str) -> float:
    """Measure one user's decoding speed, from the first token to the last."""
    arrivals = [(time.perf_counter(), event) for event in server.events([{"role": "user", "content": question}], 96)]
    return (arrivals[-1][1]["usage"]["completion_tokens"] - 1) / (arrivals[-1][0] - arrivals[0][0])


def per_second(count: int, work: Callable[[], object]) -> float:
    """Time some work that handles `count` items, and return items a second."""
    work()  # the first call is slow
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def qa_model(settings: Settings) -> Path:
    """Return the folder of lesson 07's model, fetching it from the prefetch cache or the Hub if need be."""
    model_id, workspace = settings.serving.qa_model_id, Workspace(settings.workspace)
    if (own := Path(model_id).expanduser()).is_dir():
        return own
    folder = workspace.folder("base", f"qa-{fingerprint(model_id)[:8]}")
    if not (folder / ".whole").exists():
        with workspace.step(f"Fetching {model_id}"):
            cache = PrefetchCache(settings.data.prefetched, workspace)
            if (manifest := cache.manifest("qa-model")) and manifest.model_id == model_id:
                cache.get("qa-model", manifest, folder)
            else:
                commit, names = hub.listing(model_id, "main")
                wanted = [n for n in names if "/" not in n and n.endswith((".json", ".txt", "model.safetensors"))]
                hub.fetch(model_id, commit, wanted, folder)
        (folder / ".whole").touch()
    return folder


def start_qa(settings: Settings, int8: bool = False) -> Server:
    """Run lab-materials/07/server.py on loopback, as the model `qa`."""
    workspace, port = Workspace(settings.workspace), programs.free_port()
    url, log = f"http://127.0.0.1:{port}", workspace.folder("logs") / "qa.log"
    command = [sys.executable, "-B", kit.MATERIALS / "07" / "server.py", "--model_name", "qa", "--http_port", port]
    command += ["--model_id", qa_model(settings), *(["--int8"] if int8 else [])]
    with ExitStack() as stack, workspace.step("Starting the model server"):
        process = stack.enter_context(programs.running(command, log))
        programs.wait_until(lambda: programs.answers(f"{url}/v1/models/qa"), process, log, seconds=300)
        return Server(url, "qa", "kserve.ModelServer", process=process, cleanup=stack.pop_all())
