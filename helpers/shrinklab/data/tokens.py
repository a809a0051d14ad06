"""Turning rows of text into rows of tokens of a capped length, with one rule for the BOS token."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shrinklab.config.job import CalibrationConfig
from shrinklab.data import chats, texts
from shrinklab.data.chats import FIXED_DATE as FIXED_DATE
from shrinklab.errors import LabError

HELDOUT_LENGTH = 512
CHARACTERS_PER_TOKEN = 16  # a generous bound, so that a book is not tokenized for the sake of its first page
MIN_DISTINCT_TOKENS = 64


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id


def bos_policy(tokenizer: Any) -> str:
    return "one BOS, as the tokenizer adds it" if adds_bos(tokenizer) else "no BOS, as the tokenizer adds none"


def encode(tokenizer: Any, row: texts.Row, length: int) -> list[int]:
    """Tokenize a row. No BOS is added to a chat, whose template places its own, or to text that starts with one."""
    if "messages" in row and (tokenizer.chat_template or "text" not in row):
        text = chats.render(tokenizer, row)
    else:
        text = row["text"]
    templated = "messages" in row and tokenizer.chat_template
    special = not templated and not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return tokenizer(text[: length * CHARACTERS_PER_TOKEN], add_special_tokens=special).input_ids[:length]


def _passages(rows: list[texts.Row], length: int) -> Iterator[texts.Row]:
    """Join the paragraphs of plain text, and cut them into passages of about `length` tokens. Other rows stay."""
    size, held = length * 5, ""
    for row in rows:
        if not row.get("paragraph"):
            yield row
            continue
        held, start = f"{held}\n\n{row['text']}".lstrip(), 0
        while len(held) - start >= size:
            end = max(held.rfind(" ", start, start + size), start + size // 2)
            yield {"text": held[start:end].strip()}
            start = end
        held = held[start:]
    if held.strip():
        yield {"text": held.strip()}


def _draw(rows: list[texts.Row], count: int, length: int, seed: int) -> list[texts.Row]:
    passages = list(_passages(rows, length))
    chosen = sorted(random.Random(seed).sample(range(len(passages)), min(count, len(passages))))
    return [passages[index] for index in chosen]


def sample(tokenizer: Any, rows: list[texts.Row], count: int, length: int, seed: int) -> list[list[int]]:
    return [ids for row in _draw(rows, count, length, seed) if len(ids := encode(tokenizer, row, length)) > 1]


@dataclass(frozen=True)
class CalibrationText:
    config: CalibrationConfig
    rows: list[texts.Row]

    def tokenize(self, tokenizer: Any, model_config: Any) -> list[list[int]]:
        """Draw and tokenize the calibration rows.

        Refuses text that would leave the Hessians nearly empty, which silently turns GPTQ into plain rounding.
        """
        length = min(self.config.max_seq_length, _context_length(model_config))
        rows = sample(tokenizer, self.rows, self.config.num_calibration_samples, length, self.config.seed)
        phrases = {tuple(row[max(0, end - 4) : end]) for row in rows for end in range(1, len(row) + 1)}
        distinct, needed = (
            len({token for row in rows for token in row}),
            max(512, model_config.get_text_config().hidden_size),
        )
        if len(phrases) < needed or distinct < MIN_DISTINCT_TOKENS:
            raise LabError(
                f"Too little or too repetitive calibration text: {sum(map(len, rows)):,} tokens in {len(rows)} rows, "
                f"with {distinct} different tokens and {len(phrases):,} different phrases (needed: "
                f"{MIN_DISTINCT_TOKENS} and {needed:,}). Give more varied calibration_data, or raise "
                "num_calibration_samples or max_seq_length."
            )
        return rows


@dataclass(frozen=True)
class HeldoutText:
    source: str
    samples: int
    rows: list[texts.Row]
    checked_against: str | None = None  # the calibration text that it was compared with
    left_out: int = 0  # rows that were found there

    def passages(self) -> list[texts.Row]:
        """Draw the held-out rows. They do not depend on `seed`, so that results stay comparable."""
        return _draw(self.rows, self.samples, HELDOUT_LENGTH, seed=0)

    def tokenize(self, tokenizer: Any, model_config: Any) -> list[list[int]]:
        """Draw and tokenize the held-out rows."""
        length = min(HELDOUT_LENGTH, _context_length(model_config))
        rows = sample(tokenizer, self.passages(), self.samples, length, seed=0)
        if sum(map(len, rows)) < 128:
            raise LabError("The held-out text has under 128 tokens, too few to judge by. Give more heldout_data.")
        return rows


def _context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2048
