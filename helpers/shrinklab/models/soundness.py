"""Checks that a source model's files agree with each other, and that its weights are finite. They need no torch."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from shrinklab.errors import LabError
from shrinklab.models import families, model_folder
from shrinklab.models.model_folder import Tensor
from shrinklab.records import JsonObject
from shrinklab.storage.atomic import read_json

# For each float type: the unsigned integer of its size, and its exponent's bits, which are all set in NaN and infinity.
EXPONENTS = {"BF16": ("<u2", 0x7F80), "F16": ("<u2", 0x7C00), "F32": ("<u4", 0x7F800000)}
# Placeholders, which a processor puts where a picture or a sound goes. Gemma 3 1B has one beyond its embedding.
PLACEHOLDER = re.compile(r"<\W*(image|video|audio)[_a-z]*\W*>")
# For the ends of tensors' names: the axis, and the settings whose product is its length.
SIZES: dict[str, tuple[tuple[Any, ...], ...]] = {
    "embed_tokens.weight": ((0, "vocab_size"), (1, "hidden_size")),
    "lm_head.weight": ((0, "vocab_size"),),
    "self_attn.k_proj.weight": ((0, "num_key_value_heads", "head_dim"),),
    "self_attn.o_proj.weight": ((1, "num_attention_heads", "head_dim"),),
    "mlp.down_proj.weight": ((1, "intermediate_size"),),
}


def require_sound(folder: Path) -> None:
    """Refuse a model that a later stage would fail on, naming the file and the tensor or setting."""
    config = model_folder.text_config(read_json(folder / "config.json"))
    stored = model_folder.tensors(folder)
    _require_index_matches(folder, stored)
    _require_whole_experts(folder, stored)
    if config.get("model_type") in families.FAMILIES:  # loading checks any other architecture's shapes
        language = [tensor for tensor in stored if not families.is_beside_the_decoder(tensor.name)]
        _require_layer_count(folder, config, language)
        _require_sizes(folder, config, language)
    if embedding := model_folder.embedding(stored):
        _require_tokenizer_fits(folder, embedding)
        _require_token_ids_fit(folder, embedding)
        head = model_folder.head(stored)
        if config.get("tie_word_embeddings") and head and not model_folder.same_values(head, embedding):
            raise tied_head_differs(folder, head.name)
    for tensor in stored:
        if tensor.dtype in EXPONENTS and not model_folder.is_recomputed(tensor.name) and not _is_finite(tensor):
            raise LabError(
                f"{tensor.name} in {tensor.path} holds NaN or infinite values. "
                "Use a checkpoint from before its training diverged, or one saved in bfloat16."
            )


def tied_head_differs(folder: Path, name: str) -> LabError:
    return LabError(
        f"{folder / 'config.json'} ties the output layer to the embeddings, but a different {name} is stored, which "
        "transformers would use and vLLM would not. Set tie_word_embeddings to false there."
    )


def _require_index_matches(folder: Path, stored: list[Tensor]) -> None:
    remedy = "Its shards come from different saves: get a whole copy of one."
    for name, count in Counter(tensor.name for tensor in stored).items():
        if count > 1:
            raise LabError(f"{folder} stores {name} in {count} shards. {remedy}")
    if not stored:
        raise LabError(f"The safetensors of {folder} hold no tensors. Save the model again.")
    if not (folder / "model.safetensors").exists():
        held = {tensor.name: tensor.path.name for tensor in stored}
        for name, shard in read_json(folder / model_folder.INDEX)["weight_map"].items():
            if held.get(name) != shard:
                raise LabError(f"{folder / model_folder.INDEX} puts {name} in {shard}, which lacks it. {remedy}")


def _require_whole_experts(folder: Path, stored: list[Tensor]) -> None:
    """Require each expert to have the tensors of the one before it, and the reverse. transformers stacks them."""
    shapes = {tensor.name: tensor.shape for tensor in stored}
    parts = [found.groups() for name in shapes if (found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(.*)", name))]
    present = {(mixture, int(index)) for mixture, index, _ in parts}
    for mixture, index, rest in parts:
        name, number = f"{mixture}.{index}.{rest}", int(index)
        for neighbour in (number - 1, number + 1):
            expected = 0 <= neighbour < number or (mixture, neighbour) in present
            if expected and shapes.get(other := f"{mixture}.{neighbour}.{rest}") != shapes[name]:
                raise LabError(f"{folder} has {name}, but no {other} of its shape. Get a whole copy of the model.")


def _require_layer_count(folder: Path, config: JsonObject, stored: list[Tensor]) -> None:
    found = {tensor.block for tensor in stored} - {None}
    stated = config.get("num_hidden_layers")
    if isinstance(stated, int) and not stated <= len(found) <= stated + (config.get("num_nextn_predict_layers") or 0):
        raise _disagreement(folder, f"num_hidden_layers {stated}", f"the weights have {len(found)} blocks")


def _require_sizes(folder: Path, config: JsonObject, stored: list[Tensor]) -> None:
    """Compare shapes with the settings that config.json states. Loading checks those that it leaves to defaults."""
    for tensor in stored:
        for axis, *names in next((sizes for end, sizes in SIZES.items() if tensor.name.endswith(end)), ()):
            first, second, *_ = (*(config.get(name) for name in names), 1)
            if (
                isinstance(first, int)
                and isinstance(second, int)
                and tensor.shape[axis : axis + 1] != (first * second,)
            ):
                stated = " and ".join(f"{name} {config[name]}" for name in names)
                raise _disagreement(folder, stated, f"{tensor.name} has the shape {list(tensor.shape)}")


def _disagreement(folder: Path, stated: str, found: str) -> LabError:
    return LabError(
        f"{folder / 'config.json'} has {stated}, but {found}. Use the config.json that was saved with them."
    )


def _require_tokenizer_fits(folder: Path, embedding: Tensor) -> None:
    for name, tokens in _vocabularies(folder).items():
        beyond = sorted((i, token) for token, i in tokens.items() if i >= embedding.shape[0])
        if beyond := [(i, token) for i, token in beyond if not PLACEHOLDER.fullmatch(token)]:
            raise LabError(
                f"The tokenizer in {folder / name} is larger than the model's vocabulary: {beyond[0][1]!r} has the id "
                f"{beyond[0][0]}, and {embedding.name} has {embedding.shape[0]} rows (vocab_size). Use the tokenizer "
                "that the model was trained with, or call resize_token_embeddings and save the model again."
            )


def _vocabularies(folder: Path) -> dict[str, dict[str, int]]:
    """Return the id of each token, by the file that gives it."""
    found = {name: read_json(folder / name) for name in ("vocab.json", "added_tokens.json") if (folder / name).exists()}
    if (path := folder / "tokenizer.json").exists():
        content = read_json(path)
        vocabulary = content.get("model", {}).get("vocab", {})
        if isinstance(vocabulary, list):  # a unigram model lists tokens with their scores
            vocabulary = {token: index for index, (token, _) in enumerate(vocabulary)}
        found = {path.name: vocabulary | {each["content"]: each["id"] for each in content.get("added_tokens", [])}}
    if (path := folder / "tokenizer_config.json").exists():
        added = read_json(path).get("added_tokens_decoder", {})
        found[path.name] = {each["content"]: int(index) for index, each in added.items()}
    return found


def _require_token_ids_fit(folder: Path, embedding: Tensor) -> None:
    """Check the special tokens' ids. A negative one is an old way to say that there is none."""
    for path in (folder / "config.json", folder / "generation_config.json"):
        config = model_folder.text_config(read_json(path)) if path.exists() else {}
        for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
            for value in config[name] if isinstance(config.get(name), list) else [config.get(name) or 0]:
                if not isinstance(value, int) or value >= embedding.shape[0]:
                    raise LabError(
                        f"{path} has {name} {value!r}, but the model's ids end at {embedding.shape[0] - 1}. "
                        "Set it to the id that the tokenizer gives that token."
                    )


def _is_finite(tensor: Tensor) -> bool:
    import numpy

    dtype, exponent = EXPONENTS[tensor.dtype]
    return all((numpy.frombuffer(chunk, dtype) & exponent).max() < exponent for chunk in tensor.chunks())
