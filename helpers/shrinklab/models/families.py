"""The table of model families: how the blocks of each architecture are laid out.

`matched`, smoothing, AWQ, fast scoring and GGUF export need a row. A family without one gets stock GPTQ or rounding.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

# The parts of a model that read pictures or sound, or draft later tokens. Text alone cannot calibrate them.
TOWERS = re.compile(r"(^|\.)(visual|vision_\w+|audio_\w+|multi_modal_projector|embed_vision|embed_audio)\.")
DRAFT_HEAD = re.compile(r"(^|\.)mtp[._]")
# Small layers whose errors would change which expert runs, or build up in a recurrent state.
ROUTERS = ("gate", "router", "router.layer", "shared_expert_gate")
STATE_GATES = ("in_proj_a", "in_proj_b", "in_proj_ba", "dt_proj", "x_proj", "mamba.in_proj", "mixer.in_proj")
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")  # of an expert in memory
NUMBERED = ("w1", "w3", "w2")  # the same, as Mixtral stores them


@dataclass(frozen=True)
class Sublayer:
    """One step of a block: a norm, layers that read it, and a layer whose output is added to the residual stream.

    In a mixture, `inputs` and `output` are those of the MLP that every token takes, if the block has one.
    """

    norm: str
    module: str
    inputs: tuple[str, ...]  # they share an input, and vLLM fuses them; the last feeds `output`, unless recurrent
    output: str
    kind: Literal["attention", "recurrent", "mlp"] = "mlp"
    norm_after: str | None = None  # a second norm, between `output` and the stream
    router: str | None = None  # it chooses among the `experts` of the module that it is in

    @property
    def mixture(self) -> str:
        return (self.router or "").rpartition(".")[0]

    def has_experts_in(self, block: Any) -> bool:
        return part_of(block, f"{self.mixture}.experts") is not None


def part_of(module: Any, path: str) -> Any:
    """Return a submodule, or None if there is none of this name."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


ATTENTION = Sublayer("input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj", "attention")
GATED_MLP = Sublayer("post_attention_layernorm", "mlp", ("gate_proj", "up_proj"), "down_proj")
EXPERTS = replace(GATED_MLP, router="mlp.gate")
DELTA_NET = Sublayer("input_layernorm", "linear_attn", ("in_proj_qkv", "in_proj_z"), "out_proj", "recurrent")
MAMBA = Sublayer("input_layernorm", "mamba", (), "out_proj", "recurrent")  # its in_proj also gives the gates
GRANITE_EXPERTS = Sublayer(
    "post_attention_layernorm", "shared_mlp", ("input_linear",), "output_linear", router="block_sparse_moe.router"
)
GEMMA = (
    replace(ATTENTION, norm_after="post_attention_layernorm"),
    replace(GATED_MLP, norm="pre_feedforward_layernorm", norm_after="post_feedforward_layernorm"),
)
QWEN_3_5 = (DELTA_NET, ATTENTION, GATED_MLP)
QWEN_3_5_MOE = (DELTA_NET, ATTENTION, replace(EXPERTS, module="mlp.shared_expert"))
BEHIND_A_TOWER = "model.language_model"


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str  # as in config.json
    name: str
    decoder: str = "model"  # the module that holds the blocks and the final norm
    blocks: str = "layers"
    sublayers: tuple[Sublayer, ...] = (ATTENTION, GATED_MLP)  # in order; a block need not have them all
    unquantized: tuple[str, ...] = ("lm_head", *ROUTERS, *STATE_GATES)  # layers left in 16 bits, by their names' ends
    norm_offset: float = 0  # its norms multiply by their weight plus this
    vllm_since: tuple[int, int] = (0, 0)  # the first release that is known to load its checkpoints
    gguf_architecture: str | None = None  # None if it cannot be exported
    gguf_interleaves_rope: bool = False  # llama.cpp pairs neighbouring channels, where transformers pairs halves

    def decoder_of(self, model: Any) -> Any:
        return model.get_submodule(self.decoder)

    def blocks_of(self, model: Any) -> Any:
        return self.decoder_of(model).get_submodule(self.blocks)

    def sublayers_of(self, block: Any) -> list[Sublayer]:
        """List the sublayers that this block has."""
        return [each for each in self.sublayers if part_of(block, each.module) or each.has_experts_in(block)]

    def leaves_unquantized(self, layer_name: str) -> bool:
        ends = tuple(f".{name}" for name in self.unquantized)
        return f".{layer_name}".endswith(ends) or is_beside_the_decoder(layer_name)

    @property
    def is_dense_llama(self) -> bool:
        """Whether it reads text alone, through blocks like Llama's. llmcompressor's smoothing and AWQ need that."""
        return (self.decoder, self.sublayers) == ("model", (ATTENTION, GATED_MLP))

    @property
    def smoothing_mappings(self) -> list[list[Any]]:
        """SmoothQuant's mappings. Each is the layers that read a signal, and the layer that produces it."""
        pairs = [(sublayer.inputs, sublayer.norm) for sublayer in self.sublayers]
        pairs += [((each.output,), each.inputs[-1]) for each in self.sublayers if each.kind == "mlp"]
        return [[[f"re:.*{name}$" for name in readers], f"re:.*{producer}$"] for readers, producer in pairs]


_ROWS = (
    Family(model_type="llama", name="Llama", gguf_architecture="LLAMA", gguf_interleaves_rope=True),
    Family(model_type="granite", name="Granite", gguf_architecture="GRANITE", gguf_interleaves_rope=True),
    Family(model_type="mistral", name="Mistral", gguf_architecture="LLAMA", gguf_interleaves_rope=True),
    Family(model_type="qwen2", name="Qwen 2", gguf_architecture="QWEN2"),
    Family(model_type="qwen3", name="Qwen 3", gguf_architecture="QWEN3"),
    Family(model_type="mixtral", name="Mixtral", sublayers=(ATTENTION, EXPERTS), vllm_since=(0, 10)),
    Family(model_type="qwen3_moe", name="Qwen 3 MoE", sublayers=(ATTENTION, EXPERTS), vllm_since=(0, 10)),
    Family(model_type="granitemoe", name="Granite MoE", sublayers=(ATTENTION, GRANITE_EXPERTS), vllm_since=(0, 36)),
    Family(
        model_type="granitemoehybrid",
        name="Granite 4",
        sublayers=(MAMBA, ATTENTION, GRANITE_EXPERTS),
        vllm_since=(0, 13),
    ),
    Family(
        model_type="qwen3_5",
        name="Qwen 3.5",
        decoder=BEHIND_A_TOWER,
        sublayers=QWEN_3_5,
        norm_offset=1,
        vllm_since=(0, 19),
    ),
    Family(model_type="qwen3_5_text", name="Qwen 3.5", sublayers=QWEN_3_5, norm_offset=1, vllm_since=(0, 36)),
    Family(
        model_type="qwen3_5_moe",
        name="Qwen 3.5",
        decoder=BEHIND_A_TOWER,
        sublayers=QWEN_3_5_MOE,
        norm_offset=1,
        vllm_since=(0, 19),
    ),
    Family(
        model_type="gemma3", name="Gemma 3", decoder=BEHIND_A_TOWER, sublayers=GEMMA, norm_offset=1, vllm_since=(0, 10)
    ),
    Family(model_type="gemma3_text", name="Gemma 3", sublayers=GEMMA, norm_offset=1),
    Family(model_type="qwen2_vl", name="Qwen 2 VL", decoder=BEHIND_A_TOWER, vllm_since=(0, 10)),
    Family(model_type="qwen2_5_vl", name="Qwen 2.5 VL", decoder=BEHIND_A_TOWER, vllm_since=(0, 10)),
    Family(model_type="qwen3_vl", name="Qwen 3 VL", decoder=BEHIND_A_TOWER, vllm_since=(0, 13)),
)
FAMILIES: dict[str | None, Family] = {family.model_type: family for family in _ROWS}
_WITHOUT_A_ROW = Family(model_type="", name="")


def of(model: Any) -> Family:
    """Return the family of a loaded model that is known to have a row."""
    return FAMILIES[model.config.model_type]


def or_defaults(model_type: str | None) -> Family:
    """Return a family's row, or else the defaults, of which only the names of layers and experts may be relied on."""
    return FAMILIES.get(model_type, _WITHOUT_A_ROW)


def is_beside_the_decoder(name: str) -> bool:
    return bool(TOWERS.search(f"{name}.") or DRAFT_HEAD.search(f"{name}."))


def shares_prefixes(config: Any) -> bool:
    """Tell whether a mask can keep several continuations of one text apart. A recurrent layer would mix them."""
    family = FAMILIES.get(config.model_type)
    return family is not None and family.decoder == "model" and all(s.kind != "recurrent" for s in family.sublayers)


def listed(dense_llama: bool = True) -> str:
    """Name the families that are laid out as Llama is, or all of them, for a message: "Llama, Granite or Mistral"."""
    *others, last = dict.fromkeys(row.name for row in FAMILIES.values() if row.is_dense_llama or not dense_llama)
    return f"{', '.join(others)} or {last}"
