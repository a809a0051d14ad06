"""From a plan to llmcompressor's recipe."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.utils import patch_attr
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
from llmcompressor.pipelines.cache import IntermediatesCache

from shrinklab.core.arithmetic import fast_linears
from shrinklab.quantization.matched.modifier import MatchedModifier
from shrinklab.quantization.plan import Plan

PRESETS = {"int8": "W8A8", "int4": "W4A16", "fp8": "FP8_DYNAMIC"}
OBSERVERS = {"minmax": "memoryless_minmax", "mse": "mse", "imatrix_mse": "imatrix_mse"}
# Each entry: the layers that read a signal, and the layer that makes it.
SMOOTHING = [
    [["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"], "re:.*input_layernorm$"],
    [["re:.*gate_proj$", "re:.*up_proj$"], "re:.*post_attention_layernorm$"],
    [["re:.*down_proj$"], "re:.*up_proj$"],
]


def pinning_only_with_a_gpu() -> AbstractContextManager[Any]:
    """llmcompressor's AWQ pins its cache in memory, which fails on a machine that has no GPU driver."""
    return nullcontext() if torch.cuda.is_available() else patch_attr(IntermediatesCache, "pin_memory", lambda *_: None)


@contextmanager
def hastened(model: Any) -> Iterator[None]:
    """For the stock methods: faster products, and logits for one token of each row, since nothing reads them."""
    with fast_linears(), model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, :1]):
        yield


def build_scheme(plan: Plan) -> QuantizationScheme:
    scheme = preset_name_to_scheme(PRESETS[plan.quantization_type], ["Linear"])
    scheme.weights.observer = OBSERVERS[plan.observer]
    if plan.group_size:
        scheme.weights.group_size = plan.group_size
    return scheme


def build_recipe(plan: Plan, ignore: list[str]) -> list[Any]:
    target = {"config_groups": {"group_0": build_scheme(plan)}, "ignore": ignore}
    if plan.method == "matched":
        tuning = {"effort": plan.effort, "smoothing_strength": plan.smoothing_strength}
        return [MatchedModifier(**target, dampening_frac=plan.dampening_frac, **tuning)]
    recipe = [AWQModifier()] if plan.method == "awq" else []
    if plan.smoothing_strength:
        recipe.append(SmoothQuantModifier(smoothing_strength=plan.smoothing_strength, mappings=SMOOTHING))
    if plan.method == "gptq":
        return [*recipe, GPTQModifier(**target, dampening_frac=plan.dampening_frac)]
    return [*recipe, QuantizationModifier(**target)]
