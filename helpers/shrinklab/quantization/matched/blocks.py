"""Quantize a model a block at a time, with two residual streams: the original model's and the quantized model's.

A block is a few sublayers of one shape: a norm, input layers that read it, something without weights, and an output
layer whose result is added to the stream. Only one block is on the device at a time. Streams that do not fit
beside it stay on the host, and visit the device a batch at a time.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from compressed_tensors.utils import patch_attr
from torch import Tensor, nn

from shrinklab import compat
from shrinklab.models import families
from shrinklab.quantization.matched import solver
from shrinklab.quantization.matched.sums import Sums
from shrinklab.runtime import progress
from shrinklab.runtime.arithmetic import linear, working_dtype

BATCH_TOKENS = 1024
SMOOTHING_TOKENS = 4096


@dataclass(frozen=True)
class Options:
    grid: solver.Grid
    dampening: float
    search: str
    smooth: Callable[[Tensor, Tensor, Tensor], Tensor] | None
    sweeps: int = 0
    repair: bool = True
    sink_weights: dict[nn.Module, float] = field(default_factory=dict)  # by norm: see attention_sinks.py


@dataclass
class Fitted:
    codes: Tensor
    scales: Tensor


@dataclass
class Batch:
    """Calibration rows in both streams. Padding has weight 0, and is on the right, where no real token sees it."""

    weights: Tensor
    original: Tensor
    quantized: Tensor
    arguments: list[dict[str, Any]]

    def on(self, device: torch.device) -> "Batch":
        """Return the batch with its streams on the device. Streams that are already there are not copied."""
        quantized = self.quantized.to(device)
        original = quantized if self.original is self.quantized else self.original.to(device)
        return replace(self, original=original, quantized=quantized)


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
    """Keep each block's positions and mask, on the host. Blocks that share a mask go on sharing it."""
    positions = tuple(part.to(dtype).cpu() for part in recorded[0]["position_embeddings"])
    masks = {id(each["attention_mask"]): each["attention_mask"] for each in recorded}
    kept = {key: mask.cpu() for key, mask in masks.items() if mask is not None}
    return [
        {"position_embeddings": positions, "attention_mask": kept.get(id(each["attention_mask"]))} for each in recorded
    ]


def plain_copy(module: nn.Module, device: torch.device, dtype: torch.dtype | None = None, share: bool = False) -> Any:
    """Copy a module to the device, without fake quantization. With `share`, weights are copied only if they must be."""
    weights = {
        id(each): nn.Parameter(each.to(device, dtype, copy=not share), requires_grad=False)
        for each in module.parameters()
    }
    duplicate = copy.deepcopy(module, weights).to(device)
    compat.remove_forward_wrappers(duplicate)
    return duplicate


def fit(model: Any, batches: list[Batch], options: Options) -> dict[Any, Fitted]:
    """Find codes and scales for each linear layer of the blocks. Smoothing is written into the norms and biases."""
    fitted: dict[Any, Fitted] = {}
    family = families.of(model)
    progress.current().expect(len(family.blocks_of(model)), "blocks")
    for index, block in enumerate(family.blocks_of(model)):
        working = plain_copy(block, batches[0].weights.device)
        for sublayer in family.sublayers:
            fitter = _SublayerFitter(block, working, sublayer, index, batches, options, fitted)
            fitter.fit_input_layers()
            fitter.fit_output_layer()
        progress.current().advance()
    return fitted


class _SublayerFitter:
    """Quantizes the attention or the MLP of one block, and moves both streams past it.

    `block` is the model's own, which keeps its original weights. `working` is a copy on the device, whose weights are
    replaced by quantized ones as they are found.
    """

    def __init__(
        self,
        block: Any,
        working: Any,
        sublayer: families.Sublayer,
        index: int,
        batches: list[Batch],
        options: Options,
        fitted: dict[Any, Fitted],
    ) -> None:
        self.sublayer = sublayer
        self.model_norm, self.model_inner = getattr(block, sublayer.norm), getattr(block, sublayer.module)
        self.multiplier = getattr(block, "residual_multiplier", 1.0)  # Granite's
        self.index, self.batches, self.options, self.fitted = index, batches, options, fitted
        self.device = batches[0].weights.device
        self.dtype = working_dtype(self.device)
        self.norm = getattr(working, sublayer.norm).float()
        self.inner = getattr(working, sublayer.module).to(self.dtype)

    def _run(self, x: Tensor, batch: Batch) -> Tensor:
        if self.sublayer.kind != "attention":
            return self.inner(x.to(self.dtype))
        arguments = batch.arguments[self.index]
        mask = None if arguments["attention_mask"] is None else arguments["attention_mask"].to(self.device)
        positions = tuple(part.to(self.device) for part in arguments["position_embeddings"])
        return self.inner(x.to(self.dtype), position_embeddings=positions, attention_mask=mask)[0]

    def _normed(self, stream: Tensor) -> Tensor:
        return nn.functional.rms_norm(stream, stream.shape[-1:], self.norm.weight, self.norm.variance_epsilon)

    def _sums(self, inputs: int, outputs: int) -> Sums:
        tokens = sum(batch.weights.numel() for batch in self.batches)
        return Sums(inputs, outputs, self.device, -(-tokens // SMOOTHING_TOKENS) if self.options.smooth else 0)

    def _weights(self, names: tuple[str, ...]) -> Tensor:
        return torch.cat([getattr(self.model_inner, name).weight.to(self.device, torch.float32) for name in names])

    def fit_input_layers(self) -> None:
        """Fit the layers that read the norm to the original model's outputs. They share one Hessian."""
        W = self._weights(self.sublayer.inputs)
        sums = self._sums(W.shape[1], W.shape[1])
        for stored in self.batches:
            batch = stored.on(self.device)
            x, gap = self._normed(batch.quantized), None
            if self.options.repair:
                gap = (original := self._normed(batch.original)) - x
                stored.original.copy_(batch.original.add_(self._run(original, batch), alpha=self.multiplier))
            sums.add(x.to(self.dtype), gap, batch.weights)
        s = torch.ones_like(W[0])
        if self.options.smooth:
            X = torch.cat(sums.sample)
            if weight := self.options.sink_weights.get(self.model_norm):
                firsts = self._normed(torch.cat([batch.quantized[:, 0] for batch in self.batches]).to(self.device))
                X = torch.cat([X, firsts * (weight * len(X) / len(firsts)) ** 0.5])
            wanted = self.options.smooth(X, W, torch.arange(len(s), device=self.device))
            s = self._divide(self.model_norm.weight.data, wanted)
        H = sums.hessian()
        if self.options.repair:
            # These layers have many rows, so it is cheaper to repair the identity matrix and then apply W.
            W = linear(W, solver.retarget(torch.eye(len(H), device=self.device), H, sums.G, self.options.dampening).T)
        self._solve(self.sublayer.inputs, W, H, s)

    def fit_output_layer(self) -> None:
        """Fit the output layer to whatever output would make the two streams equal again."""
        layer, W = getattr(self.inner, self.sublayer.output), self._weights((self.sublayer.output,))
        sums, inputs = self._sums(W.shape[1], W.shape[0]), []
        with patch_attr(self.inner, self.sublayer.output, nn.Identity()):
            for stored in self.batches:
                batch = stored.on(self.device)
                x = self._run(self._normed(batch.quantized), batch)
                # These inputs are several times the size of a stream. A GPU computes them again, to spare its memory.
                inputs.append(x if x.is_cpu else None)
                target = (batch.original - batch.quantized).div_(self.multiplier) if self.options.repair else None
                # The next norm divides a token by its size, so an error in a large token matters less.
                sums.add(x, target, batch.weights / (batch.original.norm(dim=-1) + 1e-6))
        s = torch.ones_like(W[0])
        if self.options.smooth:
            feeder = getattr(self.model_inner, self.sublayer.inputs[-1])
            source = torch.arange(feeder.out_features, device=self.device)
            if self.sublayer.kind == "attention":  # each value head feeds several query heads
                source = (
                    source.view(-1, self.inner.head_dim).repeat_interleave(self.inner.num_key_value_groups, 0).flatten()
                )
            wanted = self.options.smooth(torch.cat(sums.sample), W, source)
            s = self._divide(self.fitted[feeder].scales[:, 0], wanted)
            if feeder.bias is not None:
                self._divide(feeder.bias.data, s)
            s = s[source]
        H = sums.hessian()
        if self.options.repair:
            W = solver.retarget(W, H, sums.G - linear(W, H), self.options.dampening)
        self._solve((self.sublayer.output,), W, H, s)
        for stored, kept in zip(self.batches, inputs, strict=True):
            stream = stored.quantized.to(self.device)
            output = self._run(self._normed(stream), stored) if kept is None else layer(kept)
            stored.quantized.copy_(stream.add_(output, alpha=self.multiplier))

    def _divide(self, stored: Tensor, s: Tensor) -> Tensor:
        """Divide values of the checkpoint by s. Returns the factor that really applies, once they are rounded."""
        before = stored.to(self.device, torch.float32, copy=True)
        after = self.options.grid.storable(before / s)
        stored.copy_(torch.where(before == 0, 0, after))
        return torch.where(before == 0, s, before / after)

    def _solve(self, names: tuple[str, ...], W: Tensor, H: Tensor, s: Tensor) -> None:
        """Quantize W with smoothing factors s. The working block gets the result with the smoothing taken out."""
        options, W, H = self.options, W.mul_(s), H.div_(s).div_(s[:, None])
        codes, scales = solver.quantize(W, H, options.grid, options.dampening, options.search, options.sweeps)
        sizes = [getattr(self.inner, name).out_features for name in names]
        parts = (each.split(sizes) for each in (codes, scales, solver.dequantize(codes, scales).div_(s)))
        for name, own_codes, own_scales, weight in zip(names, *parts, strict=True):
            getattr(self.inner, name).weight.copy_(weight)
            kept = own_codes.to("cpu", torch.float8_e4m3fn if options.grid.floating else torch.int8)
            self.fitted[getattr(self.model_inner, name)] = Fitted(kept, own_scales.cpu().clone())
