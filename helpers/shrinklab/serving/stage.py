"""The serve stage: start a server with the OpenAI API on this machine's loopback address."""

import sys

from shrinklab.errors import LabError
from shrinklab.exporting.stage import REVISION, export
from shrinklab.records.model import Checkpoint, SourceModel
from shrinklab.runtime import device, nvidia, programs
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import say
from shrinklab.serving import local, vllm_options, vllm_program, vllm_server
from shrinklab.serving.server import Server
from shrinklab.storage.atomic import read_json
from shrinklab.storage.workspace import Workspace


def serve(model: Checkpoint | SourceModel, name: str, port: int, workspace: Workspace) -> Server:
    """Start vLLM if this machine has or can install it, and otherwise llama.cpp on the CPU. Returns once it answers."""
    if not (reason := vllm_program.why_absent()):
        return _with_vllm(model, name, port, workspace)
    if device.has_gpu():
        say(f"llama.cpp serves on the CPU, in place of vLLM: {reason}.")
    return _with_llama_cpp(model, name, port, workspace)


def _with_vllm(model: Checkpoint | SourceModel, name: str, port: int, workspace: Workspace) -> Server:
    try:
        if isinstance(model, Checkpoint) and (cards := nvidia.cards()):
            scheme, config = model.plan.quantization_type, read_json(model.path / "config.json")
            vllm_options.require_servable(scheme, cards[0].capability, vllm_program.version(), config)
        return vllm_server.start(model.path, name, port, workspace)
    except LabError as error:
        if vllm_program.users_own():
            raise
        raise LabError(f'{error} To serve on the CPU instead, hide the GPU with CUDA_VISIBLE_DEVICES="".') from error


def _with_llama_cpp(model: Checkpoint | SourceModel, name: str, port: int, workspace: Workspace) -> Server:
    port, file = local.choose_port(port), workspace.folder("cache") / f"{fingerprint(model.digest, REVISION)}.gguf"
    if not file.exists():
        export(model, file, workspace)
    threads = programs.usable_cores()  # any more make llama.cpp many times slower
    command = [sys.executable, "-m", f"{__package__}.llama_server", file, name, port, threads]
    return local.start("llama.cpp", command, {}, name, port, workspace)
