"""The checks of installed packages, free disk and the GPU's abilities."""

import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.runtime import device, kit, locks
from shrinklab.workflows.preflight import GB, Advice, ModelSize, enough

KEY_PACKAGES = ("torch", "transformers", "llmcompressor", "compressed-tensors", "lm-eval", "kfp")


def check_versions() -> str:
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", locks.for_this_machine().read_text(encoding="utf-8"), re.MULTILINE))
    remedy = "Run `make setup`, and choose the shrinklab kernel."
    try:
        found = kit.versions(*KEY_PACKAGES)
    except metadata.PackageNotFoundError as error:
        raise LabError(f"{error.name} is not installed. {remedy}") from None
    if other := [
        f"{name} is {found[name]}, not {pins[name]}" for name in found if found[name].split("+")[0] != pins[name]
    ]:
        raise Advice(f"Untested versions: {'; '.join(other)}. {remedy}")
    return ", ".join([f"Python {sys.version.split()[0]}", *(f"{name} {version}" for name, version in found.items())])


def check_disk(folder: Path, model: ModelSize) -> str:
    needed = model.bytes_to_fetch + 2 * model.bytes + 0.5 * GB
    return enough(shutil.disk_usage(folder).free, needed, "free", "Free some space, or move the workspace.")


def check_gpu(profile: str, quantization_type: str) -> str:
    if not device.has_gpu():
        if profile == "workshop":
            raise Advice("None, so the workshop profile will take hours. Attach one, or set profile to quick.")
        return "none, which suits the quick profile; llama.cpp will serve the model on the CPU"
    gpu = device.gpu()
    served = {name: scheme.served_on(gpu.capability, gpu.is_amd) for name, scheme in SCHEMES.items()}
    line = f"{gpu.name}. vLLM serves " + ", ".join(f"{name}: {how}" for name, how in served.items())
    if served[quantization_type] == "no":
        raise Advice(f"{line}. Choose another quantization_type, or serve on another GPU.")
    return line
