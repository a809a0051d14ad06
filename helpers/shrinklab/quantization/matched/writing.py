"""More calibration text, written by the original model itself.

Calibration text is never enough, and covers few subjects. Rows that start from a random token go wherever the model
takes them, and even a few of those help on other kinds of text. High effort also carries on from snippets of the text.
"""

from typing import Any

import torch
from torch import Tensor

from shrinklab.core import progress
from shrinklab.core.arithmetic import working_dtype
from shrinklab.quantization.matched.blocks import plain_copy

AMOUNTS = {"normal": (32, 48), "high": (96, 128)}  # rows of each kind, and their length
SHARE = 0.6  # the most that all of it weighs, beside the calibration text
SNIPPET = 16
TOP_K = 100


def write_rows(model: Any, rows: list[Tensor], device: torch.device, effort: str) -> list[Tensor]:
    writer = plain_copy(model, device, working_dtype(device), share=True)
    writer.set_attn_implementation("eager")  # the fused kernel is slow on one token at a time
    generator, (count, length) = torch.Generator().manual_seed(0), AMOUNTS[effort]
    length, kinds = min(length, max(map(len, rows))), []
    if effort == "high":
        snippets = torch.cat(rows).unfold(0, min(SNIPPET, length), 1)
        kinds.append(snippets[torch.randint(len(snippets), (count,), generator=generator)])
    kinds.append(torch.randint(model.config.vocab_size // 8, (count, 1), generator=generator))
    progress.current().expect(len(kinds) * count * length, "tokens written")
    written: list[Tensor] = []
    for openings in kinds:
        pieces, cache = [openings], None
        for _ in range(length - openings.shape[1]):
            output = writer(pieces[-1].to(device), past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, (logits, tokens) = output.past_key_values, output.logits[:, -1].topk(TOP_K)
            choice = torch.multinomial(logits.float().softmax(-1).cpu(), 1, generator=generator)
            pieces.append(tokens.cpu().gather(1, choice))
            progress.current().advance(count)
        written += torch.cat(pieces, 1)
    return written
