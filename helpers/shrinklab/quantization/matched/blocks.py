"""Walk a Llama-like model a block at a time, with two residual streams: the original's and the quantized model's.

A block is two halves of one shape: a norm, some layers that read it, something without weights, and a last layer whose
output is added to the stream. Only the streams and one block are ever on the device.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from compressed_tensors.utils import patch_attr
from torch import Tensor, nn

from shrinklab.core import progress
from shrinklab.core.arithmetic import linear, working_dtype
from shrinklab.quantization.matched import solver
from shrinklab.quantization.matched.sums import Sums

BATCH_TOKENS = 1024
SMOOTHING_TOKENS = 4096
# Norm, inner module, its first layers (the last of which feeds the last layer linearly), and its last layer.
HALVES = (
    ("input_layernorm", "self_attn", ("q_proj", "k_proj", "v_proj"), "o_proj"),
    ("post_attention_layernorm", "mlp", ("gate_proj", "up_proj"), "down_proj"),
)


@dataclass(frozen=True)
class Options:
    grid: solver.Grid
    dampening: float
    search: str
    smooth: Callable[[Tensor, Tensor, Tensor], Tensor] | None
    sweeps: int = 0
    repair: bool = True
    first_token_weights: dict[nn.Module, float] = field(default_factory=dict)  # by norm, beside all other tokens


@dataclass
class Fitted:
    codes: Tensor
    scales: Tensor


@dataclass
class Batch:
    """Rows padded on the right, where causal attention keeps the padding from every real token. Padding weighs 0."""

    weights: Tensor
    original: Tensor
    quantized: Tensor
    arguments: list[dict[str, Any]]


class _Recorder(nn.Module):
    """Stands in for a block, to learn the masks and positions that the model would give it."""

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.arguments = arguments
        return hidden


def embed(model: Any, rows: list[Tensor], device: torch.device, weight: float = 1.0) -> list[Batch]:
    recorders, batches = [_Recorder() for _ in model.model.layers], []
    rows, dtype = sorted(rows, key=len, reverse=True), working_dtype(device)
    with patch_attr(model.model, "layers", nn.ModuleList(recorders)), patch_attr(model.model, "norm", nn.Identity()):
        while rows:
            count = max(1, BATCH_TOKENS // len(rows[0]))
            group = [row for row in rows[:count] if len(row) >= 0.75 * len(rows[0])]
            rows, ids = rows[len(group) :], nn.utils.rnn.pad_sequence(group, batch_first=True)
            real = torch.arange(ids.shape[1]) < torch.tensor([len(row) for row in group])[:, None]
            embedded = model.get_input_embeddings()(ids.to(model.device)).float()
            hidden = model.model(inputs_embeds=embedded, use_cache=False).last_hidden_state.to(device)
            positions = tuple(part.to(device, dtype) for part in recorders[0].arguments["position_embeddings"])
            arguments = [
                {"position_embeddings": positions, "attention_mask": r.arguments["attention_mask"]} for r in recorders
            ]
            batches.append(Batch(weight**0.5 * real.to(device), hidden, hidden.clone(), arguments))
    return batches


def plain_copy(module: nn.Module, device: torch.device, dtype: torch.dtype | None = None, share: bool = False) -> Any:
    """A copy without llmcompressor's wrappers around `forward`. `share` saves copying weights that are only read."""
    weights = {
        id(each): nn.Parameter(each.to(device, dtype, copy=not share), requires_grad=False)
        for each in module.parameters()
    }
    duplicate = copy.deepcopy(module, weights).to(device)
    for part in duplicate.modules():
        vars(part).pop("forward", None)
    return duplicate


def fit(model: Any, batches: list[Batch], options: Options) -> dict[Any, Fitted]:
    """Codes and scales for each linear layer of the blocks. Smoothing is written into the model's norms and biases."""
    fitted: dict[Any, Fitted] = {}
    progress.current().expect(len(model.model.layers), "blocks")
    if not options.repair:  # one stream is enough
        batches = [replace(batch, original=batch.quantized) for batch in batches]
    for index, block in enumerate(model.model.layers):
        working = plain_copy(block, batches[0].original.device)
        for names in HALVES:
            half = _Half(block, working, names, index, batches, options, fitted)
            half.fit_first_layers()
            half.fit_last_layer()
        progress.current().advance()
    return fitted


class _Half:
    def __init__(
        self,
        block: Any,
        working: Any,
        names: tuple[str, str, tuple[str, ...], str],
        index: int,
        batches: list[Batch],
        options: Options,
        fitted: dict[Any, Fitted],
    ) -> None:
        norm, inner, self.first, self.last = names
        self.model_norm, self.model_inner = getattr(block, norm), getattr(block, inner)
        self.multiplier = getattr(block, "residual_multiplier", 1.0)  # Granite's
        self.index, self.batches, self.options, self.fitted = index, batches, options, fitted
        self.device = batches[0].original.device
        self.dtype = working_dtype(self.device)
        self.norm = getattr(working, norm).float()
        self.inner = getattr(working, inner).to(self.dtype)

    def _run(self, x: Tensor, batch: Batch) -> Tensor:
        if self.last != "o_proj":
            return self.inner(x.to(self.dtype))
        arguments = batch.arguments[self.index]
        mask = None if arguments["attention_mask"] is None else arguments["attention_mask"].to(self.device)
        return self.inner(x.to(self.dtype), **{**arguments, "attention_mask": mask})[0]

    def _normed(self, stream: Tensor) -> Tensor:
        return nn.functional.rms_norm(stream, stream.shape[-1:], self.norm.weight, self.norm.variance_epsilon)

    def _sums(self, inputs: int, outputs: int) -> Sums:
        tokens = sum(batch.weights.numel() for batch in self.batches)
        return Sums(inputs, outputs, self.device, -(-tokens // SMOOTHING_TOKENS) if self.options.smooth else 0)

    def _weights(self, names: tuple[str, ...]) -> Tensor:
        return torch.cat([getattr(self.model_inner, name).weight.to(self.device, torch.float32) for name in names])

    def fit_first_layers(self) -> None:
        """They read the same input, so they share one Hessian. Their target is what the original's gave."""
        W = self._weights(self.first)
        sums = self._sums(W.shape[1], W.shape[1])
        for batch in self.batches:
            x, gap = self._normed(batch.quantized), None
            if self.options.repair:
                gap = (original := self._normed(batch.original)) - x
                batch.original.add_(self._run(original, batch), alpha=self.multiplier)
            sums.add(x.to(self.dtype), gap, batch.weights)
        s = torch.ones_like(W[0])
        if self.options.smooth:
            X = torch.cat(sums.sample)
            if weight := self.options.first_token_weights.get(self.model_norm):
                firsts = self._normed(torch.cat([batch.quantized[:, 0] for batch in self.batches]))
                X = torch.cat([X, firsts * (weight * len(X) / len(firsts)) ** 0.5])
            wanted = self.options.smooth(X, W, torch.arange(len(s), device=self.device))
            s = self._divide(self.model_norm.weight.data, wanted)
        H = sums.hessian()
        if self.options.repair:
            # Repairing the identity, and then applying W, gives the same for less: these layers have many rows.
            W = linear(W, solver.retarget(torch.eye(len(H), device=self.device), H, sums.G, self.options.dampening).T)
        self._solve(self.first, W, H, s)

    def fit_last_layer(self) -> None:
        """Its target is whatever would make the two streams equal again."""
        layer, W = getattr(self.inner, self.last), self._weights((self.last,))
        sums, inputs = self._sums(W.shape[1], W.shape[0]), []
        with patch_attr(self.inner, self.last, nn.Identity()):
            for batch in self.batches:
                inputs.append(x := self._run(self._normed(batch.quantized), batch))
                target = (batch.original - batch.quantized).div_(self.multiplier) if self.options.repair else None
                # The next norm divides a token by its size, so an error in a large token matters less.
                sums.add(x, target, batch.weights / (batch.original.norm(dim=-1) + 1e-6))
        s = torch.ones_like(W[0])
        if self.options.smooth:
            feeder = getattr(self.model_inner, self.first[-1])
            source = torch.arange(feeder.out_features, device=self.device)
            if self.last == "o_proj":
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
        self._solve((self.last,), W, H, s)
        for batch, x in zip(self.batches, inputs, strict=True):
            batch.quantized.add_(layer(x), alpha=self.multiplier)

    def _divide(self, stored: Tensor, s: Tensor) -> Tensor:
        """Divide values of the checkpoint by s. Returns the factor that really applies, once they are rounded."""
        before = stored.to(self.device, torch.float32, copy=True)
        after = self.options.grid.storable(before / s)
        stored.copy_(torch.where(before == 0, 0, after))
        return torch.where(before == 0, s, before / after)

    def _solve(self, names: tuple[str, ...], W: Tensor, H: Tensor, s: Tensor) -> None:
        """The working block's inputs are not smoothed, so its weights are not either."""
        options, W, H = self.options, W.mul_(s), H.div_(s).div_(s[:, None])
        codes, scales = solver.quantize(W, H, options.grid, options.dampening, options.search, options.sweeps)
        sizes = [getattr(self.inner, name).out_features for name in names]
        parts = (each.split(sizes) for each in (codes, scales, solver.dequantize(codes, scales).div_(s)))
        for name, own_codes, own_scales, weight in zip(names, *parts, strict=True):
            getattr(self.inner, name).weight.copy_(weight)
            kept = own_codes.to("cpu", torch.float8_e4m3fn if options.grid.floating else torch.int8)
            self.fitted[getattr(self.model_inner, name)] = Fitted(kept, own_scales.cpu().clone())
