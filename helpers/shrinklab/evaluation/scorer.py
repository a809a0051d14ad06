"""The model that lm-eval asks through transformers. It reads a question once for all of its choices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from shrinklab import compat
from shrinklab.models import families
from shrinklab.models.footprint import BATCH_SIZE
from shrinklab.runtime import memory, progress

HFLM: Any = compat.extensible_hflm()
BATCH_TOKENS = 1024
GPU_BATCH_TOKENS = 8192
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
        super().__init__(pretrained=model, tokenizer=tokenizer, backend="causal", batch_size=BATCH_SIZE)
        self._text_config = model.config.get_text_config()

    def generate_until(self, requests: list[Any], **kwargs: Any) -> list[str]:
        """Answer the longest prompts first, so that a batch that is too large for the GPU is found at once."""
        progress.current().expect(len(requests), "questions")
        generate, prompts = super().generate_until, [request.args[0] for request in requests]
        order = sorted(range(len(requests)), key=lambda index: (-len(self.tok_encode(prompts[index])), prompts[index]))
        # On a CPU, copying a padded batch's cache costs what batching saves, and every answer waits for the longest.
        size, answers = 1 if self.device.type == "cpu" else BATCH_SIZE, [""] * len(requests)

        def answer(batch: Sequence[int]) -> list[str]:
            return generate([requests[index] for index in batch], disable_tqdm=True)

        for batch, texts in memory.in_batches(order, lambda _: size, answer):
            for index, text in zip(batch, texts, strict=True):
                answers[index] = text
            progress.current().advance(len(batch))
        return answers

    @torch.no_grad()
    def score_tokens(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        window = min(self.max_length, getattr(self._text_config, "sliding_window", None) or self.max_length)
        if not families.shares_prefixes(self.config) or any(len(a) + len(b) > window for _, a, b in requests):
            return self._score_separately(requests, **kwargs)
        questions = sorted(_questions(requests), key=lambda question: -len(question.tokens))
        progress.current().expect(len(questions), "questions")
        totals, misses = torch.zeros(2, len(requests), dtype=torch.float64)
        tokens = BATCH_TOKENS if self.device.type == "cpu" else GPU_BATCH_TOKENS
        for batch, parts in memory.in_batches(questions, lambda first: tokens // len(first.tokens), self._score):
            for request, logprob, missed in parts:
                totals.index_add_(0, request, logprob.double())
                misses.index_add_(0, request, missed.double())
            progress.current().advance(len(batch))
        return list(zip(totals.tolist(), (misses == 0).tolist(), strict=True))

    def _score_separately(self, requests: list[Any], **kwargs: Any) -> list[tuple[float, bool]]:
        """Score each choice as a row of its own, as lm-eval does. That suits any architecture and length."""
        score = partial(super().score_tokens, **kwargs)
        if self.device.type == "cpu":
            return score(requests)
        return [each for _, scores in memory.in_batches(requests, lambda _: BATCH_SIZE, score) for each in scores]

    def _score(self, batch: Sequence[_Question]) -> list[tuple[torch.Tensor, ...]]:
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
        parts: list[tuple[torch.Tensor, ...]] = []
        for part in wanted.to(self.device).split(SLICE):
            row, column, token, request = part.T
            logits = self.model.get_output_embeddings()(hidden[row, column]).float() / getattr(
                self._text_config, "logits_scaling", 1
            )
            logprob = logits.gather(1, token[:, None])[:, 0] - logits.logsumexp(-1)
            parts.append((request.cpu(), logprob.cpu(), (logits.argmax(-1) != token).cpu()))
        return parts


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
