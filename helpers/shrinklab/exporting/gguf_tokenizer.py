"""A model's tokenizer, chat templates and end tokens as GGUF metadata. What llama.cpp would do otherwise is refused."""

import json
from pathlib import Path
from typing import Any

import gguf

from shrinklab.errors import LabError
from shrinklab.models import loading
from shrinklab.records import JsonObject
from shrinklab.runtime.progress import say
from shrinklab.storage.atomic import read_json

KEYS = gguf.Keys.Tokenizer
# GGUF has no list of end tokens. llama.cpp ends a reply at the token under each of these keys.
END_KEYS = (KEYS.EOS_ID, KEYS.EOT_ID, KEYS.EOM_ID, KEYS.FIM_PAD_ID, KEYS.FIM_REP_ID, KEYS.FIM_SEP_ID)

_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_MARKS = r"| ?[^\s\p{L}\p{N}]+[\r\n]*"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BY_CASE = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*"
# llama.cpp's name for each way of cutting text into words, by its steps and by `ignore_merges`.
SPLITTING = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_WORDS + r"\p{N}{1,3}" + _MARKS + _SPACES,), True): "llama-bpe",
    ((_WORDS + r"\p{N}{1,3}" + _MARKS + _SPACES,), False): "dbrx",
    ((_WORDS + r"\p{N}" + _MARKS + _SPACES,), False): "qwen2",
    ((_BY_CASE + _SPACES,), True): "tekken",
}


def _unlike(what: str) -> LabError:
    return LabError(f"llama.cpp would tokenize text differently: this tokenizer {what}. Serve the model with vLLM.")


def add(writer: gguf.GGUFWriter, folder: Path, config: Any) -> None:
    tokenizer = loading.load_tokenizer(folder)
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    if description["model"]["type"] != "BPE":
        raise _unlike(f"is a {description['model']['type']}, and not a BPE")
    tokens = _add_vocabulary(writer, description, config.vocab_size)
    if description["model"]["byte_fallback"]:
        _add_sentencepiece_rules(writer, description, tokens)
    else:
        _add_byte_level_rules(writer, description)
    _add_special_tokens(writer, tokenizer)
    for key, index in zip(END_KEYS, _end_tokens(folder, config, tokenizer), strict=False):
        writer.add_uint32(key, index)
    if templates := tokenizer.chat_template:
        named = templates if isinstance(templates, dict) else {"default": templates}
        writer.add_chat_template([{"name": name, "template": template} for name, template in named.items()])


def _add_vocabulary(writer: gguf.GGUFWriter, description: JsonObject, size: int) -> list[str]:
    model, found = description["model"], {}
    for token, index in model["vocab"].items():
        is_byte = model["byte_fallback"] and len(token) == 6 and token.startswith("<0x")
        found[index] = token, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for added in description["added_tokens"]:
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            raise _unlike(f"has a rule for the spaces beside {added['content']}")
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        found[added["id"]] = added["content"], kind
    if max(found) >= size:
        raise LabError(
            f"The tokenizer has {max(found) + 1:,} tokens, and config.json a vocab_size of {size:,}. "
            "Restore the tokenizer that came with these weights."
        )
    tokens, types = zip(*(found.get(i, (f"[PAD{i}]", gguf.TokenType.UNUSED)) for i in range(size)), strict=True)
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(types))
    return list(tokens)


def _steps(part: JsonObject | None) -> list[JsonObject]:
    """List the steps of a normalizer or a pre-tokenizer."""
    if part and part["type"] == "Sequence":
        inner = [*part.get("normalizers", ()), *part.get("pretokenizers", ())]
        return [step for each in inner for step in _steps(each)]
    return [part] if part else []


def _add_byte_level_rules(writer: gguf.GGUFWriter, description: JsonObject) -> None:
    for step in _steps(description["normalizer"]):
        if step["type"] != "NFC":  # which changes only an accent that is typed apart from its letter
            raise _unlike(f"normalizes text by {step['type']}")
    rules, steps = [], _steps(description["pre_tokenizer"])
    for step in steps:
        if step["type"] == "ByteLevel":
            if step["add_prefix_space"]:
                raise _unlike("puts a space before the text")
            rules += ["words"] if step["use_regex"] else []
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
            rules.append(step["pattern"].get("Regex"))
        else:
            rules.append("digits" if step.get("individual_digits") else step["type"])
    name = SPLITTING.get((tuple(rules), bool(description["model"]["ignore_merges"])))
    if not name or steps[-1]["type"] != "ByteLevel":
        raise _unlike("cuts text into words by a rule that the export does not know")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])


def _add_sentencepiece_rules(writer: gguf.GGUFWriter, description: JsonObject, tokens: list[str]) -> None:
    prefix = "never"
    for step in _steps(description["normalizer"]) + _steps(description["pre_tokenizer"]):
        if step["type"] == "Metaspace" and not step["split"]:
            prefix = step["prepend_scheme"]
        elif step == {"type": "Prepend", "prepend": "▁"}:
            prefix = "always"
        elif step != {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            raise _unlike(f"prepares text by {step['type']}")
    if prefix == "first":
        say("llama.cpp puts a space after each special token, where this tokenizer puts one only before the text.")
    merges = description["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(prefix != "never")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])  # the highest merges first


def _add_special_tokens(writer: gguf.GGUFWriter, tokenizer: Any) -> None:
    plain, whole = (tokenizer("a", add_special_tokens=special).input_ids for special in (False, True))
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    ways = {(*[bos] * first, *plain, *[eos] * last): (first, last) for first in (False, True) for last in (False, True)}
    if tuple(whole) not in ways:
        raise _unlike("adds tokens other than its BOS and EOS")
    writer.add_add_bos_token(ways[tuple(whole)][0])
    writer.add_add_eos_token(ways[tuple(whole)][1])
    for key, index in {
        KEYS.BOS_ID: bos,
        KEYS.UNK_ID: tokenizer.unk_token_id,
        KEYS.PAD_ID: tokenizer.pad_token_id,
    }.items():
        if index is not None:
            writer.add_uint32(key, index)


def _end_tokens(folder: Path, config: Any, tokenizer: Any) -> list[int]:
    """List the tokens that end a reply in transformers or vLLM. The tokenizer's is first, since templates write it."""
    file = folder / "generation_config.json"
    generation = read_json(file) if file.exists() else {"eos_token_id": config.eos_token_id}
    ends = [*_as_list(tokenizer.eos_token_id), *_as_list(generation.get("eos_token_id"))]
    for text in _as_list(generation.get("stop_strings")):
        if text not in tokenizer.get_added_vocab():
            raise LabError(
                f"GGUF can end a reply only at a token, and {file} ends one at the text {text!r}. Serve the model with "
                "vLLM, or take stop_strings out of the base model's file and send them as each request's `stop`."
            )
        ends.append(tokenizer.get_added_vocab()[text])
    ends = list(dict.fromkeys(ends))
    if outside := [index for index in ends if index not in range(config.vocab_size)]:
        raise LabError(f"{file} ends a reply at the token {outside[0]!r}, which the model lacks. Correct eos_token_id.")
    if not 0 < len(ends) <= len(END_KEYS):
        raise LabError(
            f"GGUF needs 1 to {len(END_KEYS)} tokens that end a reply, and this model has {len(ends)}. "
            f"Correct eos_token_id in {file}, or serve the model with vLLM."
        )
    return ends


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
