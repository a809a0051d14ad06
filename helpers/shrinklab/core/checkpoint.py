"""A model folder as files: what it holds, read from headers, with no tensor library."""

import hashlib
import json
import math
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from shrinklab.core.errors import LabError
from shrinklab.core.workspace import Record, read_json

PROVENANCE = "shrinklab.json"
COMPANIONS = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt", "LICENSE*", "NOTICE*")
GROUP_SIZES = (128, 64, 32)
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
    """The safetensors files that transformers would load."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return list(folder.glob("model.safetensors"))
    return [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]


def tensors(folder: Path) -> list[Tensor]:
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


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def visible_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if "/." not in f"/{path.relative_to(folder)}" and path.is_file())


def made_files(folder: Path) -> list[Path]:
    """The files that the kit wrote into a quantized model's folder, with the one that says so last."""
    names = read_json(folder / PROVENANCE)["files"]
    return [path for path in visible_files(folder) if path.relative_to(folder).as_posix() in names] + [
        folder / PROVENANCE
    ]


def added_files(folder: Path) -> list[Path]:
    return sorted(set(visible_files(folder)) - set(made_files(folder)))


def digests(folder: Path, paths: list[Path] | None = None) -> dict[str, str]:
    """The SHA-256 of the given files, or of every visible one, by path within the folder."""
    paths = visible_files(folder) if paths is None else sorted(paths)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip((path.relative_to(folder).as_posix() for path in paths), pool.map(sha256, paths), strict=True))


def companion_files(folder: Path) -> list[Path]:
    """Tokenizer, chat templates, configs and licence."""
    patterns = (*COMPANIONS, "additional_chat_templates/*.jinja")
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if not path.name.startswith(".")})


def model_files(folder: Path) -> list[Path]:
    return [path for path in companion_files(folder) + weight_files(folder) if path.exists()]


def fitting_group_sizes(weights: list[Tensor]) -> list[int]:
    return [size for size in GROUP_SIZES if all(t.shape[1] % size == 0 for t in weights if t.quantizable)]


def predicted_bytes(weights: list[Tensor], scheme: str, group_size: int | None = None) -> int:
    """The size of the tensors after quantizing. Scales keep the source's dtype."""
    total = 0
    for tensor in weights:
        if not tensor.quantizable:
            total += tensor.bytes
            continue
        count = math.prod(tensor.shape)
        scales = count // group_size if scheme == "int4" and group_size else tensor.shape[0]
        total += (count // 2 if scheme == "int4" else count) + scales * tensor.bytes // count
    return total


def loaded_tensors(folder: Path) -> list[Tensor]:
    """The tensors that loading keeps: a stored copy of a tied head is dropped."""
    tied = read_json(folder / "config.json").get("tie_word_embeddings")
    return [tensor for tensor in tensors(folder) if not (tied and tensor.name == "lm_head.weight")]


def describe(folder: Path) -> Record:
    weights = loaded_tensors(folder)
    parts: dict[str, int] = {}
    for tensor in weights:
        parts[tensor.part] = parts.get(tensor.part, 0) + tensor.bytes
    groups = fitting_group_sizes(weights)
    schemes = ["int8", "fp8", "int4"] if groups else ["int8", "fp8"]
    return {
        "parameters": sum(math.prod(tensor.shape) for tensor in weights),
        "dtype": max(weights, key=lambda tensor: tensor.bytes).dtype,
        "bytes": sum(parts.values()),
        "bytes_by_part": parts,
        "group_sizes": groups,
        "predicted_bytes": {scheme: predicted_bytes(weights, scheme, max(groups, default=None)) for scheme in schemes},
    }
