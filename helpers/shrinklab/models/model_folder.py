"""What a model's folder holds, read from its safetensors headers with no tensor library."""

import builtins
import json
import math
import operator
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from shrinklab.config.schemes import Scheme, all_group_sizes
from shrinklab.errors import LabError
from shrinklab.models import families
from shrinklab.records import JsonObject
from shrinklab.storage.atomic import read_json

COMPANIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "LICENSE*", "NOTICE*")
INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000
FUSED_PROJECTIONS = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.up_proj": ("up_proj",),
    "experts.down_proj": ("down_proj",),
    "input_linear.weight": ("gate_proj", "up_proj"),
    "output_linear.weight": ("down_proj",),
}
FUSED_EXPERTS = re.compile(rf"(.*)\.({'|'.join(FUSED_PROJECTIONS)})")


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int
    path: Path
    offset: int  # of its values within the file
    left_alone: bool = False  # by its family's row, or because the model does not read it

    @property
    def block(self) -> int | None:
        """The index of the block that it is in."""
        found = re.search(r"\.(\d+)\.", self.name)
        return int(found[1]) if found else None

    @property
    def part(self) -> str:
        if families.TOWERS.search(self.name):
            return "vision tower"
        if len(self.shape) < 2:
            return "norms and biases"
        if self.block is None:
            return "embeddings"
        if not self.quantizable:
            return "routers, gates and others"
        return "attention" if re.search("attn|attention|mamba", self.name) else "mlp"

    @property
    def quantizable(self) -> bool:
        return not self.left_alone and self.block is not None and len(self.shape) == 2 and self.name.endswith(".weight")

    def chunks(self) -> Iterator[builtins.bytes]:
        """Read its values, a megabyte at a time."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for left in range(self.bytes, 0, -(2**20)):
                yield file.read(min(left, 2**20))


def weight_files(folder: Path) -> list[Path]:
    """List the safetensors files that transformers would load."""
    index = folder / INDEX
    if (folder / "model.safetensors").exists() or not index.exists():
        return list(folder.glob("model.safetensors"))
    return [folder / name for name in shard_names(index)]


def shard_names(index: Path) -> list[str]:
    content = read_json(index)
    if not isinstance(content, dict) or not isinstance(content.get("weight_map"), dict):
        raise LabError(f"{index} has no weight_map. Get a whole copy of the model.")
    return sorted(set(map(str, content["weight_map"].values())))


def tensors(folder: Path) -> list[Tensor]:
    """List the stored tensors, and refuse a file that is missing or cut short."""
    found = []
    for path in weight_files(folder):
        try:
            with path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(min(length, MAX_HEADER_BYTES)))
            header.pop("__metadata__", None)
            listed = [
                Tensor(name, entry["dtype"], tuple(entry["shape"]), end - start, path, 8 + length + start)
                for name, entry in header.items()
                for start, end in [entry["data_offsets"]]
            ]
            if 8 + length + sum(tensor.bytes for tensor in listed) != path.stat().st_size:
                raise ValueError("wrong length")
        except (OSError, ValueError, KeyError, struct.error):
            raise LabError(f"{path} is missing, cut short or not safetensors. Fetch or make the model again.") from None
        found += listed
    return found


def companion_files(folder: Path) -> list[Path]:
    """List the files that go with the weights: tokenizer, chat templates, configs and licence."""
    patterns = (*COMPANIONS, "additional_chat_templates/*.jinja")
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")})


def model_files(folder: Path) -> list[Path]:
    return [path for path in companion_files(folder) + weight_files(folder) if path.exists()]


def text_config(config: JsonObject) -> JsonObject:
    """Return a config.json with the language model's settings at the top, where a vision-language model nests them."""
    return config | (config.get("text_config") or {}) | {"model_type": config.get("model_type")}


def embedding(stored: list[Tensor]) -> Tensor | None:
    return _language_tensor(stored, r"(embed_tokens|embed_in|wte|word_embeddings|backbone\.embeddings)\.weight$")


def head(stored: list[Tensor]) -> Tensor | None:
    return _language_tensor(stored, r"(lm_head|embed_out)\.weight$")


def _language_tensor(stored: list[Tensor], pattern: str) -> Tensor | None:
    matching = (tensor for tensor in stored if re.search(pattern, tensor.name) and len(tensor.shape) == 2)
    return next(
        (each for each in matching if each.block is None and not families.is_beside_the_decoder(each.name)), None
    )


def same_values(first: Tensor, second: Tensor) -> bool:
    return first.bytes == second.bytes and all(map(operator.eq, first.chunks(), second.chunks()))


def is_recomputed(name: str) -> bool:
    """Tell whether this is a buffer that older transformers stored, and that every reader now computes for itself."""
    return bool(re.search(r"(rotary_emb\.\w+|\.position_ids|(attn|attention)\.(bias|masked_bias|causal_mask))$", name))


def loaded_tensors(folder: Path) -> list[Tensor]:
    """List a source's tensors as its checkpoint will hold them: a tied output layer once, and each expert by itself."""
    config, stored = text_config(read_json(folder / "config.json")), tensors(folder)
    family, blocks = families.or_defaults(config["model_type"]), config.get("num_hidden_layers", math.inf)
    table, copy = embedding(stored), head(stored)
    if not (table and copy and (config.get("tie_word_embeddings") or same_values(table, copy))):
        copy = None
    found = []
    for tensor in stored:
        if tensor is copy or is_recomputed(tensor.name):
            continue
        if family.leaves_unquantized(tensor.name.removesuffix(".weight")) or (tensor.block or 0) >= blocks:
            found.append(replace(tensor, left_alone=True))
        elif len(tensor.shape) == 3 and "hidden_size" in config and (fused := FUSED_EXPERTS.fullmatch(tensor.name)):
            found += _expert_matrices(tensor, fused[1], FUSED_PROJECTIONS[fused[2]], config["hidden_size"])
        else:
            found.append(tensor)
    return found


def _expert_matrices(fused: Tensor, mixture: str, projections: tuple[str, ...], hidden: int) -> list[Tensor]:
    """Describe each matrix of a tensor that stacks all experts. Some families stack them transposed."""
    count = fused.shape[0] * len(projections)
    width = math.prod(fused.shape) // (count * hidden)
    shape = (hidden, width) if projections == ("down_proj",) else (width, hidden)
    return [
        replace(fused, name=f"{mixture}.experts.{index}.{name}.weight", shape=shape, bytes=fused.bytes // count)
        for index in range(fused.shape[0])
        for name in projections
    ]


def fitting_group_sizes(weights: list[Tensor]) -> list[int]:
    """List the group sizes that divide the input width of every quantizable layer, largest first."""
    widths = {tensor.shape[1] for tensor in weights if tensor.quantizable}
    return [size for size in all_group_sizes() if all(width % size == 0 for width in widths)]


def predicted_bytes(weights: list[Tensor], scheme: Scheme, group_size: int | None) -> int:
    """Predict the size of the tensors after quantizing. Scales keep the source's dtype."""
    total = 0
    for tensor in weights:
        if tensor.quantizable:
            rows, columns = tensor.shape
            total += scheme.stored_bytes(rows, columns, group_size, scale_bytes=tensor.bytes // (rows * columns))
        else:
            total += tensor.bytes
    return total
