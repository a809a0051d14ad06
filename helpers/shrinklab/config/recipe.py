"""The settings that say how a model is quantized."""

from typing import Literal

from pydantic import field_validator

from shrinklab.config.base import Config, Share, setting
from shrinklab.config.schemes import SCHEMES, all_group_sizes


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
        *smaller, largest = sizes = sorted(all_group_sizes())
        if size is not None and size not in sizes:
            raise ValueError(f"vLLM's kernels read groups of {', '.join(map(str, smaller))} or {largest}")
        return size
