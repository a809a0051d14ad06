"""Fetch a model from the Hub or S3, or adopt a folder, and describe it."""

import json
import re
import shutil
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path

from shrinklab.core import checkpoint, hub
from shrinklab.core.errors import LabError
from shrinklab.core.progress import step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, fingerprint, read_json, write_json
from shrinklab.storage import folders, minio
from shrinklab.storage.shelf import Shelf
from shrinklab.storage.whereabouts import announce

INDEX = "model.safetensors.index.json"


def download(settings: Settings) -> Record:
    """Does nothing, and asks the Hub nothing, when the model is already here and untouched."""
    workspace, model_id = Workspace(settings.workspace), settings.model_id
    folder, note = places(settings)
    with workspace.lock(f".base-{note.stem}", wait=True):
        record = held(settings)
        if record and not model_id.startswith("s3://"):
            return record
        with step(f"Fetching {model_id}", workspace):
            revision = None
            if folder != note.with_suffix(""):
                _select(model_id, {path.name for path in folder.iterdir()}, folder, lambda names: None)
            elif model_id.startswith("s3://"):
                revision = _from_s3(settings, record)
                if record and revision == record["revision"]:
                    return record
            elif manifest := (shelf := Shelf(settings)).manifest(shelf_name(settings)):
                _discard(folder, note)
                shelf.get(shelf_name(settings), manifest, folder)
                revision = manifest["revision"]
            else:
                _discard(folder, note)
                revision = _from_hub(model_id, settings.model_revision, folder)
            announce(settings, "download")
            return _note(settings, revision)


def places(settings: Settings) -> tuple[Path, Path]:
    """The model's folder, and the note that is written beside it once it is whole."""
    own = Path(settings.model_id).expanduser()
    if not own.is_dir() and (own.is_absolute() or settings.model_id.startswith(".") or own.exists()):
        raise LabError(f"There is no folder {own}. Set model_id to the folder that holds config.json.")
    source = str(own.resolve()) if own.is_dir() else settings.model_id.rstrip("/")
    copy = settings.workspace / "base" / f"{settings.family}-{fingerprint(source, settings.model_revision)[:8]}"
    return own.resolve() if own.is_dir() else copy, copy.with_suffix(".json")


def shelf_name(settings: Settings) -> str:
    return f"models/{places(settings)[1].stem}"


def held(settings: Settings) -> Record | None:
    folder, note = places(settings)
    record = read_json(note) if note.exists() else {}
    return {**record, "path": str(folder)} if record.get("signature") == _signature(folder) else None


def _note(settings: Settings, revision: str | None) -> Record:
    folder, note = places(settings)
    record = {"model_id": settings.model_id, "revision": revision, **_inspect(folder)}
    write_json(note, record)
    return {**record, "path": str(folder)}


def _discard(folder: Path, note: Path) -> None:
    """Remove a copy that was once whole and is now out of date. An unfinished one stays, to be resumed."""
    if note.exists():
        shutil.rmtree(folder, ignore_errors=True)
        note.unlink()


def _signature(folder: Path) -> str:
    return fingerprint(
        [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in checkpoint.model_files(folder)]
    )


def _inspect(folder: Path) -> Record:
    config = read_json(folder / "config.json")
    return {
        "architecture": config["architectures"][0],
        "model_type": config.get("model_type"),
        **checkpoint.describe(folder),
        "digest": fingerprint(checkpoint.digests(folder, checkpoint.model_files(folder))),
        "signature": _signature(folder),
    }


def _from_hub(model_id: str, revision: str, folder: Path) -> str:
    commit, files = hub.listing(model_id, revision)
    _select(model_id, files, folder, lambda names: hub.fetch(model_id, commit, names, folder))
    return commit


def _from_s3(settings: Settings, record: Record | None) -> str:
    """The revision of a folder in S3 is a fingerprint of its objects."""
    folder, note = places(settings)
    with minio.connect_to(settings.model_id, Workspace(settings.workspace)) as (s3, prefix):
        listed = s3.objects(prefix)
        revision = fingerprint({name: item["ETag"] for name, item in listed.items()})
        if not record or revision != record["revision"]:
            if "config.json" in listed:
                _discard(folder, note)
            _select(settings.model_id, listed, folder, lambda names: folders.get(s3, prefix, names, folder))
    return revision


def _select(model_id: str, offered: Collection[str], folder: Path, fetch: Callable[[list[str]], None]) -> None:
    """Fetch the config, refuse what the kit cannot use, and only then fetch the weights and their companions."""
    if "config.json" not in offered:
        raise LabError(f"{model_id} has no config.json. Give a model in the transformers format.")
    sharded = "model.safetensors" not in offered
    fetch(["config.json", *([INDEX] if sharded and INDEX in offered else [])])
    _require_causal(model_id, read_json(folder / "config.json"))
    if sharded and INDEX not in offered:
        raise LabError(f"{model_id} has no safetensors weights, and pickled ones can run code. Convert it first.")
    weights = sorted(set(read_json(folder / INDEX)["weight_map"].values())) if sharded else ["model.safetensors"]
    for name in weights:
        if name not in offered or not re.fullmatch(r"[\w.-]+\.safetensors", name):
            raise LabError(f"{model_id} lists the shard {json.dumps(name)}, but does not hold it. Get a whole copy.")
    companions = [
        name
        for name in offered
        if any(fnmatch(name, pattern) for pattern in checkpoint.COMPANIONS)
        and ("/" not in name or name.startswith("additional_chat_templates/"))
        and not name.endswith((".index.json", "_results.json", "trainer_state.json", folders.MANIFEST))
    ]
    fetch(companions + weights)


def _require_causal(model_id: str, config: Record) -> None:
    architecture = (config.get("architectures") or ["model of no stated architecture"])[0]
    if not architecture.endswith(("ForCausalLM", "LMHeadModel")):
        raise LabError(f"{model_id} is a {architecture}, not a causal language model. Choose a text-generation model.")
    if "quantization_config" in config:
        raise LabError(f"{model_id} is already quantized. Set model_id to the model that it was made from.")
    if "auto_map" in config:
        from transformers import CONFIG_MAPPING

        if config.get("model_type") not in CONFIG_MAPPING:
            raise LabError(f"{model_id} needs remote code, which the kit never runs. Choose one that transformers has.")
