"""How far a model's next-token distribution is from its base's.

Keeping the base's logits would take 200 kB a token. The input of its last layer takes a few kB, and gives the same
logits back, a slice at a time.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file

from shrinklab.records.evaluation import Closeness
from shrinklab.runtime import progress

SLICE = 256


def head_input(model: Any, row: list[int]) -> torch.Tensor:
    """Run the model, and return what its output layer reads at each position that has a next token."""
    seen = []

    def keep(_: Any, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
        seen.append(args[0][0])
        return args[0][:, :1]

    with model.get_output_embeddings().register_forward_pre_hook(keep):
        model(torch.tensor([row[:-1]], device=model.device), use_cache=False)
    return seen[0]


def _to_logprobs(model: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return the step from the output layer to log-probabilities. Granite, Cohere and Gemma rescale or cap logits."""
    config = model.config.get_text_config()
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)
    return lambda raw: (cap * torch.tanh(raw * scale / cap) if cap else raw * scale).log_softmax(-1)


@torch.no_grad()
def save_reference(model: Any, rows: list[list[int]], path: Path) -> None:
    """Store the base model's output layer, and its inputs on each row."""
    progress.current().expect(len(rows), "rows")
    tensors = {name: value.cpu() for name, value in model.get_output_embeddings().state_dict().items()}
    for index, row in enumerate(rows):
        tensors[str(index)] = head_input(model, row).cpu().contiguous()
        progress.current().advance()
    save_file(tensors, path)


@torch.no_grad()
def measure(model: Any, rows: list[list[int]], reference: Path) -> Closeness:
    """Measure KL(base || model) in nats a token, how often their top tokens agree, and each one's perplexity."""
    progress.current().expect(len(rows), "rows")
    finish, head = _to_logprobs(model), model.get_output_embeddings()
    own_head = [value.float() for value in head.state_dict().values()]
    totals = torch.zeros(len(rows), 4, dtype=torch.float64)
    with safe_open(reference, "pt") as stored:
        base_head = [stored.get_tensor(name).to(model.device).float() for name in head.state_dict()]
        for index, row in enumerate(rows):
            base_input = stored.get_tensor(str(index)).to(model.device).float()
            own_input = head_input(model, row).float()
            following = torch.tensor(row[1:], device=model.device)[:, None]
            for start in range(0, len(following), SLICE):
                part = slice(start, start + SLICE)
                p, q = finish(F.linear(base_input[part], *base_head)), finish(F.linear(own_input[part], *own_head))
                agree = (p.argmax(-1) == q.argmax(-1)).sum()
                losses = (-p.gather(1, following[part]).sum(), -q.gather(1, following[part]).sum())
                totals[index] += torch.stack([F.kl_div(q, p, reduction="sum", log_target=True), agree, *losses]).cpu()
            progress.current().advance()
    count = sum(len(row) - 1 for row in rows)
    kl, agreement, base_loss, loss = (totals.sum(0) / count).nan_to_num(nan=700, posinf=700).clamp(0, 700).tolist()
    return Closeness(
        tokens=count,
        kl=kl,
        top1_agreement=agreement,
        base_perplexity=math.exp(base_loss),
        perplexity=math.exp(loss),
        perplexity_ratio=math.exp(loss - base_loss),
        kl_by_row=[min(700, total / (len(row) - 1)) for total, row in zip(totals[:, 0].tolist(), rows, strict=True)],
    )
