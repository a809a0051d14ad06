"""The checks that show, before any long wait, whether the main job can run. Each returns a line or raises LabError."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from shrinklab.config.job import BUNDLED_TASK, BUNDLED_TEXT, CalibrationConfig, EvaluationConfig, ModelConfig
from shrinklab.config.recipe import RecipeConfig
from shrinklab.config.schemes import SCHEMES
from shrinklab.data import overlap, texts
from shrinklab.data.reader import DataReader
from shrinklab.errors import LabError
from shrinklab.evaluation import tasks
from shrinklab.models import download, hub
from shrinklab.records.check import Check
from shrinklab.records.model import SourceModel
from shrinklab.storage import minio
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace

GB = 1e9
WEIGHTS = re.compile(r"model[^/]*\.safetensors")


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


def check_data(
    reader: DataReader,
    calibration: CalibrationConfig,
    evaluation: EvaluationConfig,
    recipe: RecipeConfig,
    model: SourceModel | None = None,
) -> str:
    """Read the texts and the tasks, and refuse what is not held out, or too long for `model` if that is on disk."""
    source, heldout, text = calibration.calibration_data, reader.heldout(evaluation), None
    calibrated = recipe.recipe or recipe.kv_cache or SCHEMES[recipe.quantization_type].calibrated
    if recipe.method != "rtn" or calibrated or recipe.smoothing_strength or recipe.observer == "imatrix_mse":
        # A data set that has to be fetched does not hold the bundled text, so its first rows will do.
        in_full = heldout.source != BUNDLED_TEXT or source == BUNDLED_TEXT or texts.on_disk(source, reader.data_dir)
        text = reader.calibration(calibration, texts.MAX_ROWS if in_full else 8)
        overlap.without_seen(heldout, text)
    specs = tasks.specs(evaluation, reader.data_dir)
    loaded = [tasks.load(spec, text) for spec in specs if spec.name != BUNDLED_TASK or spec.num_fewshot]
    if loaded and model:
        from shrinklab.models import loading

        tasks.require_fit(loaded, loading.load_tokenizer(model.path), loading.load_config(model.path))
    return f"calibration: {source}; held-out: {heldout.source}; tasks: {evaluation.eval_tasks}"


def check_s3(prefix: str, workspace: Workspace) -> str:
    with minio.connect(workspace) as s3:
        s3.probe(prefix)
    store = "a local MinIO, since no connection is attached" if s3.local else s3.description
    return f"wrote, read and deleted an object in the bucket '{s3.bucket}' of {store}"


def enough(have: float, needed: float, what: str, remedy: str) -> str:
    line = f"{have / GB:.1f} GB {what}, and about {needed / GB:.1f} GB needed"
    if have < needed:
        raise LabError(f"{line}. {remedy}")
    return line
