"""Making a loaded checkpoint compute what a server computes, where transformers alone would not.

compressed-tensors already rounds each layer's input, and the keys and values, with or without a cache.
"""

from pathlib import Path
from typing import Any

import torch
from compressed_tensors.transform import TransformBase, TransformConfig, apply_transform_config
from safetensors import safe_open
from torch import Tensor, nn

from shrinklab.config import formats
from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.storage.atomic import read_json


def complete(model: Any, folder: Path) -> Any:
    """Give a decompressed model one dtype, a server's scales for activations, and its online transforms."""
    config = read_json(folder / "config.json").get("quantization_config") or {}
    dtype = model.get_input_embeddings().weight.dtype
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and (scheme := getattr(layer, "quantization_scheme", None)):
            layer.weight.data = layer.weight.data.to(dtype)  # 4-bit floats always decompress to bfloat16
            strategy = scheme.input_activations and scheme.input_activations.strategy
            if strategy == "token":
                _scale_each_token(layer)
            elif strategy == "tensor_group":  # implied by NVFP4, and left out of config.json for older readers
                scheme.input_activations.scale_dtype = torch.float8_e4m3fn
    if online := formats.online_transforms(config.get("transform_config")):
        groups = config["transform_config"]["config_groups"]
        kept = {name: group | {"apply": [a for a in group["apply"] if a in online]} for name, group in groups.items()}
        apply_transform_config(model, TransformConfig(config_groups=kept))
        _load_transforms(model, folder)
    return model


def _scale_each_token(layer: nn.Module) -> None:
    """Give the layer a batch dimension. Without one, as in an expert, compressed-tensors gives all tokens one scale."""
    rounding_forward = layer.forward

    def forward(x: Tensor) -> Tensor:
        return rounding_forward(x[None])[0] if x.ndim == 2 else rounding_forward(x)

    layer.forward = forward


@torch.no_grad()
def _load_transforms(model: Any, folder: Path) -> None:
    """Put the stored matrices in place of new random ones. A matrix that layers share is stored under one name."""
    owners = {name for name, module in model.named_modules() if isinstance(module, TransformBase)}
    named = model.named_parameters(remove_duplicate=False)
    wanted = {name: parameter for name, parameter in named if name.rpartition(".")[0] in owners}
    unfilled = {parameter: name for name, parameter in wanted.items()}
    for path in model_folder.weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in wanted.keys() & file.keys():
                wanted[name].copy_(file.get_tensor(name))
                unfilled.pop(wanted[name], None)
    if unfilled:
        raise LabError(f"{folder} lacks the transform {min(unfilled.values())}. Make the model again.")
    for parameter in wanted.values():
        parameter.data = parameter.data.to(model.device)
