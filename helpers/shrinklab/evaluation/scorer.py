"""The model that lm-eval asks through transformers. It reads a question once for all of its choices."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch

from shrinklab import compat
from shrinklab.models import families
from shrinklab.runtime import progress

HFLM: Any = compat.extensible_hflm()
BATCH_SIZE = 16
BATCH_TOKENS = 1024
SLICE = 256


@dataclass
class _Question:
    """A context followed by all of its answers, in one row. Each answer sees the context and itself."""

    tokens: list[int]
    positions: list[int]
    branches: list[int]
    scored: list[tuple[int, int, int]] = field(default_factory=list)  # column, the token it should give, request


class SharedPrefixLM(HFLM):
    """lm-eval's transformers model. It reads a question once for all choices, and makes only the logits it needs."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__(pretrained=model, tokenizer=tokenizer, batch_size=BATCH_SIZE)

    def generate_batch(self, context: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        result = super().generate_batch(context, *args, **kwargs)
        progress.current().advance(len(context))
        return result

    def generate_until(self, requests: list[Any], **kwargs: Any) -> list[str]:
        progress.current().expect(len(requests), "questions")
        # On a CPU, copying a padded batch's cache costs what batching saves, and every answer waits for the longest.
        with patch.object(self, "batch_size_per_gpu", 1 if self.device.type == "cpu" else BATCH_SIZE):
            return super().generate_until(requests, **kwargs)

    @torch.no_grad()
    def score_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        window = min(self.max_length, getattr(self.config, "sliding_window", None) or self.max_length)
        if self.config.model_type not in families.FAMILIES or any(len(a) + len(b) > window for _, a, b in requests):
            return super().score_tokens(requests, **kwargs)
        questions = sorted(_questions(requests), key=lambda question: -len(question.tokens))
        progress.current().expect(len(questions), "questions")
        totals, misses = torch.zeros(2, len(requests), dtype=torch.float64)
        while questions:
            count = max(1, BATCH_TOKENS * (8 if self.device.type == "cuda" else 1) // len(questions[0].tokens))
            batch, questions = questions[:count], questions[count:]
            for request, logprob, missed in self._score(batch):
                totals.index_add_(0, request, logprob.double())
                misses.index_add_(0, request, missed.double())
            progress.current().advance(len(batch))
        return list(zip(totals.tolist(), (misses == 0).tolist(), strict=True))

    def _score(self, batch: list[_Question]) -> Iterator[tuple[torch.Tensor, ...]]:
        def padded(rows: list[list[int]], fill: int) -> torch.Tensor:
            return torch.tensor([row + [fill] * (len(rows[0]) - len(row)) for row in rows], device=self.device)

        branches = padded([question.branches for question in batch], -1)
        visible = ((branches[:, None, :] == 0) | (branches[:, None, :] == branches[:, :, None])).tril()
        hidden = (
            families.of(self.model)
            .decoder_of(self.model)(
                input_ids=padded([question.tokens for question in batch], 0),
                position_ids=padded([question.positions for question in batch], 0),
                attention_mask=visible[:, None],
                use_cache=False,
            )
            .last_hidden_state
        )
        wanted = torch.tensor([(row, *entry) for row, question in enumerate(batch) for entry in question.scored])
        for part in wanted.to(self.device).split(SLICE):
            row, column, token, request = part.T
            logits = self.model.get_output_embeddings()(hidden[row, column]).float() / getattr(
                self.config, "logits_scaling", 1
            )
            logprob = logits.gather(1, token[:, None])[:, 0] - logits.logsumexp(-1)
            yield request.cpu(), logprob.cpu(), (logits.argmax(-1) != token).cpu()


def _questions(requests: list[Any]) -> Iterator[_Question]:
    open_rows: dict[tuple[int, ...], _Question] = {}
    for index, (_, context, answer) in enumerate(requests):
        key, length = tuple(context), len(context)
        if key in open_rows and len(open_rows[key].tokens) + len(answer) > length + BATCH_TOKENS:
            yield open_rows.pop(key)
        row = open_rows.setdefault(key, _Question(list(context), list(range(length)), [0] * length))
        columns = [length - 1, *range(len(row.tokens), len(row.tokens) + len(answer) - 1)]
        row.scored += [(column, token, index) for column, token in zip(columns, answer, strict=True)]
        row.tokens += answer[:-1]
        row.positions += range(length, length + len(answer) - 1)
        row.branches += [index + 1] * (len(answer) - 1)
    yield from open_rows.values()
