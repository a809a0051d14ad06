"""Base models, recipes and quantized checkpoints."""

import math
import re
from pathlib import Path
from typing import Any

from pydantic import field_validator

from shrinklab.records import Digests, Record, StageResult, Versioned
from shrinklab.runtime.digests import fingerprint


class ModelIdentity(Record):
    model_id: str
    revision: str | None  # the Hub's commit, or a fingerprint of the objects in S3
    digest: str  # of the files' content
    architecture: str


class SourceModel(Versioned, ModelIdentity):
    """The result of `download`: a base model on disk."""

    path: Path
    model_type: str | None
    parameters: int
    dtype: str
    bytes: int
    bytes_by_part: dict[str, int]
    group_sizes: list[int]  # those that divide every layer, largest first
    predicted_bytes: dict[str, int]  # by quantization type
    signature: str  # of the files' sizes and times, to notice a change without hashing them

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity.model_validate(self.model_dump())


def label_of(name: str, *content: Any) -> str:
    """Return the start of a name, fit for a folder or a Kubernetes object, and a short hash of what it stands for."""
    return f"{re.sub('[^a-z0-9]+', '-', name.lower())[:16].strip('-') or 'recipe'}-{fingerprint(*content)[:6]}"


def variant_of(formats: str, kv_cache: str | None, ignore: list[str]) -> str:
    """Name a kind of checkpoint: `int4`, `int4-kv8`, `int4-except-1a2b3c`, or `my-recipe-4d5e6f`."""
    return "-".join(filter(None, [formats, kv_cache and "kv8", label_of("except", sorted(ignore)) if ignore else ""]))


class Plan(Record):
    """The recipe settings, with every `auto` worked out. None means no effect on this type and method."""

    quantization_type: str
    method: str
    effort: str | None
    group_size: int | None
    dampening_frac: float | None
    observer: str | None
    smoothing_strength: float | None
    note: str = ""  # why the method is not the one that was asked for
    kv_cache: str | None = None
    ignore: list[str] = []  # the layers that the user asked to leave in 16 bits
    recipe: str | None = None  # names the variant if the recipe is the user's own
    calibrated: bool = False  # text is read even if the method only rounds, as for the scales of activations

    @property
    def variant(self) -> str:
        """Name the kind of checkpoint. One name holds one variant of one base, by whichever method."""
        return self.recipe or variant_of(self.quantization_type, self.kv_cache, self.ignore)

    @property
    def needs_text(self) -> bool:
        if self.calibrated or self.recipe:
            return self.calibrated
        return self.method != "rtn" or bool(self.smoothing_strength) or self.observer == "imatrix_mse"


class NumberFormat(Record):
    type: str
    num_bits: int
    strategy: str | None = None  # what shares a scale: a channel, a group, a token...
    group_size: int | None = None
    symmetric: bool = True
    dynamic: bool | str = False  # scales are worked out while serving
    observer: str | None = None
    block_structure: list[int] | None = None

    def stored_bytes(self, rows: int, columns: int, scale_bytes: int) -> int:
        """Return the size of a matrix of weights in this format. `scale_bytes` is that of the model's own floats."""
        width = self.group_size or columns
        height, width = self.block_structure or (rows if self.strategy == "tensor" else 1, width)
        scales = math.ceil(rows / height) * math.ceil(columns / width)
        if self.type == "float" and self.group_size:  # NVFP4 and the MX formats keep each scale in one byte
            scale_bytes = 1
        return (rows * columns + (0 if self.symmetric else scales)) * self.num_bits // 8 + scales * scale_bytes


class LayerGroup(Record):
    """Layers that are quantized alike."""

    quantization_type: str | None  # None if no row of the table of schemes matches
    targets: list[str]
    weights: NumberFormat | None
    input_activations: NumberFormat | None


class Contents(Record):
    """What a checkpoint's own config.json and recipe.yaml say, whichever recipe made it."""

    groups: list[LayerGroup]
    ignore: list[str]
    kv_cache: NumberFormat | None
    modifiers: list[str]


class Calibration(Record):
    calibration_data: str
    calibration_split: str
    num_calibration_samples: int
    max_seq_length: int
    seed: int
    rows: int
    tokens: int
    digest: str | None = None  # of the token rows; format 1 has none


class Origin(Versioned):
    """How a checkpoint was made."""

    base: ModelIdentity
    plan: Plan
    contents: Contents | None = None  # format 1 has none
    calibration: Calibration | None
    versions: dict[str, str]  # of the libraries that wrote it

    @field_validator("calibration", mode="before")
    @classmethod
    def _from_format_1(cls, calibration: Any) -> Any:
        return calibration or None  # format 1 has {} for none


class Provenance(Origin):
    """The shrinklab.json in a checkpoint's folder. It has no date, so that the same inputs give the same files."""

    files: list[str]  # all that the kit wrote there


class Checkpoint(Origin):
    """A quantized model on disk."""

    output_path: str
    path: Path
    bytes: int
    files: Digests

    @property
    def digest(self) -> str:
        return fingerprint(self.files)


class Quantization(Checkpoint, StageResult):
    """The result of `quantize`: a checkpoint, and the run that made it."""

    stage = "quantize"
    predicted_bytes: int
    base_bytes: int
    seconds: float
    inputs: str  # a fingerprint of the model, plan, text and libraries, by which finished work is reused
    device: str | None = None
