"""The checks of installed packages, free disk and the GPU's abilities."""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from shrinklab.config.schemes import SCHEMES, Scheme
from shrinklab.errors import LabError
from shrinklab.runtime import device, kit, locks, nvidia, programs
from shrinklab.serving import vllm_program
from shrinklab.workflows.preflight import GB, Advice, ModelSize, enough

KEY_PACKAGES = ("torch", "transformers", "llmcompressor", "compressed-tensors", "lm-eval", "kfp")
SET_UP = "Run `make setup`, and choose the shrinklab kernel."


def check_versions() -> str:
    pins = locks.pins(locks.for_this_machine())
    try:
        found = kit.versions(*KEY_PACKAGES)
    except metadata.PackageNotFoundError as error:
        raise LabError(f"{error.name} is not installed. {SET_UP}") from None
    if other := [
        f"{name} is {found[name]}, not {pins[name]}" for name in found if found[name].split("+")[0] != pins[name]
    ]:
        raise Advice(f"Untested versions: {'; '.join(other)}. {SET_UP}")
    return ", ".join([f"Python {sys.version.split()[0]}", *(f"{name} {version}" for name, version in found.items())])


def check_disk(folder: Path, model: ModelSize) -> str:
    """Check the room for the models, and for vLLM if it is yet to be installed. Only the models' room is essential."""
    needed, free = model.bytes_to_fetch + 2 * model.bytes + 0.5 * GB, shutil.disk_usage(folder).free
    line = enough(free, needed, "free", "Free some space, or move the workspace.")
    if not (vllm := vllm_program.bytes_to_install()):
        return line
    cache = programs.cache()
    volume = next(path for path in (cache, *cache.parents) if path.exists())
    left = free - needed if volume.stat().st_dev == folder.stat().st_dev else shutil.disk_usage(volume).free
    line += f"; vLLM will take {vllm / GB:.1f} GB of the {left / GB:.1f} GB left for {cache}"
    if left < vllm:
        raise Advice(
            f"{line}. Without it nothing can be served on the GPU, and evaluation is slower. "
            "Free some space, or set XDG_CACHE_HOME to a folder on another disk."
        )
    return line


def check_gpu(profile: str, quantization_type: str) -> str:
    """Check that torch can use the GPU, if there is one, and say which schemes vLLM serves on it."""
    if not device.has_gpu():
        _require_no_idle_gpu()
        if profile == "workshop":
            raise Advice("None, so the workshop profile will take hours. Attach one, or set profile to quick.")
        return "none, which suits the quick profile; llama.cpp will serve the model on the CPU"
    _require_compiler()
    gpu = device.gpu()
    line = f"{gpu.name}. vLLM serves " + ", ".join(f"{name}: {_served(row, gpu)}" for name, row in SCHEMES.items())
    if SCHEMES[quantization_type].served_on(gpu.capability, gpu.is_amd) == "no":
        raise Advice(f"{line}. Choose another quantization_type, or serve on another GPU.")
    return line


def _served(scheme: Scheme, gpu: device.Gpu) -> str:
    how = scheme.served_on(gpu.capability, gpu.is_amd)
    release = None if gpu.is_amd else scheme.first_release_on(gpu.capability)
    return "{} (from vLLM {}.{})".format(how, *release) if release else how


def _require_no_idle_gpu() -> None:
    """Refuse a machine that shows this process a GPU, when torch has found none."""
    if cards := nvidia.cards():
        build = locks.build()
        raise LabError(
            f"This machine has a GPU ({cards[0].name}, driver {nvidia.driver()}), but torch "
            f"{kit.versions('torch')['torch']} cannot use it. The driver needs the CUDA {build.cuda} builds in "
            f"{build.kit_lock.name}. {SET_UP} If those are installed, ask for the driver to be checked. "
            'To work on the CPU, set CUDA_VISIBLE_DEVICES="".'
        )


def _require_compiler() -> None:
    """Refuse a machine where Triton cannot compile. On a GPU, llmcompressor and vLLM both run its kernels."""
    need = "Triton, which quantizing and vLLM use on a GPU, needs"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        raise LabError(
            f"{need} a C compiler, and there is no {' or '.join(compilers)}. "
            "Install gcc, set CC to a compiler, or choose a workbench image that has one."
        )
    if not (header := Path(sysconfig.get_path("include")) / "Python.h").exists():
        raise LabError(f"{need} {header}. Install Python's headers (python3-devel, or python3-dev on Debian).")
