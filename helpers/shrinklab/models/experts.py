"""Mixtures of experts as Linear layers, which is the only form that can be calibrated, quantized and rounded.

transformers stacks a block's experts in one tensor. llmcompressor's `load_context` unstacks them too, but changes how
every later load in the process reads experts, and leaves them random. Nothing here outlives the call that needs it.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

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


def run_only_the_chosen(model: Any) -> None:
    """Make unstacked experts skip those that no token takes. llmcompressor's class waits for a GPU at every expert."""
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and hasattr(module, "num_experts"):
            unstacked: type = type(module)
            module.__class__ = _routing(unstacked)


@functools.cache
def _routing(unstacked: type) -> type:
    return (
        unstacked
        if vars(unstacked).get("forward") is _mix
        else type(unstacked.__name__, (unstacked,), {"forward": _mix})
    )


def _mix(experts: Any, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    output = torch.zeros_like(x)
    for expert, (tokens, share) in zip(each_of(experts), routes(chosen, shares, experts.num_experts), strict=True):
        if len(tokens):
            output.index_add_(0, tokens, (expert(x[tokens]) * share[:, None]).to(x.dtype))
    return output


def routes(chosen: Tensor, shares: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Turn each token's experts and their shares into each expert's tokens and their shares."""
    order, sizes = chosen.flatten().argsort(stable=True), chosen.flatten().cpu().bincount(minlength=count).tolist()
    return zip((order // chosen.shape[1]).split(sizes), shares.flatten()[order].split(sizes), strict=True)


def each_of(experts: Any) -> list[Any]:
    """List the experts of an unstacked module, whose last child is their activation function."""
    return list(experts)[: experts.num_experts]
