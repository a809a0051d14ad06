"""Reading a model's config.json without downloading its weights."""

import tempfile
from pathlib import Path

from shrinklab.config.job import ModelConfig
from shrinklab.models import download, hub
from shrinklab.records import JsonObject
from shrinklab.storage import folders, minio
from shrinklab.storage.atomic import read_json
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace

NAME = "config.json"


def read(config: ModelConfig, workspace: Workspace, cache: PrefetchCache) -> JsonObject:
    """Return the model's config.json, from wherever `download` would take the model."""
    model_id = config.model_id
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        if model_id.startswith("s3://"):
            with minio.connect_to(model_id, workspace) as (s3, prefix):
                folders.get(s3, prefix, [NAME], folder)
        elif download.on_disk(config, workspace) or Path(model_id).expanduser().is_dir():
            folder = download.download(config, workspace).path
        elif manifest := cache.manifest(name := download.name_in_cache(config, workspace)):
            cache.get(name, manifest.replace(files={NAME: manifest.files[NAME]}), folder)
        else:
            hub.fetch(model_id, hub.listing(model_id, config.model_revision)[0], [NAME], folder)
        return read_json(folder / NAME)
