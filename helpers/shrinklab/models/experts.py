"""Mixtures of experts as Linear layers, which is the only form that can be calibrated, quantized and rounded.

transformers stacks a block's experts in one tensor. llmcompressor's `load_context` unstacks them too, but changes how
every later load in the process reads experts, and leaves them random. Nothing here outlives the call that needs it.
"""

import re
from typing import Any

import torch
from torch import nn

from shrinklab.models.families import NUMBERED, PROJECTIONS

STORED_SEPARATELY = re.compile(r"\.experts\.\d+\.")
NAMES_IN_MEMORY = {
    rf"\.experts\.(\d+)\.{a}\.": rf".experts.\1.{b}." for a, b in zip(NUMBERED, PROJECTIONS, strict=True)
}


def stacked(model: nn.Module) -> dict[str, Any]:
    """Return the modules that hold all of a block's experts in one tensor, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(weight := getattr(module, "down_proj", None), nn.Parameter) and weight.ndim == 3
    }


def unstack(model: Any) -> None:
    """Give each expert Linear layers of its own: `experts.3.up_proj`. It works on a model with no values yet, too."""
    for name in list(stacked(model)):
        from llmcompressor.modeling.moe.linear_experts import LinearExperts2D

        together, config = model.get_submodule(name), model.config.get_text_config()
        linear_experts = LinearExperts2D.get_linear_experts_cls(type(together))
        with torch.device("meta"):
            apart = linear_experts(config).to(together.down_proj.dtype)
        if not together.down_proj.is_meta:
            with torch.no_grad():
                for index, expert in enumerate(each_of(apart.to_empty(device=together.down_proj.device))):
                    expert.copy_from_experts_module(together, index)
        model.set_submodule(name, apart.train(model.training).requires_grad_(False))


def each_of(experts: Any) -> list[Any]:
    """List the experts of an unstacked module, whose last child is their activation function."""
    return list(experts)[: experts.num_experts]
