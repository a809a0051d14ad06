"""The prompts of a load test."""

import random
from typing import Any

from shrinklab.config.serving import LoadConfig
from shrinklab.data import texts
from shrinklab.errors import LabError


def _candidates(rows: list[texts.Row]) -> list[str]:
    """List the distinct prompts in the rows. A conversation gives its first question."""
    if rows[0].get("paragraph") and all(row.get("cut") for row in rows[:-1]):  # a file with one prompt on each line
        return [line for row in rows for line in row["text"].splitlines()]
    asked = [
        next((m["content"] for m in row.get("messages", ()) if m["role"] == "user"), row.get("text")) for row in rows
    ]
    return list(dict.fromkeys(filter(None, asked)))


def choose(rows: list[texts.Row], config: LoadConfig, tokenizer: Any) -> list[str]:
    """Draw a seeded sample of the prompts whose length in tokens is within the limits."""
    candidates, chosen = _candidates(rows), []
    random.Random(config.seed).shuffle(candidates)
    for prompt in candidates:
        if (
            config.min_prompt_tokens
            <= len(tokenizer.encode(prompt, add_special_tokens=False))
            <= config.max_prompt_tokens
        ):
            chosen.append(prompt)
        if len(chosen) == config.num_prompts:
            break
    if not chosen:
        raise LabError(
            f"None of the {len(candidates)} prompts has {config.min_prompt_tokens} to {config.max_prompt_tokens} "
            "tokens. Widen min_prompt_tokens and max_prompt_tokens."
        )
    return chosen
