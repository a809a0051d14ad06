"""The prompts of a load test."""

import random
from typing import Any

from shrinklab.core import texts
from shrinklab.core.errors import LabError
from shrinklab.core.kit import BUNDLED
from shrinklab.core.settings import BUNDLED_TEXT, Settings


def _candidates(settings: Settings) -> list[str]:
    """A conversation gives its first question, and a text file its paragraphs."""
    if settings.prompts_data == BUNDLED_TEXT:
        rows = [
            row for name in ("calibration", "heldout") for row in texts.read_rows(str(BUNDLED / f"{name}.jsonl"), "")
        ]
        rows += [{"text": row["question"]} for row in texts.read_table(BUNDLED / "quiz.jsonl")]
    else:
        rows = texts.read_rows(settings.prompts_data, "train", settings.data_dir)
    if len(rows) == 1 and rows[0].get("paragraph"):  # a file with one prompt on each line
        return rows[0]["text"].splitlines()
    asked = [
        next((m["content"] for m in row.get("messages", ()) if m["role"] == "user"), row.get("text")) for row in rows
    ]
    return list(dict.fromkeys(filter(None, asked)))


def choose(settings: Settings, tokenizer: Any) -> list[str]:
    """A seeded sample of those whose length in tokens is within the limits."""
    candidates, chosen = _candidates(settings), []
    random.Random(settings.seed).shuffle(candidates)
    for prompt in candidates:
        if (
            settings.min_prompt_tokens
            <= len(tokenizer.encode(prompt, add_special_tokens=False))
            <= settings.max_prompt_tokens
        ):
            chosen.append(prompt)
        if len(chosen) == settings.num_prompts:
            break
    if not chosen:
        raise LabError(
            f"None of the {len(candidates)} prompts has {settings.min_prompt_tokens} to {settings.max_prompt_tokens} "
            "tokens. Widen min_prompt_tokens and max_prompt_tokens."
        )
    return chosen
