"""A model's first few blocks, which show in seconds what a recipe does to the whole."""

from pathlib import Path

from shrinklab.core.progress import step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Workspace, read_json, replacing
from shrinklab.stages.download import download


def shortened(settings: Settings, blocks: int) -> Path:
    workspace, base = Workspace(settings.workspace), download(settings)
    source, folder = Path(base["path"]), workspace.folder("cache") / f"first-{blocks}-blocks-{base['digest']}"
    with workspace.lock(f".{folder.name}", wait=True):
        if not folder.exists():
            with step("Shortening the model", workspace), replacing(folder) as fresh:
                from transformers import AutoModelForCausalLM

                from shrinklab.core import models

                config = read_json(source / "config.json")
                shorter = {"num_hidden_layers": min(blocks, config["num_hidden_layers"])}
                if config.get("layer_types"):
                    shorter["layer_types"] = config["layer_types"][:blocks]
                AutoModelForCausalLM.from_pretrained(source, **shorter, **models.SAFELY).save_pretrained(fresh)
                models.load_tokenizer(source).save_pretrained(fresh)
    return folder
