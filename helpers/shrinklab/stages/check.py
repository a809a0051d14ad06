"""Find out, before any long wait, whether the main job can run here."""

import contextlib
import re
import shutil
import sys
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import psutil

from shrinklab.core import hub, kit, tokens
from shrinklab.core.errors import LabError
from shrinklab.core.progress import step
from shrinklab.core.settings import BUNDLED_TASK, BUNDLED_TEXT, Settings, has_gpu
from shrinklab.core.workspace import Record, Workspace
from shrinklab.stages import download
from shrinklab.storage import minio
from shrinklab.storage.data import with_local_data
from shrinklab.storage.shelf import Shelf

GB = 1e9
WEIGHTS = re.compile(r"model[^/]*\.safetensors")
KEY_PACKAGES = ("torch", "transformers", "llmcompressor", "compressed-tensors", "lm-eval", "kfp")


class Advice(LabError):
    """A failure that does not stop the main job."""


def check(settings: Settings) -> Record:
    workspace, lines = Workspace(settings.workspace), []
    size, to_fetch = 0, 0

    def model() -> str:
        nonlocal size, to_fetch
        line, size, to_fetch = model_size(settings)
        return line

    checks: dict[str, Callable[[], str]] = {
        "Versions": _versions,
        "Model": model,
        "Data": lambda: check_data(settings),
        "Disk": lambda: _disk(workspace.root, to_fetch + 2 * size + 0.5 * GB),
        "Memory": lambda: _memory((1.5 if has_gpu() else 3) * size + 1.5 * GB),
        "GPU": lambda: _gpu(settings, size),
        "S3": lambda: check_s3(settings),
    }
    with step("Checking", workspace):
        for name, run in checks.items():
            try:
                lines.append({"check": name, "passed": True, "blocking": False, "detail": run()})
            except LabError as error:
                lines.append(
                    {"check": name, "passed": False, "blocking": not isinstance(error, Advice), "detail": str(error)}
                )
    return {"profile": settings.profile, "ready": not any(line["blocking"] for line in lines), "lines": lines}


def require_ready(record: Record) -> None:
    if not record["ready"]:
        raise LabError(" ".join(f"{line['check']}: {line['detail']}" for line in record["lines"] if line["blocking"]))


def _versions() -> str:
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


def check_model(settings: Settings) -> str:
    return model_size(settings)[0]


def model_size(settings: Settings) -> tuple[str, int, int]:
    """A line about the model, its size, and how much of that is still to be fetched."""
    model_id = settings.model_id
    if model_id.startswith("s3://"):
        with minio.connect_to(model_id, Workspace(settings.workspace)) as (s3, folder):
            sizes, line = {name: item["Size"] for name, item in s3.objects(folder).items()}, f"S3 holds {model_id}"
    elif download.held(settings) or Path(model_id).expanduser().is_dir():
        return f"{model_id} is on disk, so the Hub is not needed", download.download(settings)["bytes"], 0
    elif manifest := Shelf(settings).manifest(download.shelf_name(settings)):
        sizes = {name: entry["bytes"] for name, entry in manifest["files"].items()}
        line = f"{model_id} was prefetched, so the Hub is not needed"
    else:
        commit, files = hub.listing(model_id, settings.model_revision)
        described = hub.describe(model_id, commit, filter(WEIGHTS.fullmatch, files))
        sizes, line = (
            {name: file.size for name, file in described.items()},
            f"the Hub offers {model_id} at {commit[:8]}",
        )
    size = sum(length for name, length in sizes.items() if WEIGHTS.fullmatch(name))
    if not size:
        raise LabError(f"{model_id} holds no safetensors weights. Correct model_id.")
    return line, size, size


def check_data(settings: Settings) -> str:
    from shrinklab.evaluation import tasks

    shown, settings = settings, with_local_data(settings)
    if settings.method != "rtn" and settings.calibration_data != BUNDLED_TEXT:
        tokens.calibration_text(settings, enough=8)
    if settings.heldout_data != BUNDLED_TEXT:
        tokens.heldout_text(settings, enough=8)
    for name in sorted(set(settings.tasks) - {BUNDLED_TASK}):
        tasks.load(name, settings)
    return f"calibration: {shown.calibration_data}; held-out: {shown.heldout_data}; tasks: {settings.eval_tasks}"


def check_s3(settings: Settings) -> str:
    with minio.connect(Workspace(settings.workspace)) as s3:
        s3.probe(settings.s3_prefix)
    store = "a local MinIO, since no connection is attached" if s3.local else s3.endpoint or "AWS S3"
    return f"wrote, read and deleted an object in the bucket '{s3.bucket}' of {store}"


def _disk(folder: Path, needed: float) -> str:
    return _enough(shutil.disk_usage(folder).free, needed, "free", "Free some space, or move the workspace.")


def _memory(needed: float) -> str:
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


def servable(capability: tuple[int, int], amd: bool = False) -> dict[str, str]:
    """How vLLM runs each scheme on a GPU of this compute capability."""
    if amd:
        return {
            "int8": "yes",
            "int4": "yes",
            "fp8": "yes" if (9, 4) <= capability < (10, 0) or capability >= (12, 0) else "no",
        }
    return {
        "int8": "yes" if (7, 5) <= capability < (10, 0) else "no",
        "int4": "yes" if capability >= (7, 5) else "no",
        "fp8": "yes" if capability >= (8, 9) else "weights only" if capability >= (7, 5) else "no",
    }


def _gpu(settings: Settings, size: int) -> str:
    if not has_gpu():
        if settings.profile == "workshop":
            raise Advice("None, so the workshop profile will take hours. Attach one, or set profile to quick.")
        return "none, which suits the quick profile; the CPU engine serves int8 and int4"
    import torch

    card = torch.cuda.get_device_properties(0)
    memory = _enough(torch.cuda.mem_get_info()[0], 1.5 * size + GB, "free", "Stop other kernels and servers.")
    schemes = servable((card.major, card.minor), amd=bool(torch.version.hip))
    line = f"{card.name}, {memory}. vLLM serves " + ", ".join(f"{name}: {how}" for name, how in schemes.items())
    if schemes[settings.quantization_type] == "no":
        raise Advice(f"{line}. Choose another quantization_type, or serve on another GPU.")
    return line
