"""The settings that say how a model is quantized."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import field_validator

from shrinklab.config.base import Config, Location, Share, setting
from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.records.model import label_of, variant_of

# Commas and spaces separate layers, except inside a pattern's {1,2} or [a, b].
_LAYER = re.compile(r"(?:\{[^{}]*\}|\[[^\[\]]*\]|[^,;\s])+")
MAX_RECIPE_BYTES = 1_000_000


class RecipeConfig(Config):
    quantization_type: str = setting("The scheme: the number formats of weights and activations.", "int8")
    method: Literal["matched", "gptq", "awq", "rtn"] = setting(
        "The algorithm that chooses the weights. `rtn` is round-to-nearest.", "matched"
    )
    effort: Literal["normal", "high"] = setting("`high` gives `matched` more synthetic text and more passes.", "normal")
    group_size: int | None = setting("How many int4 weights share a scale. Auto: the largest that fits.", None)
    dampening_frac: float | None = setting(
        "The share of the Hessian's mean diagonal that is added to its diagonal.", None, gt=0, le=1
    )
    observer: Literal["minmax", "mse", "imatrix_mse"] | None = setting("How the weights' scales are searched.", None)
    smoothing_strength: Share | None = setting("SmoothQuant's alpha for int8; 0 is no smoothing.", None)
    kv_cache: Literal["fp8"] | None = setting("`fp8` also stores calibrated scales for an 8-bit KV cache.", None)
    ignore: str | None = setting("Layers to leave in 16 bits: names or `re:` patterns, with commas between.", None)
    recipe: Location | None = setting("An llmcompressor recipe, local or s3://, in place of type and method.", None)

    @property
    def ignored_layers(self) -> list[str]:
        return _LAYER.findall(self.ignore or "")

    @property
    def variant(self) -> str:
        """Name the kind of checkpoint that these settings make, as `Plan.variant` does. Reads a local recipe file."""
        return variant_of(self.recipe_label() or self.quantization_type, self.kv_cache, self.ignored_layers)

    def recipe_label(self) -> str | None:
        """Name the recipe file by its content, or by its address if it is in S3."""
        if not self.recipe:
            return None
        identity = self.recipe if self.recipe.startswith("s3://") else read_recipe_text(Path(self.recipe).expanduser())
        return label_of(Path(self.recipe).stem, identity)

    @classmethod
    def choices(cls, name: str) -> list[str]:
        return list(SCHEMES) if name == "quantization_type" else super().choices(name)

    @field_validator("quantization_type")
    @classmethod
    def _in_the_table(cls, name: str) -> str:
        if name not in SCHEMES:
            raise ValueError("there is no such scheme")
        return name

    @field_validator("group_size")
    @classmethod
    def _servable_group(cls, size: int | None) -> int | None:
        *smaller, largest = sizes = sorted(SCHEMES["int4"].group_sizes)
        if size is not None and size not in sizes:
            raise ValueError(f"vLLM's kernels read groups of {', '.join(map(str, smaller))} or {largest}")
        return size

    @field_validator("ignore", mode="before")
    @classmethod
    def _names_or_patterns(cls, value: Any) -> str | None:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value or "")
        layers = [layer for layer in dict.fromkeys(_LAYER.findall(text)) if layer != "none"]
        for pattern in (layer[3:] for layer in layers if layer.startswith("re:")):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern} is not a regular expression ({error.msg})") from None
        return ",".join(layers) or None


def read_recipe_text(path: Path) -> str:
    """Return the text of a recipe file, and refuse what cannot be one."""
    if not path.is_file():
        raise LabError(f"There is no file {path}. Set recipe to an llmcompressor recipe in YAML or JSON.")
    try:
        if path.stat().st_size <= MAX_RECIPE_BYTES:
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        pass
    except OSError as error:
        raise LabError(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    raise LabError(f"{path} is not a short UTF-8 text. Set recipe to an llmcompressor recipe in YAML or JSON.")
