"""Extractive question answering: find the stretch of a passage that answers each question."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

WINDOW, OVERLAP = 384, 128
MAX_QUESTION_TOKENS, MAX_ANSWER_TOKENS = 128, 30
MAX_WINDOWS = 2000
BATCH_TOKENS = 1536


@dataclass(frozen=True)
class Answer:
    text: str
    score: float


class Answerer:
    def __init__(self, model_id: str, int8: bool = False) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(model_id)
        self.model: Any = AutoModelForQuestionAnswering.from_pretrained(
            model_id, dtype=torch.float32, use_safetensors=True
        )
        self.model.eval().requires_grad_(False)
        if int8:
            _quantize(self.model.base_model)

    def answer(self, pairs: list[tuple[str, str]]) -> list[Answer]:
        """One answer for each (question, passage). A long passage is read in windows that overlap."""
        questions, passages = map(list, zip(*pairs, strict=True))
        if max(map(len, self.tokenizer(questions).input_ids)) > MAX_QUESTION_TOKENS:
            raise ValueError(f"A question has over {MAX_QUESTION_TOKENS} tokens. Shorten it.")
        windows = self.tokenizer(
            questions,
            passages,
            truncation="only_second",
            max_length=WINDOW,
            stride=OVERLAP,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )
        if len(windows.input_ids) > MAX_WINDOWS:
            raise ValueError(f"This takes over {MAX_WINDOWS} windows. Send fewer questions or shorter passages.")
        best = [(-torch.inf, Answer("", 0.0))] * len(pairs)
        waiting = sorted(range(len(windows.input_ids)), key=lambda index: -len(windows.input_ids[index]))
        while waiting:  # windows of like length go together, so that little is padding
            count = max(1, BATCH_TOKENS // len(windows.input_ids[waiting[0]]))
            batch, waiting = waiting[:count], waiting[count:]
            fields = {name: [windows[name][index] for index in batch] for name in self.tokenizer.model_input_names}
            output = self.model(**self.tokenizer.pad(fields, return_tensors="pt"))
            for index, start, end in zip(batch, output.start_logits, output.end_logits, strict=True):
                pair = windows["overflow_to_sample_mapping"][index]
                inside = [position for position, part in enumerate(windows.sequence_ids(index)) if part == 1]
                if inside:
                    first, last, strength, score = _best_span(start[inside], end[inside])
                    offsets = windows["offset_mapping"][index]
                    found = Answer(passages[pair][offsets[inside[first]][0] : offsets[inside[last]][1]], score)
                    best[pair] = max(best[pair], (strength, found), key=lambda entry: entry[0])
        return [answer for _, answer in best]


def _best_span(start: torch.Tensor, end: torch.Tensor) -> tuple[int, int, float, float]:
    """Windows are compared by their logits, since even a window without the answer has a likeliest span."""
    sums = start[:, None] + end[None, :]
    allowed = torch.ones_like(sums, dtype=torch.bool).triu().tril(MAX_ANSWER_TOKENS - 1)
    first, last = divmod(int(sums.masked_fill(~allowed, -torch.inf).argmax()), len(end))
    return first, last, float(sums[first, last]), float(start.softmax(0)[first] * end.softmax(0)[last])


class _TokenScaled(torch.nn.Module):
    """torch gives a whole batch of activations one int8 scale, which a few huge tokens would make too coarse for the
    rest. So each token is brought to one size first, and its output is scaled back."""

    def __init__(self, linear: Any) -> None:
        super().__init__()
        self.linear, self.bias, linear.bias = linear, linear.bias, None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        size = x.abs().amax(-1, keepdim=True).clamp_(min=1e-12)
        y = self.linear(x / size).mul_(size)
        return y if self.bias is None else y.add_(self.bias)


def _quantize(encoder: torch.nn.Module) -> None:
    """int8 weights with a scale for each row, and int8 activations with a scale for each token."""
    for name, module in list(encoder.named_modules()):
        if isinstance(module, torch.nn.Linear):
            encoder.set_submodule(name, _TokenScaled(module))
    with warnings.catch_warnings(action="ignore"):
        quantization = torch.ao.quantization
        quantization.quantize_dynamic(
            encoder, {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}, inplace=True
        )
