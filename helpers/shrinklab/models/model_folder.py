"""What a model's folder holds, read from its safetensors headers with no tensor library."""

import json
import re
import struct
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from shrinklab.config.schemes import Scheme, all_group_sizes
from shrinklab.errors import LabError
from shrinklab.storage.atomic import read_json

COMPANIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "LICENSE*", "NOTICE*")
MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    bytes: int

    @property
    def part(self) -> str:
        if len(self.shape) < 2:
            return "norms and biases"
        if not re.search(r"\.\d+\.", self.name):
            return "embeddings"
        return "attention" if re.search("attn|attention", self.name) else "mlp"

    @property
    def quantizable(self) -> bool:
        return self.part in ("attention", "mlp") and len(self.shape) == 2 and self.name.endswith(".weight")


def weight_files(folder: Path) -> list[Path]:
    """List the safetensors files that transformers would load."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return list(folder.glob("model.safetensors"))
    return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]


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
                Tensor(name, entry["dtype"], tuple(entry["shape"]), entry["data_offsets"][1] - entry["data_offsets"][0])
                for name, entry in header.items()
            ]
            if 8 + length + sum(tensor.bytes for tensor in listed) != path.stat().st_size:
                raise ValueError("wrong length")
        except (OSError, ValueError, struct.error):
            raise LabError(f"{path} is missing, cut short or not safetensors. Fetch or make the model again.") from None
        found += listed
    return found


def companion_files(folder: Path) -> list[Path]:
    """List the files that go with the weights: tokenizer, chat templates, configs and licence."""
    patterns = (*COMPANIONS, "additional_chat_templates/*.jinja")
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")})


def model_files(folder: Path) -> list[Path]:
    return [path for path in companion_files(folder) + weight_files(folder) if path.exists()]


def loaded_tensors(folder: Path) -> list[Tensor]:
    """List the tensors that loading keeps, which leaves out a stored copy of a tied lm_head."""
    tied = read_json(folder / "config.json").get("tie_word_embeddings")
    return [tensor for tensor in tensors(folder) if not (tied and tensor.name == "lm_head.weight")]


def fitting_group_sizes(weights: list[Tensor]) -> list[int]:
    """List the group sizes that divide the input width of every quantizable layer, largest first."""
    widths = {tensor.shape[1] for tensor in weights if tensor.quantizable}
    return [size for size in all_group_sizes() if all(width % size == 0 for width in widths)]


def predicted_bytes(weights: list[Tensor], scheme: Scheme, group_size: int | None, ignore: Collection[str] = ()) -> int:
    """Predict the size of the tensors after quantizing all layers but `ignore`. Scales keep the source's dtype."""
    total = 0
    for tensor in weights:
        if tensor.quantizable and tensor.name.removesuffix(".weight") not in ignore:
            rows, columns = tensor.shape
            total += scheme.stored_bytes(rows, columns, group_size, scale_bytes=tensor.bytes // (rows * columns))
        else:
            total += tensor.bytes
    return total
