"""The checks that show, before any long wait, whether the main job can run. Each returns a line or raises LabError."""

import contextlib
import re
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import psutil

from shrinklab.config.job import BUNDLED_TASK, BUNDLED_TEXT, CalibrationConfig, EvaluationConfig, ModelConfig
from shrinklab.config.schemes import SCHEMES
from shrinklab.data.reader import DataReader
from shrinklab.errors import LabError
from shrinklab.evaluation import tasks
from shrinklab.models import download, hub
from shrinklab.records.check import Check
from shrinklab.runtime import device, kit
from shrinklab.storage import minio
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace

GB = 1e9
WEIGHTS = re.compile(r"model[^/]*\.safetensors")
KEY_PACKAGES = ("torch", "transformers", "llmcompressor", "compressed-tensors", "lm-eval", "kfp")


class Advice(LabError):
    """A failure that does not stop the main job."""


@dataclass(frozen=True)
class ModelSize:
    where: str = ""  # a sentence on where the model would come from
    bytes: int = 0
    bytes_to_fetch: int = 0


def run_all(checks: Mapping[str, Callable[[], str]]) -> list[Check]:
    """Run every check, whether or not those before it passed."""
    lines = []
    for name, run in checks.items():
        try:
            lines.append(Check(check=name, passed=True, blocking=False, detail=run()))
        except LabError as error:
            lines.append(Check(check=name, passed=False, blocking=not isinstance(error, Advice), detail=str(error)))
    return lines


def check_versions() -> str:
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", kit.LOCK.read_text(encoding="utf-8"), re.MULTILINE))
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


def model_size(config: ModelConfig, workspace: Workspace, cache: PrefetchCache) -> ModelSize:
    """Find the model and its size, without downloading it."""
    model_id = config.model_id
    if model_id.startswith("s3://"):
        with minio.connect_to(model_id, workspace) as (s3, folder):
            sizes, where = {name: item["Size"] for name, item in s3.objects(folder).items()}, f"S3 holds {model_id}"
    elif download.on_disk(config, workspace) or Path(model_id).expanduser().is_dir():
        return ModelSize(f"{model_id} is on disk, so the Hub is not needed", download.download(config, workspace).bytes)
    elif manifest := cache.manifest(download.name_in_cache(config, workspace)):
        sizes = {name: entry.bytes for name, entry in manifest.files.items()}
        where = f"{model_id} was prefetched, so the Hub is not needed"
    else:
        commit, files = hub.listing(model_id, config.model_revision)
        described = hub.describe(model_id, commit, filter(WEIGHTS.fullmatch, files))
        sizes = {name: file.size for name, file in described.items()}
        where = f"the Hub offers {model_id} at {commit[:8]}"
    size = sum(length for name, length in sizes.items() if WEIGHTS.fullmatch(name))
    if not size:
        raise LabError(f"{model_id} holds no safetensors weights. Correct model_id.")
    return ModelSize(where, size, size)


def check_data(reader: DataReader, calibration: CalibrationConfig, evaluation: EvaluationConfig, method: str) -> str:
    """Read the first rows of each text that is not bundled, and load each task's data."""
    data_dir, source = reader.data_dir, calibration.calibration_data
    if method != "rtn" and source != BUNDLED_TEXT:
        reader.calibration(calibration, enough=8)
    if evaluation.heldout_data != BUNDLED_TEXT:
        reader.heldout(evaluation, source, enough=8)
    for spec in tasks.specs(evaluation, data_dir):
        if spec.name != BUNDLED_TASK:
            tasks.load(spec)
    return f"calibration: {source}; held-out: {evaluation.heldout_data}; tasks: {evaluation.eval_tasks}"


def check_s3(prefix: str, workspace: Workspace) -> str:
    with minio.connect(workspace) as s3:
        s3.probe(prefix)
    store = "a local MinIO, since no connection is attached" if s3.local else s3.description
    return f"wrote, read and deleted an object in the bucket '{s3.bucket}' of {store}"


def check_disk(folder: Path, model: ModelSize) -> str:
    needed = model.bytes_to_fetch + 2 * model.bytes + 0.5 * GB
    return _enough(shutil.disk_usage(folder).free, needed, "free", "Free some space, or move the workspace.")


def check_memory(model: ModelSize) -> str:
    needed = (1.5 if device.has_gpu() else 3) * model.bytes + 1.5 * GB
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # a container's own limit, if it has one
            limits.append(int(Path(path).read_bytes()))
    return _enough(min(limits), needed, "of memory", "Choose a larger workbench, or a smaller model.")


def _enough(have: float, needed: float, what: str, remedy: str) -> str:
    line = f"{have / GB:.1f} GB {what}, and about {needed / GB:.1f} GB needed"
    if have < needed:
        raise LabError(f"{line}. {remedy}")
    return line


def check_gpu(profile: str, quantization_type: str, model: ModelSize) -> str:
    if not device.has_gpu():
        if profile == "workshop":
            raise Advice("None, so the workshop profile will take hours. Attach one, or set profile to quick.")
        return "none, which suits the quick profile; llama.cpp will serve the model on the CPU"
    gpu = device.gpu()
    memory = _enough(gpu.free_bytes, 1.5 * model.bytes + GB, "free", "Stop other kernels and servers.")
    served = {name: scheme.served_on(gpu.capability, gpu.is_amd) for name, scheme in SCHEMES.items()}
    line = f"{gpu.name}, {memory}. vLLM serves " + ", ".join(f"{name}: {how}" for name, how in served.items())
    if served[quantization_type] == "no":
        raise Advice(f"{line}. Choose another quantization_type, or serve on another GPU.")
    return line
