"""Fetch a class's model and data once, and keep a finished result of each stage for those who fall behind."""

import json
from collections.abc import Iterable
from pathlib import Path

from shrinklab.core import checkpoint, texts
from shrinklab.core.errors import LabError
from shrinklab.core.progress import step
from shrinklab.core.settings import BUNDLED_TASK, BUNDLED_TEXT, Settings
from shrinklab.core.workspace import Record, Workspace, replacing, write_text
from shrinklab.evaluation import tasks
from shrinklab.evaluation.verdict import require_pass
from shrinklab.lesson.serving import qa_model
from shrinklab.stages.download import download, shelf_name
from shrinklab.stages.evaluate import evaluate
from shrinklab.stages.quantize import quantize
from shrinklab.stages.upload import upload
from shrinklab.storage.data import with_local_data
from shrinklab.storage.shelf import Shelf


def prefetch(settings: Settings) -> Record:
    if not settings.prefetched:
        raise LabError("Say where to put it: -p prefetched s3://bucket/prefetched, or -p prefetched FOLDER.")
    workspace, shelf, name = Workspace(settings.workspace), Shelf(settings), settings.output_path
    direct = with_local_data(settings.replace(prefetched=None))
    base, data = download(direct), workspace.folder("cache") / "class-data"
    with workspace.lock(".prefetch"):
        with step("Storing the models and the data sets", workspace):
            folder = Path(base["path"])
            files = checkpoint.digests(folder, checkpoint.model_files(folder))
            shelf.put(shelf_name(settings), folder, files, revision=base["revision"])
            with replacing(data) as fresh:
                _write_data(direct, fresh)
            shelf.put("data", data, checkpoint.digests(data))
            answering = qa_model(direct)
            shelf.put(
                "qa-model",
                answering,
                checkpoint.digests(answering, checkpoint.model_files(answering)),
                model_id=settings.qa_model_id,
            )
        # From here on this is an attendee's run, so it also proves that the shelf is enough.
        settings = settings.replace(data_dir=None)
        made, judged = quantize(settings), evaluate(settings)
        require_pass(judged)
        with step("Storing the results", workspace):
            records = {"quantize": made, "evaluate": judged}
            shelf.put(f"finished/{name}", Path(made["path"]), made["files"], records=records)
    return {
        "prefetched": settings.prefetched,
        "model_id": settings.model_id,
        "finished": name,
        "data_files": len(checkpoint.digests(data)),
    }


def _write_data(settings: Settings, folder: Path) -> None:
    """In the layout that data_dir takes."""

    def write(path: Path, rows: Iterable[Record]) -> None:
        write_text(path, "".join(json.dumps(row, default=str) + "\n" for row in rows))

    splits = {"calibration_data": settings.calibration_split, "heldout_data": "test", "prompts_data": "train"}
    for name, split in splits.items():
        source = getattr(settings, name)
        if source != BUNDLED_TEXT and not Path(source).expanduser().exists():
            write(
                folder / source.rsplit("/", 1)[-1] / f"{split}.jsonl", texts.read_rows(source, split, settings.data_dir)
            )
    for name in settings.tasks:
        for member, task in tasks.load(name, settings).tasks.items() if name != BUNDLED_TASK else ():
            for split, rows in task.dataset.items():
                write(folder / member / f"{split}.jsonl", rows)


def catch_up(settings: Settings, number: str) -> Record:
    """Do, or take from the shelf, all that comes before a notebook. An attendee's own model is never replaced."""
    if not number.isdigit():
        raise LabError(f"'{number}' is not a notebook's number. Give one such as 04.")
    workspace, name, done = Workspace(settings.workspace), settings.output_path, ["download"]
    download(settings)
    if int(number) > 3:
        shelf, folder = Shelf(settings), workspace.model(name)
        if not folder.exists():
            if (manifest := shelf.manifest(f"finished/{name}")) is None:
                raise LabError(
                    f"No finished '{name}' was prefetched. Set prefetched and the class's settings, or run notebook 03."
                )
            with workspace.lock(name), step(f"Fetching {name}", workspace), replacing(folder) as fresh:
                shelf.get(f"finished/{name}", manifest, fresh)
                workspace.save(name, "quantize", manifest["records"]["quantize"] | {"path": str(folder)})
                workspace.save(name, "evaluate", manifest["records"]["evaluate"])
        done.append("quantize")
    if int(number) > 4:
        if (workspace.find(name, "evaluate") or {}).get("files") != checkpoint.digests(workspace.model(name)):
            evaluate(settings)
        done.append("evaluate")
    if int(number) > 5:
        upload(settings)
        done.append("upload")
    return {"ready_for": number.zfill(2), "done": ", ".join(done)}
