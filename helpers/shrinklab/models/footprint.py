"""Estimates of the GPU memory that the stages take, from a model's config.json alone.

The factors count the tensors that are alive at a stage's peak. tests/acceptance/test_granite_memory.py holds the totals
to the peaks on the simulated GPU.
"""

from dataclasses import dataclass
from typing import Self

from shrinklab.models.model_folder import text_config
from shrinklab.records import JsonObject

BATCH_SIZE = 16  # the most prompts that evaluation answers at once
USABLE = 0.9  # the share of free memory to plan for: the rest goes to fragmentation and the libraries' workspaces
DELTA_CHUNK = 64  # tokens that a gated delta net scans at once


@dataclass(frozen=True)
class Recurrent:
    """The layers that stand in for attention in a hybrid: Mamba 2, or a gated delta net."""

    count: int = 0
    parameters: int = 0  # of one layer
    width: int = 0  # of its output layer's input
    state: int = 0  # numbers that a layer keeps for each sequence
    scan: int = 0  # float32 numbers that transformers' scan holds for each token
    chunk: int = 0  # tokens to a multiple of which the scan pads a sequence

    @classmethod
    def of(cls, config: JsonObject) -> Self:
        kinds, hidden = config.get("layer_types") or config.get("layers_block_type") or [], config["hidden_size"]
        if not (count := kinds.count("mamba") + kinds.count("linear_attention")):
            return cls()
        if "mamba_n_heads" in config:
            heads, size, width = config["mamba_n_heads"], config["mamba_d_state"], config["mamba_expand"] * hidden
            parameters = hidden * (3 * width + 2 * config["mamba_n_groups"] * size + heads)
            chunk = config["mamba_chunk_size"]
            scan = heads * (4 * chunk + 4 * size) + 8 * width
        else:
            heads, size = config["linear_num_value_heads"], config["linear_key_head_dim"]
            width = heads * config["linear_value_head_dim"]
            parameters = hidden * (3 * width + 2 * config["linear_num_key_heads"] * size + 2 * heads)
            chunk = DELTA_CHUNK
            scan = heads * (4 * chunk + 6 * size) + 7 * width
        return cls(count, parameters, width, width * size, scan, chunk)


@dataclass(frozen=True)
class Shape:
    """The sizes of a model. `itemsize`, where a method takes it, is the bytes of one number in a forward pass."""

    blocks: int
    hidden: int
    intermediate: int  # of the MLP that every token takes; 0 if there is none
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    gated_attention: bool = False  # whether q_proj also gives a gate for each channel
    experts: int = 0
    chosen_experts: int = 0  # for each token
    expert_intermediate: int = 0
    recurrent: Recurrent = Recurrent()
    tower_parameters: int = 0

    @classmethod
    def of(cls, config: JsonObject) -> Self:
        """Read a config.json. Raises KeyError if it does not use transformers' usual names for the sizes."""
        config = text_config(config)
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        experts = config.get("num_local_experts") or config.get("num_experts") or 0
        shared = config.get("shared_intermediate_size") or config.get("shared_expert_intermediate_size") or 0
        usual = config.get("intermediate_size") or 4 * hidden
        return cls(
            blocks=config["num_hidden_layers"],
            hidden=hidden,
            intermediate=shared or (0 if experts else usual),
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or hidden // heads,
            vocabulary=config["vocab_size"],
            tied=config.get("tie_word_embeddings", True),
            gated_attention="linear_num_value_heads" in config,
            experts=experts,
            chosen_experts=experts and config["num_experts_per_tok"],
            expert_intermediate=experts and (config.get("moe_intermediate_size") or usual),
            recurrent=Recurrent.of(config),
            tower_parameters=_tower_parameters(config.get("vision_config") or {}, hidden),
        )

    @property
    def _attention_parameters(self) -> int:
        return self.hidden * self.head_dim * ((2 + self.gated_attention) * self.heads + 2 * self.kv_heads)

    @property
    def _mlp_parameters(self) -> int:
        return self.hidden * (3 * self.intermediate + self.experts * (3 * self.expert_intermediate + 1))

    @property
    def block_parameters(self) -> int:
        return max(self._attention_parameters, self.recurrent.parameters) + self._mlp_parameters

    @property
    def parameters(self) -> int:
        mixing = self.recurrent.count * self.recurrent.parameters
        mixing += (self.blocks - self.recurrent.count) * self._attention_parameters
        embeddings = (1 if self.tied else 2) * self.vocabulary * self.hidden
        return mixing + self.blocks * self._mlp_parameters + embeddings + self.tower_parameters

    def stream_bytes(self, tokens: int, streams: int, itemsize: int) -> int:
        """Return the size of `matched`'s float32 residual streams, and of the inputs and errors that experts need."""
        return tokens * self.hidden * (4 * streams + (4 + itemsize if self.experts else 0))

    def block_fitting_bytes(self, row_length: int, itemsize: int) -> int:
        """Return what `matched` needs beside its streams: a block, and the larger of the solver and a forward pass."""
        width = max(self.intermediate, self.expert_intermediate, self.recurrent.width, self.heads * self.head_dim)
        hessian, weights = 4 * max(width, self.hidden) ** 2, 4 * width * self.hidden
        solver = max(4 * hessian + 8 * weights, 2 * hessian + 12 * weights, 20 * weights)
        forward = max(self._attention_bytes(row_length, itemsize), 4 * self.recurrent.scan * row_length)
        return self.block_parameters * itemsize + max(solver, forward)

    def expert_hessian_bytes(self) -> int:
        """Return the size of the Hessians that llmcompressor's GPTQ holds at once for a block's experts."""
        return 4 * self.experts * (2 * self.hidden**2 + self.expert_intermediate**2)

    def _attention_bytes(self, row_length: int, itemsize: int) -> int:
        """In float32, CUDA has no fused kernel for grouped queries, and holds every head's scores."""
        return 9 * self.heads * row_length**2 if itemsize == 4 else 0

    def closeness_bytes(self) -> int:
        """Return the size of the model in 16 bits, two output layers in float32, and a slice of their logits."""
        return 2 * self.parameters + 4 * self.vocabulary * (2 * self.hidden + 6 * 256)

    def inference_bytes(self, rows: int, length: int, itemsize: int, at_once: bool = True) -> int:
        """Return the size of the whole model, with a batch's caches and, if it is read at once, its activations."""
        cache = 2 * (self.blocks - self.recurrent.count) * self.kv_heads * self.head_dim
        routed = self.chosen_experts * (self.expert_intermediate + self.hidden)
        activations = itemsize * 4 * (self.intermediate + routed + self.hidden)
        token = itemsize * cache + max(activations, 4 * self.recurrent.scan * at_once)
        opening = 0 if at_once else 4 * self.recurrent.scan * self.recurrent.chunk  # even one token fills a chunk
        row = length * token + opening + 4 * self.recurrent.count * self.recurrent.state
        return itemsize * self.parameters + rows * row


def _tower_parameters(vision: JsonObject, output: int) -> int:
    """Estimate a vision transformer, with the layers that merge its patches and pass them to the language model."""
    width, depth = vision.get("embed_dim") or vision.get("hidden_size", 0), vision.get("depth", 0)
    inner = vision.get("intermediate_size") or 4 * width
    merged = width * vision.get("spatial_merge_size", 1) ** 2
    block = 4 * width**2 + (3 if vision.get("hidden_act") == "silu" else 2) * width * inner
    mergers = 1 + len(vision.get("deepstack_visual_indexes", ()))
    return (depth or vision.get("num_hidden_layers", 0)) * block + mergers * merged * (merged + output)
