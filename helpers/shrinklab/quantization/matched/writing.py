"""More calibration text, written by the original model itself.

Calibration text is never enough, and covers few subjects. Half of these rows carry on from snippets of it, and half
start from a random token and go wherever the model takes them.
"""

from typing import Any

import torch
from torch import Tensor

from shrinklab.core import progress
from shrinklab.quantization.matched.blocks import plain_copy, working_dtype

ROWS, LENGTH, ROUNDS = 96, 128, 2
SHARE = 0.6  # what all of it weighs, beside the calibration text
SNIPPET = 16
TOP_K = 100


def write_rows(model: Any, rows: list[Tensor], device: torch.device) -> list[Tensor]:
    writer = plain_copy(model).to(device, working_dtype(device))
    writer.set_attn_implementation("eager")  # the fused kernel is slow on one token at a time
    generator, text = torch.Generator().manual_seed(0), torch.cat(rows)
    length = min(LENGTH, max(map(len, rows)))
    progress.current().expect(ROUNDS * ROWS * length, "tokens written")
    written: list[Tensor] = []
    for round_ in range(ROUNDS):
        if round_ % 2:
            openings = torch.randint(model.config.vocab_size // 8, (ROWS, 1), generator=generator)
        else:
            snippets = text.unfold(0, min(SNIPPET, length), 1)
            openings = snippets[torch.randint(len(snippets), (ROWS,), generator=generator)]
        pieces, cache = [openings], None
        for _ in range(length - openings.shape[1]):
            output = writer(pieces[-1].to(device), past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache, (logits, tokens) = output.past_key_values, output.logits[:, -1].topk(TOP_K)
            choice = torch.multinomial(logits.float().softmax(-1).cpu(), 1, generator=generator)
            pieces.append(tokens.cpu().gather(1, choice))
            progress.current().advance(ROWS)
        written += torch.cat(pieces, 1)
    return written
