"""How much weight smoothing should give to the attention sink, which is the first token of each row.

Attention heads with nothing to look at attend to that token. It carries one huge channel (a massive activation), beside
which its other channels round to zero in int8. In some models a late block needs those other channels to cancel the
huge one. Preserving them adds noise to every other token, so a gradient is used to find where it is worth it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shrinklab.models import families
from shrinklab.quantization.matched.blocks import plain_copy
from shrinklab.runtime.arithmetic import working_dtype

ROWS, LENGTH = 12, 20
TYPICAL_ROW_LENGTH = 256  # weighs the first token against the others


@torch.enable_grad()
def weights(model: Any, rows: list[Tensor], device: torch.device) -> dict[nn.Module, float]:
    """For each norm, measure the harm that noise in its output does at the first token, relative to all the others."""
    probe, generator = plain_copy(model, device, working_dtype(device), share=True), torch.Generator().manual_seed(0)
    rows = sorted(rows, key=len, reverse=True)[:ROWS]
    ids = torch.stack([row[: min(LENGTH, len(rows[-1]))] for row in rows]).to(device)
    outputs: list[Tensor] = []
    for norm in _norms(probe):
        norm.register_forward_hook(lambda _, __, output: outputs.append(output))
    logits = probe(inputs_embeds=probe.get_input_embeddings()(ids).requires_grad_(), use_cache=False).logits
    # With labels that the model draws itself, the squared gradient is the curvature of the KL divergence.
    logprobs = logits.flatten(0, 1).float().log_softmax(-1)
    labels = torch.multinomial(logprobs.detach().exp().cpu(), 1, generator=generator).to(device)
    harms = [each.float().square().sum(-1) for each in torch.autograd.grad(logprobs.gather(1, labels).sum(), outputs)]
    ratios = torch.stack([harm[:, 0].mean() / harm[:, 1:].mean() for harm in harms]).nan_to_num(0, posinf=0)
    return dict(zip(_norms(model), (ratios / TYPICAL_ROW_LENGTH).tolist(), strict=True))


def _norms(model: Any) -> list[nn.Module]:
    family = families.of(model)
    return [
        getattr(block, sublayer.norm) for block in family.blocks_of(model) for sublayer in family.sublayers_of(block)
    ]
