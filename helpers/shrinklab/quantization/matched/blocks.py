"""Quantize a model a block at a time, with two residual streams: the original model's and the quantized model's.

A block is a few sublayers of one shape: a norm, input layers that read it, something without weights, and an output
layer whose result is added to the stream. Only one block is on the device at a time. Streams that do not fit
beside it stay on the host, and visit the device a batch at a time.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from compressed_tensors.utils import patch_attr
from torch import Tensor, nn

from shrinklab import compat
from shrinklab.models import experts, families
from shrinklab.quantization.matched.dense import DenseFitter
from shrinklab.quantization.matched.fitter import Batch, Fitted, Options, Pair, Run
from shrinklab.quantization.matched.mixture import MixtureFitter
from shrinklab.runtime import progress
from shrinklab.runtime.arithmetic import working_dtype

BATCH_TOKENS = 1024


@dataclass(frozen=True)
class Streams:
    """How many residual streams there are, and where they are kept. Without the repair, one serves as both."""

    count: int
    home: torch.device


class _Recorder(nn.Module):
    """A stand-in for a block, which records the masks and positions that the model would give it."""

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.arguments = arguments
        return hidden


def embed(model: Any, rows: list[Tensor], device: torch.device, streams: Streams, weight: float = 1.0) -> list[Batch]:
    """Batch the rows, and start the streams from their embeddings. `weight` is how much each token counts."""
    family, batches = families.of(model), []
    whole, stand_ins = family.decoder_of(model), nn.ModuleList(_Recorder() for _ in family.blocks_of(model))
    with patch_attr(whole, family.blocks, stand_ins), patch_attr(whole, "norm", nn.Identity()):
        decoder = plain_copy(whole, device, share=True)
    rows, dtype = sorted(rows, key=len, reverse=True), working_dtype(device)
    while rows:
        count = max(1, BATCH_TOKENS // len(rows[0]))
        group = [row for row in rows[:count] if len(row) >= 0.75 * len(rows[0])]
        rows, ids = rows[len(group) :], nn.utils.rnn.pad_sequence(group, batch_first=True)
        real = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in group])[:, None]
        embedded = decoder.get_input_embeddings()(ids.to(device)).float()
        hidden = decoder(inputs_embeds=embedded, use_cache=False).last_hidden_state.to(streams.home)
        arguments = _block_arguments([each.arguments for each in decoder.get_submodule(family.blocks)], dtype)
        second = hidden.clone() if streams.count == 2 else hidden
        batches.append(Batch(weight**0.5 * real.to(device), hidden, second, arguments))
    return batches


def _block_arguments(recorded: list[dict[str, Any]], dtype: torch.dtype) -> list[dict[str, Any]]:
    """Keep each block's positions and mask, on the host. Blocks that share either go on sharing it."""
    given = [{name: each.get(name) for name in ("position_embeddings", "attention_mask")} for each in recorded]
    distinct = {id(value): value for each in given for value in each.values() if value is not None}
    kept = {
        key: tuple(part.to(dtype).cpu() for part in value) if isinstance(value, tuple) else value.cpu()
        for key, value in distinct.items()
    }
    return [{name: kept.get(id(value)) for name, value in each.items()} for each in given]


def plain_copy(module: nn.Module, device: torch.device, dtype: torch.dtype | None = None, share: bool = False) -> Any:
    """Copy a module to the device, without fake quantization. With `share`, weights are copied only if they must be."""
    weights = {
        id(each): nn.Parameter(each.to(device, dtype, copy=not share), requires_grad=False)
        for each in module.parameters()
    }
    duplicate = copy.deepcopy(module, weights).to(device)
    compat.remove_forward_wrappers(duplicate)
    experts.run_only_the_chosen(duplicate)
    return duplicate


def fit(model: Any, batches: list[Batch], options: Options) -> dict[Any, Fitted]:
    """Find codes and scales for each linear layer of the blocks. Smoothing is written into the norms and biases."""
    family, device = families.of(model), batches[0].weights.device
    run = Run(batches, options, working_dtype(device), family.norm_offset)
    progress.current().expect(len(family.blocks_of(model)), "blocks")
    for index, block in enumerate(family.blocks_of(model)):
        pair = Pair(block, plain_copy(block, device))
        for sublayer in family.sublayers_of(block):
            (MixtureFitter if sublayer.has_experts_in(block) else DenseFitter)(run, pair, sublayer, index).fit()
        progress.current().advance()
    return run.fitted
