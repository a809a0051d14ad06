"""The download stage: fetch a base model from the Hub, S3 or the prefetch cache, or use a folder, and describe it."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path

from shrinklab.config.job import ModelConfig
from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.models import model_folder, soundness
from shrinklab.models.model_folder import INDEX
from shrinklab.records import JsonObject
from shrinklab.records.model import SourceModel
from shrinklab.runtime import digests
from shrinklab.runtime.digests import fingerprint
from shrinklab.storage import folders, minio
from shrinklab.storage.atomic import read_json, write_json
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace


def download(config: ModelConfig, workspace: Workspace, cache: PrefetchCache | None = None) -> SourceModel:
    """Make sure that the model is on disk. One that is already there, and untouched, needs no request to the Hub."""
    model_id, (folder, note) = config.model_id, paths(config, workspace)
    with workspace.lock(f".base-{note.stem}", wait=True):
        known = on_disk(config, workspace)
        if known and not read_json(note).get("checked"):  # format 1 made no checks
            soundness.require_sound(folder)
            write_json(note, read_json(note) | {"checked": True})
        if known and not model_id.startswith("s3://"):
            return known
        with workspace.step(f"Fetching {model_id}"):
            revision = None
            if folder != note.with_suffix(""):  # the user's own folder, which is checked but not copied
                _select(model_id, {path.name for path in folder.iterdir()}, folder, lambda names: None)
            elif model_id.startswith("s3://"):
                revision = _from_s3(config, workspace, known)
                if known and revision == known.revision:
                    return known
            elif cache and (manifest := cache.manifest(name_in_cache(config, workspace))):
                _discard(folder, note, workspace)
                cache.get(name_in_cache(config, workspace), manifest, folder)
                revision = manifest.revision
            else:
                revision = _from_hub(config, workspace)
            soundness.require_sound(folder)
            digest = fingerprint(digests.of_folder(folder, model_folder.model_files(folder)))
            source = _describe(folder, model_id, revision, digest)
            write_json(note, source.model_dump(mode="json", exclude={"path"}) | {"checked": True})
            return source


def describe_folder(folder: Path, workspace: Workspace) -> SourceModel:
    """Describe a model that is already in a folder."""
    return download(ModelConfig(model_id=str(folder)), workspace)


def paths(config: ModelConfig, workspace: Workspace) -> tuple[Path, Path]:
    """Return the model's folder, and the note in the workspace that describes it once it is complete."""
    own = Path(config.model_id).expanduser()
    if not own.is_dir() and (own.is_absolute() or config.model_id.startswith(".") or own.exists()):
        raise LabError(f"There is no folder {own}. Set model_id to the folder that holds config.json.")
    source = str(own.resolve()) if own.is_dir() else config.model_id.rstrip("/")
    copy = workspace.root / "base" / f"{config.short_name}-{fingerprint(source, config.model_revision)[:8]}"
    return own.resolve() if own.is_dir() else copy, copy.with_suffix(".json")


def name_in_cache(config: ModelConfig, workspace: Workspace) -> str:
    """Return the model's folder within a prefetch cache."""
    return f"models/{paths(config, workspace)[1].stem}"


def on_disk(config: ModelConfig, workspace: Workspace) -> SourceModel | None:
    """Describe the model if it has been downloaded, and its files have not changed since."""
    folder, note = paths(config, workspace)
    if not note.exists():
        return None
    noted = SourceModel.parse({**read_json(note), "path": folder}, note)
    if noted.signature != _signature(folder):
        return None
    return _describe(folder, config.model_id, noted.revision, noted.digest)  # the table of schemes may have grown


def _discard(folder: Path, note: Path, workspace: Workspace) -> None:
    """Remove a copy that was once complete and is now out of date. An unfinished one stays, to be resumed.

    The note was written last, so a file that is newer has been added or edited by the user.
    """
    if note.exists():
        files = [*model_folder.companion_files(folder), *folder.glob("*.safetensors")]
        files = [path for path in files if path.lstat().st_mtime_ns <= note.stat().st_mtime_ns]
        workspace.discard(folder, files)
        note.unlink()
    elif folder.is_symlink():
        workspace.discard(folder, [])


def _signature(folder: Path) -> str:
    return fingerprint(
        [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in model_folder.model_files(folder)]
    )


def _describe(folder: Path, model_id: str, revision: str | None, digest: str) -> SourceModel:
    config, weights = read_json(folder / "config.json"), model_folder.loaded_tensors(folder)
    group_sizes = model_folder.fitting_group_sizes(weights)
    parts: Counter[str] = Counter()
    for tensor in weights:
        parts[tensor.part] += tensor.bytes
    predicted = {
        name: model_folder.predicted_bytes(weights, scheme, max(scheme.fitting(group_sizes), default=None))
        for name, scheme in SCHEMES.items()
        if not scheme.group_sizes or scheme.fitting(group_sizes)
    }
    return SourceModel(
        model_id=model_id,
        revision=revision,
        digest=digest,
        architecture=config["architectures"][0],
        path=folder,
        model_type=config.get("model_type"),
        parameters=sum(math.prod(tensor.shape) for tensor in weights),
        dtype=max(weights, key=lambda tensor: tensor.bytes).dtype,
        bytes=parts.total(),
        bytes_by_part=parts,
        group_sizes=group_sizes,
        predicted_bytes=dict(sorted(predicted.items(), key=lambda item: -item[1])),
        signature=_signature(folder),
    )


def _from_hub(config: ModelConfig, workspace: Workspace) -> str:
    from shrinklab.models import hub  # the upload pod finds names through this module, and has no Hub client

    model_id, (folder, note) = config.model_id, paths(config, workspace)
    commit, files = hub.listing(model_id, config.model_revision)
    _discard(folder, note, workspace)
    if not hub.has_begun(folder, commit):  # whatever is there is of another commit, or the user's
        workspace.discard(folder, hub.own_files(folder))
    _select(model_id, files, folder, lambda names: hub.fetch(model_id, commit, names, folder))
    return commit


def _from_s3(config: ModelConfig, workspace: Workspace, known: SourceModel | None) -> str:
    """Fetch the model unless `known` is up to date. Returns its revision, which is a fingerprint of its objects."""
    folder, note = paths(config, workspace)
    with minio.connect_to(config.model_id, workspace) as (s3, prefix):
        listed = s3.objects(prefix)
        revision = fingerprint({name: item["ETag"] for name, item in listed.items()})
        if not known or revision != known.revision:
            if "config.json" in listed:
                _discard(folder, note, workspace)
            _select(config.model_id, listed, folder, lambda names: folders.get(s3, prefix, names, folder))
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
    weights = model_folder.shard_names(folder / INDEX) if sharded else ["model.safetensors"]
    for name in weights:
        if name not in offered or not re.fullmatch(r"[\w.-]+\.safetensors", name):
            raise LabError(f"{model_id} lists the shard {json.dumps(name)}, but does not hold it. Get a whole copy.")
    companions = [
        name
        for name in offered
        if any(fnmatch(name, pattern) for pattern in model_folder.COMPANIONS)
        and ("/" not in name or name.startswith("additional_chat_templates/"))
        and not name.endswith((".index.json", "_results.json", "trainer_state.json", folders.MANIFEST))
    ]
    fetch(companions + weights)


def _require_causal(model_id: str, config: JsonObject) -> None:
    architecture = (config.get("architectures") or ["model of no stated architecture"])[0]
    sees = architecture.endswith("ForConditionalGeneration") and "vision_config" in config
    if config.get("is_encoder_decoder") or not (sees or architecture.endswith(("ForCausalLM", "LMHeadModel"))):
        raise LabError(f"{model_id} is a {architecture}, not a causal language model. Choose a text-generation model.")
    if "quantization_config" in config:
        raise LabError(f"{model_id} is already quantized. Set model_id to the model that it was made from.")
    if "auto_map" in config:
        from transformers import CONFIG_MAPPING

        if config.get("model_type") not in CONFIG_MAPPING:
            raise LabError(f"{model_id} needs remote code, which the kit never runs. Choose one that transformers has.")
