"""The GPU's memory check reads a model's config.json before the model is downloaded."""

import pytest

from shrinklab.config.job import ModelConfig
from shrinklab.models import config_file, download
from shrinklab.runtime import digests
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace


@pytest.mark.parametrize("source", ["folder", "prefetched", "s3"])
def test_the_config_is_read_without_the_weights(tiny, tmp_path, request, source):
    workspace, config = Workspace(tmp_path / "workspace"), ModelConfig(model_id=str(tiny()))
    cache = PrefetchCache(str(tmp_path / "cache"), workspace)
    if source == "prefetched":
        config = ModelConfig(model_id="owner/name")
        cache.put(download.name_in_cache(config, workspace), tiny(), digests.of_folder(tiny()))
    if source == "s3":
        s3 = request.getfixturevalue("s3")
        s3.client.put_object(Bucket=s3.bucket, Key="base/config.json", Body=(tiny() / "config.json").read_bytes())
        config = ModelConfig(model_id=f"s3://{s3.bucket}/base")
    assert config_file.read(config, workspace, cache)["hidden_size"] == 64
    assert not list(workspace.root.rglob("*.safetensors"))
