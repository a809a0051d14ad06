"""How much smoothing should care for a row's first token.

Attention parks on that token. One huge channel marks it, beside which its other channels round to nothing in int8. In
some models a late block reads those others to cancel the mark, and the token's whole prediction then hangs on them.
Sparing them costs every other token, so the gradient says where it is worth it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shrinklab.core.arithmetic import working_dtype
from shrinklab.quantization.matched.blocks import HALVES, plain_copy

ROWS, LENGTH = 12, 20
USUAL_LENGTH = 256  # one token in so many is taken to be a first


@torch.enable_grad()
def weights(model: Any, rows: list[Tensor], device: torch.device) -> dict[nn.Module, float]:
    """For each norm of the blocks: the harm of noise in its output at first tokens, over the same at all the others."""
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
    return dict(zip(_norms(model), (ratios / USUAL_LENGTH).tolist(), strict=True))


def _norms(model: Any) -> list[nn.Module]:
    return [getattr(block, norm) for block in model.model.layers for norm, *_ in HALVES]
