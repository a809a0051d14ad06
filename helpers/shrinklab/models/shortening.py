"""A copy of a model with only its first few blocks, which shows in seconds what a recipe would do to all of them."""

from pathlib import Path

from shrinklab.records.model import SourceModel
from shrinklab.storage.atomic import read_json, replacing
from shrinklab.storage.workspace import Workspace


def first_blocks(source: SourceModel, blocks: int, workspace: Workspace) -> Path:
    """Write the shortened model into the workspace's cache, once, and return its folder."""
    folder = workspace.folder("cache") / f"first-{blocks}-blocks-{source.digest}"
    with workspace.lock(f".{folder.name}", wait=True):
        if not folder.exists():
            with workspace.step("Shortening the model"), replacing(folder) as fresh:
                from transformers import AutoModelForCausalLM

                from shrinklab.models import loading

                config = read_json(source.path / "config.json")
                shorter = {"num_hidden_layers": min(blocks, config["num_hidden_layers"])}
                if config.get("layer_types"):
                    shorter["layer_types"] = config["layer_types"][:blocks]
                AutoModelForCausalLM.from_pretrained(source.path, **shorter, **loading.SAFELY).save_pretrained(fresh)
                loading.load_tokenizer(source.path).save_pretrained(fresh)
    return folder
