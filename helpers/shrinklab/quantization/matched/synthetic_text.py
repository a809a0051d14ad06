"""Synthetic calibration text, which the original model generates.

Real calibration text covers few subjects. Rows that start from a random token go wherever the model takes them, and
even a few of those help on other kinds of text. High effort also generates continuations of snippets of the real text.
"""

from typing import Any

import torch
from torch import Tensor

from shrinklab.quantization.matched.blocks import plain_copy
from shrinklab.runtime import progress
from shrinklab.runtime.arithmetic import working_dtype

AMOUNTS = {"normal": (32, 48), "high": (96, 128)}  # rows of each kind, and their length
MAX_WEIGHT = 0.6  # the most that all of it may weigh, as a share of the real text's weight
SNIPPET = 16  # tokens of real text that start a continuation
TOP_K = 100


def generate(model: Any, rows: list[Tensor], device: torch.device, effort: str) -> list[Tensor]:
    """Sample rows of tokens from the model. The same model and rows always give the same result."""
    sampler = plain_copy(model, device, working_dtype(device), share=True)
    sampler.set_attn_implementation("eager")  # the fused kernel is slow on one token at a time
    generator, (count, length) = torch.Generator().manual_seed(0), AMOUNTS[effort]
    length, kinds = min(length, max(map(len, rows))), []
    if effort == "high":
        snippets = torch.cat(rows).unfold(0, min(SNIPPET, length), 1)
        kinds.append(snippets[torch.randint(len(snippets), (count,), generator=generator)])
    kinds.append(torch.randint(model.config.get_text_config().vocab_size // 8, (count, 1), generator=generator))
    progress.current().expect(len(kinds) * count * length, "tokens generated")
    generated: list[Tensor] = []
    for openings in kinds:
        pieces, cache = [openings], None
        for _ in range(length - openings.shape[1]):
            output = sampler(pieces[-1].to(device), past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, (logits, tokens) = output.past_key_values, output.logits[:, -1].topk(TOP_K)
            choice = torch.multinomial(logits.float().softmax(-1).cpu(), 1, generator=generator)
            pieces.append(tokens.cpu().gather(1, choice))
            progress.current().advance(count)
        generated += torch.cat(pieces, 1)
    return generated
