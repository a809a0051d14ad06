"""The table of model families: how the blocks of each architecture are laid out.

`matched`, smoothing, AWQ, fast scoring and GGUF export need a row. A family without one gets stock GPTQ or rounding.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Sublayer:
    """Attention or the MLP: a norm, layers that read it, and a layer whose output is added to the residual stream."""

    norm: str
    module: str
    inputs: tuple[str, ...]  # they share an input, and vLLM fuses them; the last one feeds `output` linearly
    output: str
    is_attention: bool = False


ATTENTION = Sublayer("input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj", is_attention=True)
GATED_MLP = Sublayer("post_attention_layernorm", "mlp", ("gate_proj", "up_proj"), "down_proj")


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str  # as in config.json
    name: str
    decoder: str = "model"  # the module that holds the blocks and the final norm
    blocks: str = "layers"
    sublayers: tuple[Sublayer, ...] = (ATTENTION, GATED_MLP)
    unquantized: tuple[str, ...] = ("lm_head",)  # Linear layers to leave in 16 bits, by the end of their names
    gguf_architecture: str | None = None  # None if it cannot be exported
    gguf_interleaves_rope: bool = False  # llama.cpp pairs neighbouring channels, where transformers pairs halves

    def decoder_of(self, model: Any) -> Any:
        return model.get_submodule(self.decoder)

    def blocks_of(self, model: Any) -> Any:
        return self.decoder_of(model).get_submodule(self.blocks)

    def leaves_unquantized(self, layer_name: str) -> bool:
        return f".{layer_name}".endswith(tuple(f".{name}" for name in self.unquantized))

    @property
    def smoothing_mappings(self) -> list[list[Any]]:
        """SmoothQuant's mappings. Each is the layers that read a signal, and the layer that produces it."""
        pairs = [(sublayer.inputs, sublayer.norm) for sublayer in self.sublayers]
        pairs += [((each.output,), each.inputs[-1]) for each in self.sublayers if not each.is_attention]
        return [[[f"re:.*{name}$" for name in readers], f"re:.*{producer}$"] for readers, producer in pairs]


_ROWS = (
    Family(model_type="llama", name="Llama", gguf_architecture="LLAMA", gguf_interleaves_rope=True),
    Family(model_type="granite", name="Granite", gguf_architecture="GRANITE", gguf_interleaves_rope=True),
    Family(model_type="mistral", name="Mistral", gguf_architecture="LLAMA", gguf_interleaves_rope=True),
    Family(model_type="qwen2", name="Qwen 2", gguf_architecture="QWEN2"),
    Family(model_type="qwen3", name="Qwen 3", gguf_architecture="QWEN3"),
)
FAMILIES: dict[str | None, Family] = {family.model_type: family for family in _ROWS}


def of(model: Any) -> Family:
    """Return the family of a loaded model that is known to have a row."""
    return FAMILIES[model.config.model_type]


def listed() -> str:
    """Name the families for a message: "Llama, Granite or Mistral"."""
    *others, last = (family.name for family in FAMILIES.values())
    return f"{', '.join(others)} or {last}"
