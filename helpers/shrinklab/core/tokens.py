"""From rows of text to capped rows of tokens, under one rule for the BOS token."""

import random
from collections.abc import Iterator
from datetime import date
from typing import Any

from shrinklab.core import texts
from shrinklab.core.errors import LabError, first_line
from shrinklab.core.kit import BUNDLED
from shrinklab.core.settings import BUNDLED_TEXT, Settings

HELDOUT_LENGTH = 512
CHARACTERS_PER_TOKEN = 16  # a generous bound, so that a book is not tokenized for the sake of its first page
MIN_DISTINCT_TOKENS = 64
# Granite's chat template, among others, holds today's date. Fix it, or no result could be repeated tomorrow.
UNDATED = {"strftime_now": date(2025, 1, 1).strftime}


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id


def bos_policy(tokenizer: Any) -> str:
    return "one BOS, as the tokenizer adds it" if adds_bos(tokenizer) else "no BOS, as the tokenizer adds none"


def encode(tokenizer: Any, row: texts.Row, length: int) -> list[int]:
    """A chat template places its own special tokens, and so does text that already starts with BOS."""
    if "messages" in row and tokenizer.chat_template:
        try:
            text, special = tokenizer.apply_chat_template(row["messages"], tokenize=False, **UNDATED), False
        except Exception as error:
            raise LabError(f"The chat template refuses a row ({first_line(error)}). Correct its roles.") from error
    else:
        text = texts.as_text(row)
        special = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return tokenizer(text[: length * CHARACTERS_PER_TOKEN], add_special_tokens=special).input_ids[:length]


def _passages(rows: list[texts.Row], length: int) -> Iterator[texts.Row]:
    """Plain text has no rows of its own: join its paragraphs, and cut them into passages that about fill a row."""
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


def sample(tokenizer: Any, rows: list[texts.Row], count: int, length: int, seed: int) -> list[list[int]]:
    passages = list(_passages(rows, length))
    chosen = sorted(random.Random(seed).sample(range(len(passages)), min(count, len(passages))))
    return [ids for index in chosen if len(ids := encode(tokenizer, passages[index], length)) > 1]


def calibration_text(settings: Settings, enough: int = texts.MAX_ROWS) -> list[texts.Row]:
    source = str(BUNDLED / "calibration.jsonl") if settings.calibration_data == BUNDLED_TEXT else None
    return texts.read_rows(source or settings.calibration_data, settings.calibration_split, settings.data_dir, enough)


def heldout_text(settings: Settings, enough: int = texts.MAX_ROWS) -> list[texts.Row]:
    if settings.heldout_data == settings.calibration_data != BUNDLED_TEXT:
        raise LabError("heldout_data is the calibration data, which would flatter the model. Give other text.")
    source = str(BUNDLED / "heldout.jsonl") if settings.heldout_data == BUNDLED_TEXT else None
    return texts.read_rows(source or settings.heldout_data, "test", settings.data_dir, enough)


def calibration_rows(settings: Settings, tokenizer: Any, config: Any) -> list[list[int]]:
    """Refuses text that would leave the Hessians empty, and so turn GPTQ into plain rounding without a word."""
    length = min(settings.max_seq_length, _context(config))
    rows = sample(tokenizer, calibration_text(settings), settings.num_calibration_samples, length, settings.seed)
    phrases = {tuple(row[max(0, end - 4) : end]) for row in rows for end in range(1, len(row) + 1)}
    distinct, needed = len({token for row in rows for token in row}), max(512, config.hidden_size)
    if len(phrases) < needed or distinct < MIN_DISTINCT_TOKENS:
        raise LabError(
            f"Too little or too repetitive calibration text: {sum(map(len, rows)):,} tokens in {len(rows)} rows, with "
            f"{distinct} different tokens and {len(phrases):,} different phrases (needed: {MIN_DISTINCT_TOKENS} and "
            f"{needed:,}). Give more varied calibration_data, or raise num_calibration_samples or max_seq_length."
        )
    return rows


def heldout_rows(settings: Settings, tokenizer: Any, config: Any) -> list[list[int]]:
    """The same rows whatever the seed, so that results stay comparable."""
    length = min(HELDOUT_LENGTH, _context(config))
    rows = sample(tokenizer, heldout_text(settings), settings.num_heldout_samples, length, seed=0)
    if sum(map(len, rows)) < 128:
        raise LabError("The held-out text has under 128 tokens, too few to judge by. Give more heldout_data.")
    return rows


def _context(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or 2048
