"""A copy of a model with only its first few blocks, which shows in seconds what a recipe would do to all of them."""

from pathlib import Path
from typing import Any

from shrinklab.records.model import SourceModel
from shrinklab.storage.atomic import replacing
from shrinklab.storage.workspace import Workspace


def first_blocks(source: SourceModel, blocks: int, workspace: Workspace) -> Path:
    """Write the shortened model into the workspace's cache, once, and return its folder."""
    folder = workspace.folder("cache") / f"first-{blocks}-blocks-{source.digest}"
    with workspace.lock(f".{folder.name}", wait=True):
        if not folder.exists():
            with workspace.step("Shortening the model"), replacing(folder) as fresh:
                from transformers import GenerationConfig

                from shrinklab.models import loading

                model = loading.load_model(
                    source.path, "auto", config=_shortened(loading.load_config(source.path), blocks)
                )
                model.generation_config = GenerationConfig()  # transformers refuses to save some that it loads
                model.save_pretrained(fresh)
                loading.load_tokenizer(source.path).save_pretrained(fresh)
    return folder


def _shortened(config: Any, blocks: int) -> Any:
    """Cut a config to this many blocks, or as many more as keep one of each kind: a hybrid needs its attention."""
    text = config.get_text_config()
    kinds, before = getattr(text, "layer_types", None) or [], text.num_hidden_layers
    text.num_hidden_layers = max([min(blocks, before), *(kinds.index(kind) + 1 for kind in kinds)])
    for name, value in text.to_dict().items():
        if isinstance(value, list) and len(value) == before and "layer" in name:
            setattr(text, name, value[: text.num_hidden_layers])
    return config
