"""Fetch a class's model and data once, and keep a finished result of each stage for those who fall behind."""

from collections.abc import Iterable
from pathlib import Path

import shrinklab
from shrinklab.api import taken_names, verdicts
from shrinklab.api.checkpoints import matching_checkpoint
from shrinklab.api.names import Wanted, named
from shrinklab.config.job import BUNDLED_TASK, BUNDLED_TEXT
from shrinklab.config.settings import Settings
from shrinklab.data import texts
from shrinklab.data.reader import DataReader
from shrinklab.errors import LabError
from shrinklab.evaluation import tasks
from shrinklab.models import model_folder
from shrinklab.models.download import name_in_cache
from shrinklab.notebook import runner
from shrinklab.notebook.serving import qa_model
from shrinklab.quantization.checkpoint import provenance, replacing_checkpoint
from shrinklab.records import JsonObject, Record
from shrinklab.records.storage import FinishedStages, Manifest
from shrinklab.runtime import digests
from shrinklab.storage.atomic import replacing, write_text
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace


class Prefetch(Record):
    prefetched: str
    model_id: str
    finished: str  # the name of the quantized model
    data_files: int


class CatchUp(Record):
    ready_for: str
    done: str


def prefetch(settings: Settings) -> Prefetch:
    """Fill the prefetch cache with the models, the data sets, and a quantized model that has passed."""
    if not settings.data.prefetched:
        raise LabError("Say where to put it: -p prefetched s3://bucket/prefetched, or -p prefetched FOLDER.")
    workspace, name = Workspace(settings.workspace), settings.replace().output_path  # as a new workspace names it
    cache, uncached = PrefetchCache(settings.data.prefetched, workspace), settings.replace(prefetched=None)
    source, data = shrinklab.download(uncached), workspace.folder("cache") / "class-data"

    def put_model(place: str, folder: Path, about: Manifest) -> None:
        cache.put(place, folder, digests.of_folder(folder, model_folder.model_files(folder)), about)

    with workspace.lock(".prefetch"):
        with workspace.step("Storing the models and the data sets"):
            put_model(name_in_cache(settings.model, workspace), source.path, Manifest(revision=source.revision))
            with replacing(data) as fresh:
                _write_data(settings, DataReader(uncached.data, workspace), fresh)
            cache.put("data", data, data_files := digests.of_folder(data))
            put_model("qa-model", qa_model(uncached), Manifest(model_id=settings.serving.qa_model_id))
        # From here on this is an attendee's run, so it also proves that the cache is enough.
        settings = settings.replace(data_dir=None)
        records = FinishedStages(quantize=shrinklab.quantize(settings), evaluate=shrinklab.evaluate(settings))
        records.evaluate.require_pass()
        with workspace.step("Storing the results"):
            cache.put(f"finished/{name}", records.quantize.path, records.quantize.files, Manifest(records=records))
    return Prefetch(prefetched=cache.location, model_id=source.model_id, finished=name, data_files=len(data_files))


def _write_data(settings: Settings, reader: DataReader, folder: Path) -> None:
    """Write every data set that would come from the Hub into a folder, in the layout that data_dir takes."""

    def write(path: Path, rows: Iterable[JsonObject]) -> None:
        write_text(path, texts.as_json_lines(rows))

    for source, split in (
        (settings.calibration.calibration_data, settings.calibration.calibration_split),
        (settings.evaluation.heldout_data, "test"),
        (settings.load.prompts_data, "train"),
    ):
        if source != BUNDLED_TEXT and not source.startswith("s3://") and not Path(source).expanduser().exists():
            write(folder / source.rsplit("/", 1)[-1] / f"{split}.jsonl", reader.rows(source, split))
    for spec in tasks.specs(settings.evaluation, reader.data_dir):
        for member, task in tasks.load(spec).members.items() if spec.name != BUNDLED_TASK else ():
            for split, rows in task.dataset.items():
                write(folder / member / f"{split}.jsonl", rows)


def catch_up(settings: Settings, number: str) -> CatchUp:
    """Do, or take from the prefetch cache, all that comes before a notebook. An attendee's own model is kept."""
    lessons = [path.name[:2] for path in runner.notebooks(["all"])]
    if number.zfill(2) not in lessons:
        raise LabError(f"There is no notebook {number}. Give a number from {lessons[0]} to {lessons[-1]}.")
    workspace, done = Workspace(settings.workspace), ["download"]
    shrinklab.download(settings)
    if int(number) > 3:
        if provenance(workspace.model(named(settings).output_path)) is None:
            _fetch_finished(settings, workspace)
        settings = named(settings)
        with workspace.lock(settings.output_path):
            checkpoint = matching_checkpoint(settings, workspace)
        done.append("quantize")
    if int(number) > 4:
        try:
            verdicts.standing(settings, checkpoint.files, workspace)
        except LabError:  # no verdict covers these files and settings
            shrinklab.evaluate(settings)
        done.append("evaluate")
    if int(number) > 5:
        shrinklab.upload(settings).require_pass()
        done.append("upload")
    return CatchUp(ready_for=number.zfill(2), done=", ".join(done))


def _fetch_finished(settings: Settings, workspace: Workspace) -> None:
    """Copy the prefetched checkpoint of this base and variant into the workspace, with its records."""
    cache, wanted = PrefetchCache(settings.data.prefetched, workspace), Wanted.of(settings)
    for stored in dict.fromkeys([settings.output_path, *wanted.default_names, wanted.format_1_name]):
        manifest = cache.manifest(f"finished/{stored}")
        if manifest and (records := manifest.records) and wanted.matches(records.quantize.base, records.quantize.plan):
            break
    else:
        raise LabError(
            f"No finished {wanted.variant} of {settings.model.model_id} was prefetched. "
            "Set prefetched and the class's settings, or run notebook 03."
        )
    name = taken_names.name_to_write(settings, wanted)
    with workspace.lock(name), workspace.step(f"Fetching {name}"):
        with replacing_checkpoint(name, workspace) as fresh:
            cache.get(f"finished/{stored}", manifest, fresh)
        files = digests.of_folder(workspace.model(name))
        workspace.save(records.quantize.replace(output_path=name, path=workspace.model(name), files=files))
        workspace.save(records.evaluate.replace(output_path=name))
