"""Carrying into a checkpoint the source's tensors that transformers does not load, such as a drafting head."""

from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from shrinklab.models import model_folder
from shrinklab.storage.atomic import read_json, write_json

EXTRA_FILE = "model-extra.safetensors"


def carry(names: list[str], source: Path, folder: Path) -> None:
    """Copy these tensors as they are into a shard of their own, and tell readers that they are not quantized."""
    if not (missing := set(names) - {tensor.name for tensor in model_folder.tensors(folder)}):
        return
    tensors: dict[str, Tensor] = {}
    for path in model_folder.weight_files(source):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in sorted(missing.intersection(file.keys()))}
    save_file(tensors, folder / EXTRA_FILE, {"format": "pt"})
    shards = [*model_folder.weight_files(folder), folder / EXTRA_FILE]
    if shards[0].name == "model.safetensors":  # readers would take this file alone, and pass over the index
        shards[0] = shards[0].rename(folder / "model-main.safetensors")
    weight_map: dict[str, str] = {}
    for path in shards:
        with safe_open(path, "pt") as file:
            weight_map |= dict.fromkeys(file.keys(), path.name)
    size = sum(path.stat().st_size for path in shards)
    write_json(folder / model_folder.INDEX, {"metadata": {"total_size": size}, "weight_map": weight_map})
    config = read_json(folder / "config.json")
    config["quantization_config"]["ignore"] += [
        name.removesuffix(".weight") for name in tensors if tensors[name].ndim > 1
    ]
    write_json(folder / "config.json", config)
