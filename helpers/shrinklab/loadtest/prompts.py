"""The prompts of a load test."""

import random
from dataclasses import dataclass
from typing import Any

from shrinklab.config.serving import LoadConfig
from shrinklab.data import texts
from shrinklab.errors import LabError

NUMBER_TOKENS = 10  # the most that the number in front of each prompt takes, with a BOS


@dataclass(frozen=True)
class Prompts:
    texts: list[str]
    longest: int  # in tokens, as it is sent


def _candidates(rows: list[texts.Row]) -> list[str]:
    """List the distinct prompts in the rows. A conversation gives its first question."""
    if rows[0].get("paragraph") and all(row.get("cut") for row in rows[:-1]):  # a file with one prompt on each line
        return [line for row in rows for line in row["text"].splitlines()]
    asked = [
        next((m["content"] for m in row.get("messages", ()) if m["role"] == "user"), row.get("text")) for row in rows
    ]
    return list(dict.fromkeys(filter(None, asked)))


def choose(rows: list[texts.Row], config: LoadConfig, tokenizer: Any) -> Prompts:
    """Draw a seeded sample of the prompts whose length in tokens is within the limits."""
    candidates, chosen, longest = _candidates(rows), [], 0
    random.Random(config.seed).shuffle(candidates)
    for prompt in candidates:
        length = len(tokenizer.encode(prompt, add_special_tokens=False))
        if config.min_prompt_tokens <= length <= config.max_prompt_tokens:
            chosen.append(prompt)
            longest = max(longest, length)
        if len(chosen) == config.num_prompts:
            break
    if not chosen:
        raise LabError(
            f"None of the {len(candidates)} prompts has {config.min_prompt_tokens} to {config.max_prompt_tokens} "
            "tokens. Widen min_prompt_tokens and max_prompt_tokens."
        )
    return Prompts(chosen, longest + NUMBER_TOKENS)
