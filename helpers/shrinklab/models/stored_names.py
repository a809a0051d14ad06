"""Naming a checkpoint's experts and ignored layers so that both vLLM and transformers find them."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from shrinklab import compat
from shrinklab.models import experts, families, loading, model_folder
from shrinklab.storage.atomic import read_json, write_json


@contextmanager
def as_servers_read(model: Any, folder: Path) -> Iterator[None]:
    """Give the experts their stored names while the block saves the model, and then complete its config.json."""
    names = dict(zip(families.PROJECTIONS, _expert_names(model), strict=True))
    projection = re.compile(rf"(\.experts\.\d+\.)({'|'.join(names)})\b")

    def rename(_module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        for name in list(state):
            state[projection.sub(lambda found: found[1] + names[found[2]], name)] = state.pop(name)

    with model.register_state_dict_post_hook(rename):
        yield
    config = read_json(folder / "config.json")
    quantization = config["quantization_config"]
    quantization["ignore"] = list(dict.fromkeys([*quantization["ignore"], *_ignored_in_memory(model)]))
    compat.describe_unpacked_experts(quantization, [tensor.name for tensor in model_folder.tensors(folder)])
    write_json(folder / "config.json", config)


def how_to_load(folder: Path) -> str:
    """Say how to load a checkpoint in Python, for its model card."""
    config, stored = loading.load_config(folder), [tensor.name for tensor in model_folder.tensors(folder)]
    of_experts = [name for name in stored if experts.STORED_SEPARATELY.search(name)]
    if of_experts and not compat.transformers_reads_experts(config, of_experts):
        return (
            "In Python, load this folder with `shrinklab.models.loading.load_model`. transformers alone cannot read "
            "these quantized experts: it reports them as missing or unexpected, and gives wrong answers."
        )
    loader = loading.auto_class(config).__name__
    return f"`{loader}.from_pretrained` loads this folder when compressed-tensors is installed."


def _expert_names(model: Any) -> tuple[str, ...]:
    """Return the names that the source gives its experts' layers. Those that it stacks get the usual ones."""
    source = [tensor.name for tensor in model_folder.tensors(Path(model.name_or_path))]
    return families.NUMBERED if any(".experts.0.w1." in name for name in source) else families.PROJECTIONS


def _ignored_in_memory(model: Any) -> Iterator[str]:
    """Name the unquantized layers as the readers' modules are named. llmcompressor gives only their stored names."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not hasattr(module, "quantization_scheme"):
            tower = families.TOWERS.search(f"{name}.")
            yield rf"re:(.*\.)?{tower[2]}\..*" if tower else name
            if ".mamba." in name:
                yield name.replace(".mamba.", ".mixer.")  # vLLM's name for it
