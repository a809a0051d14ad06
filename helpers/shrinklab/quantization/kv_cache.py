"""The FP8 KV cache: its format, and the calibration of its scales for `matched`, which runs no stock pipeline."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from compressed_tensors.modeling import KV_CACHE_ATTR, register_key_hook, register_value_hook
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.utils import calculate_qparams

from shrinklab.runtime import arithmetic, progress


def scheme() -> QuantizationArgs:
    """Return the format that every vLLM takes: one scale for a layer's keys and one for its values.

    The scales cover the largest value of all the text. llmcompressor's default, a moving average, would clip some.
    """
    return QuantizationArgs(num_bits=8, type="float", strategy="tensor", dynamic=False, observer="static_minmax")


@torch.no_grad()
def calibrate(model: Any, rows: list[torch.Tensor], where: torch.device) -> None:
    """Set the cache's scales from the largest keys and values that these rows give. Quantization must be disabled."""
    largest: dict[tuple[Any, str], torch.Tensor] = defaultdict(lambda: torch.zeros((), device=where))

    def observe(kind: str, attention: Any, states: torch.Tensor) -> None:
        by_head = attention.quantization_scheme.input_activations.strategy == "attn_head"
        peak = states.abs().amax((0, 2, 3) if by_head else ()).float()
        largest[attention, kind] = torch.maximum(largest[attention, kind], peak)

    progress.current().expect(len(rows), "rows for the KV cache")
    home, dtypes = model.device, {parameter: parameter.dtype for parameter in model.parameters()}
    with ExitStack() as stack:
        for attention in (module for module in model.modules() if hasattr(module, KV_CACHE_ATTR)):
            stack.enter_context(register_key_hook(attention, partial(observe, "k")))
            stack.enter_context(register_value_hook(attention, partial(observe, "v")))
        stack.enter_context(arithmetic.fast_linears())
        model.to(where)
        for parameter in dtypes:
            if parameter.is_floating_point():
                parameter.data = parameter.data.to(arithmetic.working_dtype(where))
        for row in rows:
            model(input_ids=row[None].to(where), use_cache=False, logits_to_keep=1)
            progress.current().advance()
    for parameter, dtype in dtypes.items():
        parameter.data = parameter.data.to(dtype)
    model.to(home)
    for (attention, kind), peak in largest.items():
        stored = getattr(attention, f"{kind}_scale")
        scale, _ = calculate_qparams(-peak, peak, attention.quantization_scheme.input_activations)
        stored.copy_(scale.view_as(stored))
