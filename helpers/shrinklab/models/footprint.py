"""Estimates of the GPU memory that the stages take, from a model's config.json alone.

The factors count the tensors that are alive at a stage's peak. tests/acceptance/test_granite_memory.py holds the totals
to the peaks on the simulated GPU.
"""

from dataclasses import dataclass
from typing import Self

from shrinklab.records import JsonObject

BATCH_SIZE = 16  # the most prompts that evaluation answers at once
USABLE = 0.9  # the share of free memory to plan for: the rest goes to fragmentation and the libraries' workspaces


@dataclass(frozen=True)
class Shape:
    """The sizes of a decoder. `itemsize`, where a method takes it, is the bytes of one number in a forward pass."""

    blocks: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool

    @classmethod
    def of(cls, config: JsonObject) -> Self:
        """Read a config.json. Raises KeyError if it does not use Llama's names for the sizes."""
        config = config | (config.get("text_config") or {})
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        return cls(
            blocks=config["num_hidden_layers"],
            hidden=hidden,
            intermediate=config.get("intermediate_size") or 4 * hidden,
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or hidden // heads,
            vocabulary=config["vocab_size"],
            tied=config.get("tie_word_embeddings", True),
        )

    @property
    def block_parameters(self) -> int:
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.intermediate)

    @property
    def parameters(self) -> int:
        return self.blocks * self.block_parameters + (1 if self.tied else 2) * self.vocabulary * self.hidden

    def stream_bytes(self, tokens: int, streams: int) -> int:
        """Return the size of `matched`'s residual streams, which are float32."""
        return streams * tokens * self.hidden * 4

    def block_fitting_bytes(self, row_length: int, itemsize: int) -> int:
        """Return what `matched` needs beside its streams: a block, and the larger of the solver and a forward pass."""
        hessian, weights = 4 * self.intermediate**2, 4 * self.intermediate * self.hidden
        solver = max(4 * hessian + 8 * weights, 2 * hessian + 12 * weights, 20 * weights)
        return self.block_parameters * itemsize + max(solver, self._attention_bytes(row_length, itemsize))

    def _attention_bytes(self, row_length: int, itemsize: int) -> int:
        """In float32, CUDA has no fused kernel for grouped queries, and holds every head's scores."""
        return 9 * self.heads * row_length**2 if itemsize == 4 else 0

    def closeness_bytes(self) -> int:
        """Return the size of the model in 16 bits, two output layers in float32, and a slice of their logits."""
        return 2 * self.parameters + 4 * self.vocabulary * (2 * self.hidden + 6 * 256)

    def inference_bytes(self, tokens: int, itemsize: int) -> int:
        """Return the size of the whole model, with the activations and KV cache of a batch of this many tokens."""
        cache = 2 * self.blocks * self.kv_heads * self.head_dim
        return itemsize * (self.parameters + tokens * (cache + 4 * self.intermediate + 4 * self.hidden))
