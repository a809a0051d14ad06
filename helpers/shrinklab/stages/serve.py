"""Serve the base or the quantized model with the OpenAI API: on this machine, or as an InferenceService."""

import os
import shutil
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import psutil

from shrinklab.cluster import api
from shrinklab.core import checkpoint, programs
from shrinklab.core.errors import LabError
from shrinklab.core.progress import step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, fingerprint, writing
from shrinklab.quantization.made import open_made
from shrinklab.serving import kserve
from shrinklab.serving.server import Server
from shrinklab.stages.download import download
from shrinklab.storage import folders, minio
from shrinklab.storage.connection import Connection, join
from shrinklab.storage.whereabouts import announce

Role = Literal["base", "quantized"]
ROLES: tuple[Role, ...] = ("base", "quantized")


def model_name(settings: Settings, role: Role) -> str:
    return settings.output_path if role == "quantized" else f"{settings.family}-base"


def _model(settings: Settings, role: Role) -> tuple[Path, str]:
    """A model's folder, and a fingerprint of its files."""
    if role == "base":
        base = download(settings)
        return Path(base["path"]), base["digest"]
    workspace = Workspace(settings.workspace)
    with workspace.lock(settings.output_path):
        made = open_made(settings, workspace)
    return made.folder, fingerprint(made.files)


def export(settings: Settings, target: Path) -> Record:
    """The quantized model as one file that llama.cpp, Ollama and LM Studio read."""
    if target.suffix != ".gguf":
        raise LabError(f"{target} should end in .gguf.")
    return {"path": str(target), **_write_gguf(_model(settings, "quantized")[0], target, Workspace(settings.workspace))}


def _write_gguf(folder: Path, target: Path, workspace: Workspace) -> Record:
    with step("Writing GGUF", workspace), writing(target) as partial:
        from shrinklab.serving import gguf_export

        return gguf_export.write(folder, partial)


def serve(settings: Settings, role: Role = "quantized") -> Server:
    """Start vLLM if it is installed, and otherwise llama.cpp on the CPU. Returns once the server answers."""
    workspace, name = Workspace(settings.workspace), model_name(settings, role)
    (folder, digest), port = _model(settings, role), settings.port or programs.free_port()
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            raise LabError(f"Port {port} is in use. Stop what holds it, or set port to another, or to 0 for any.")
    command: list[object]
    if vllm := shutil.which("vllm", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"):
        engine, command = "vLLM", [vllm, "serve", folder, "--served-model-name", name, "--max-model-len", 4096]
        command += ["--host", "127.0.0.1", "--port", port]
    else:
        file = workspace.folder("cache") / f"{digest}.gguf"
        if not file.exists():
            _write_gguf(folder, file, workspace)
        engine, command = (
            "llama.cpp",
            [sys.executable, "-m", "shrinklab.serving.llama_server", file, name, port, _cores()],
        )
    url, log = f"http://127.0.0.1:{port}", workspace.folder("logs") / f"serve-{name}.log"
    with ExitStack() as stack, step(f"Starting {engine}", workspace):
        process = stack.enter_context(programs.running(command, log))
        programs.wait_until(lambda: programs.answers(f"{url}/health"), process, log, seconds=900)
        return Server(url, name, engine, process=process, cleanup=stack.pop_all())


def _cores() -> int:
    """More threads than a container's CPU limit make llama.cpp many times slower."""
    counts = [psutil.cpu_count(logical=False) or 1, len(getattr(os, "sched_getaffinity", lambda _: range(64))(0))]
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_bytes().split() if limit.exists() else (b"max", b"1")
    return max(1, min(counts + ([] if quota == b"max" else [int(quota) // int(period)])))


def stored_folder(settings: Settings, role: Role) -> str:
    """Where the model is in the bucket, whole. The base model is put there on first use."""
    workspace, folder = Workspace(settings.workspace), join(settings.s3_prefix, model_name(settings, role))
    if Connection.from_variables() is None:
        raise LabError("A cluster cannot read this machine's MinIO. Attach the S3 connection, and upload again.")
    with minio.connect(workspace) as s3:
        if role == "base":
            source = _model(settings, role)[0]
            with step("Uploading the base model", workspace):
                folders.put(
                    s3, source, checkpoint.digests(source, checkpoint.model_files(source)), folder, {"kind": "base"}
                )
        folders.whole(s3, folder)
    return folder


def deploy(settings: Settings, role: Role = "quantized", seconds: float = 1200) -> Server:
    """Create the InferenceService and what it needs, and wait until it is ready. It stays until `remove`."""
    cluster, name = api.Cluster(settings.namespace), kserve.service_name(model_name(settings, role))
    secret = next((each for each in api.secret_names(settings.secret_name) if cluster.get("secrets", each)), None)
    if secret is None:
        raise LabError(
            f"'{cluster.namespace}' has no connection '{settings.secret_name}'. Create it, or correct secret_name."
        )
    runtime, *rest = kserve.manifests(name, stored_folder(settings, role), secret, settings)
    if not settings.serving_image:
        runtime = kserve.runtime_from_template(cluster, name, settings.accelerator_type)
    for manifest in (runtime, *rest):
        cluster.apply(manifest)
    announce(settings, "serve")
    return kserve.wait_for(lambda: deployed(settings, role), lambda: kserve.explain(cluster, name), name, seconds)


def deployed(settings: Settings, role: Role) -> Server | None:
    """The model's InferenceService, if it is ready."""
    cluster, name = api.Cluster(settings.namespace), kserve.service_name(model_name(settings, role))
    url = kserve.address(cluster.get("inferenceservices", name))
    token = url and (cluster.secret(f"{name}-token") or {}).get("token")
    return Server(url, name, "vLLM on KServe", token) if url and token else None


def remove(settings: Settings) -> list[str]:
    """Delete both InferenceServices, which frees their GPUs. The models stay in the bucket."""
    names = [kserve.service_name(model_name(settings, role)) for role in ROLES]
    manifests = [manifest for name in names for manifest in reversed(kserve.manifests(name, "", "", settings))]
    return api.Cluster(settings.namespace).remove(manifests)
