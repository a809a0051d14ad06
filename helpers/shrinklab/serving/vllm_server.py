"""Starting vLLM on this machine, in the GPU memory that is free."""

import math
import os
import sys
from contextlib import ExitStack
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.runtime import device, nvidia
from shrinklab.serving import local, vllm_options, vllm_program
from shrinklab.serving.server import LOOPBACK, Server
from shrinklab.storage.atomic import read_json
from shrinklab.storage.workspace import Workspace

ENGINE = "vLLM"
MOST_OF_A_GPU = 0.9
CONTEXT_BYTES = 1.5e9  # vLLM's CUDA contexts take this before it compares its share with what is free
WORKING_BYTES = 1.5e9  # the least that activations and the KV cache need, beside the weights
VARIABLES = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # nvidia-smi's order
    "VLLM_HOST_IP": LOOPBACK,  # for the sockets between its processes
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # it is compiled on first use, by an nvcc that a workbench may lack
}
_last_server = ExitStack()  # closing it stops the server that this process started last


def start(folder: Path, name: str, port: int, workspace: Workspace, context: int = vllm_options.CONTEXT) -> Server:
    """Serve a model's folder with room for `context` tokens a request. Returns once it has answered a trial prompt.

    A server takes nearly all of the GPU, so one that this process started earlier is stopped first.
    """
    _last_server.close()
    port, program = local.choose_port(port), vllm_program.find(workspace)
    if "torch" in sys.modules:
        device.release_memory()
    command = [program, "serve", folder, "--served-model-name", name, "--host", LOOPBACK, "--port", port]
    command += _options(folder, context)
    variables = {name: os.environ.get(name, value) for name, value in VARIABLES.items()}
    variables["PATH"] = f"{program.parent}{os.pathsep}{os.environ.get('PATH', '')}"  # it runs its own ninja
    server = _last_server.enter_context(local.start(ENGINE, command, variables, name, port, workspace))
    try:
        _try_a_prompt(server)
    except BaseException:
        server.stop()
        raise
    return server


def _options(folder: Path, context: int) -> list[str]:
    """Return options for the first GPU, or for all of them if the model does not fit one."""
    config, cards = read_json(folder / "config.json"), nvidia.cards()
    if not cards:
        return vllm_options.options(config, 1, None, context)
    weights = sum(tensor.bytes for tensor in model_folder.tensors(folder))
    fits_one = weights + WORKING_BYTES <= MOST_OF_A_GPU * (cards[0].total_bytes or math.inf)
    gpus = 1 if fits_one else vllm_options.tensor_parallel_size(config, len(cards))
    share = min(_share(card, weights / gpus + WORKING_BYTES) for card in cards[:gpus])
    return [*vllm_options.options(config, gpus, cards[0].capability, context), f"--gpu-memory-utilization={share}"]


def _share(card: nvidia.Card, needed: float) -> float:
    """Return the fraction of a GPU's memory to give vLLM, which refuses to start if that much is not free."""
    if card.free_bytes is None or not card.total_bytes:
        return MOST_OF_A_GPU - 0.1
    if card.free_bytes < needed + CONTEXT_BYTES:
        raise LabError(
            f"vLLM needs about {(needed + CONTEXT_BYTES) / 1e9:.1f} GB on the {card.name}, which has "
            f"{card.free_bytes / 1e9:.1f} GB free. Stop other servers, and shut down other notebooks' kernels."
        )
    return min(MOST_OF_A_GPU, math.floor(100 * (card.free_bytes - CONTEXT_BYTES) / card.total_bytes) / 100)


def _try_a_prompt(server: Server) -> None:
    """Ask for a few tokens, since a kernel that does not suit the GPU may fail only on the first request."""
    body = {"model": server.model, "prompt": "One, two, three,", "max_tokens": 4, "temperature": 0}
    try:
        if not server.complete(body)["usage"]["completion_tokens"]:
            raise LabError("It gave no tokens.")
    except LabError as error:
        raise LabError(
            f"vLLM started, but did not answer a trial prompt. {error} See logs/serve-{server.model}.log."
        ) from error
