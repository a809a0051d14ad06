"""What the fitters have in common. Each quantizes one sublayer of a block, and moves both streams past it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from shrinklab.models.families import Sublayer, part_of
from shrinklab.quantization.matched import solver
from shrinklab.quantization.matched.grid import Grid
from shrinklab.quantization.matched.sums import Sums

SMOOTHING_TOKENS = 4096


@dataclass(frozen=True)
class Options:
    grid: Grid
    dampening: float
    search: str
    smooth: Callable[[Tensor, Tensor, Tensor], Tensor] | None
    sweeps: int = 0
    repair: bool = True
    sink_weights: dict[nn.Module, float] = field(default_factory=dict)  # by norm: see attention_sinks.py
    ignored: frozenset[nn.Module] = frozenset()  # layers that keep their weights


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
class Pair:
    """A module of the model, which keeps its weights, and its copy on the device, which gets quantized ones."""

    model: Any
    working: Any

    def part(self, path: str) -> "Pair":
        return Pair(part_of(self.model, path), part_of(self.working, path))


@dataclass(frozen=True)
class Run:
    """What the fitters of all sublayers share."""

    batches: list[Batch]
    options: Options
    dtype: torch.dtype  # of forward passes
    norm_offset: float
    fitted: dict[Any, Fitted] = field(default_factory=dict)  # by the model's layer


class Fitter:
    """The steps that dense sublayers and mixtures have in common."""

    def __init__(self, run: Run, block: Pair, sublayer: Sublayer, index: int) -> None:
        self.run, self.options, self.block, self.sublayer, self.index = run, run.options, block, sublayer, index
        self.device, self.multiplier = run.batches[0].weights.device, getattr(block.model, "residual_multiplier", 1.0)
        self.norm = getattr(block.working, sublayer.norm).float()
        self.tokens = sum(batch.weights.numel() for batch in run.batches)

    def normed(self, stream: Tensor) -> Tensor:
        if self.run.norm_offset:
            return self.norm(stream)
        return nn.functional.rms_norm(stream, stream.shape[-1:], self.norm.weight, self.norm.variance_epsilon)

    def sums(self, inputs: int, outputs: int, tokens: int) -> Sums:
        return Sums(inputs, outputs, self.device, -(-tokens // SMOOTHING_TOKENS) if self.options.smooth else 0)

    def to_fit(self, module: Pair, *names: str) -> tuple[str, ...]:
        """Return those of a module's layers that the recipe does not ignore."""
        return tuple(name for name in names if getattr(module.model, name) not in self.options.ignored)

    def weights(self, module: Pair, *names: str) -> Tensor:
        return torch.cat([getattr(module.model, name).weight.to(self.device, torch.float32) for name in names])

    def input_repair(self, H: Tensor, G: Tensor) -> Tensor:
        """Return the repair of the identity matrix, which serves every layer that reads the norm, of any height."""
        return solver.retarget(torch.eye(len(H), device=self.device), H, G, self.options.dampening).T

    def smooth_output(self, module: Pair, feeder_name: str, X: Tensor, W: Tensor) -> Tensor:
        """Find the smoothing factors of an output layer's inputs, and divide what produces those inputs by them."""
        assert self.options.smooth
        feeder, source = getattr(module.model, feeder_name), torch.arange(W.shape[1], device=self.device)
        if feeder in self.options.ignored:
            return torch.ones_like(W[0])
        if not isinstance(feeder, nn.Linear):  # the norm that ends a recurrent layer, which its heads may share
            source %= len(feeder.weight)
            return self.divide(feeder.weight.data, self.options.smooth(X, W, source))[source]
        if self.sublayer.kind == "attention":  # each value head feeds several query heads
            heads = source[: feeder.out_features].view(-1, module.working.head_dim)
            source = heads.repeat_interleave(module.working.num_key_value_groups, 0).flatten()
        wanted = self.options.smooth(X, W, source)
        rows = slice(-len(wanted), None)  # Granite's gate and up projections are one layer
        s = self.divide(self.run.fitted[feeder].scales[rows, 0], wanted)
        if feeder.bias is not None:
            self.divide(feeder.bias.data[rows], s)
        return s[source]

    def divide(self, stored: Tensor, s: Tensor, offset: float = 0) -> Tensor:
        """Divide values of the checkpoint by s. Returns the factor that really applies, once they are rounded.

        `offset` is taken off them before they are saved, as llmcompressor does for norms such as Gemma's.
        """
        before, storable = stored.to(self.device, torch.float32, copy=True), self.options.grid.storable
        after = storable(before / s)
        if offset:
            after = storable(storable(after - offset) + offset)
            after = torch.where(after.abs() < 2**-8, before, after)
        stored.copy_(torch.where(before == 0, 0, after))
        return torch.where(before == 0, s, before / after)

    def solve(self, module: Pair, names: tuple[str, ...], W: Tensor, H: Tensor, s: Tensor) -> None:
        """Quantize W with smoothing factors s. The working copy gets the result with the smoothing taken out."""
        options, W, H = self.options, W.mul_(s), H.div_(s).div_(s[:, None])
        codes, scales = solver.quantize(W, H, options.grid, options.dampening, options.search, options.sweeps)
        sizes = [getattr(module.working, name).out_features for name in names]
        parts = (each.split(sizes) for each in (codes, scales, solver.dequantize(codes, scales).div_(s)))
        for name, own_codes, own_scales, weight in zip(names, *parts, strict=True):
            getattr(module.working, name).weight.copy_(weight)
            kept = own_codes.to("cpu", torch.float8_e4m3fn if options.grid.floating else torch.int8)
            self.run.fitted[getattr(module.model, name)] = Fitted(kept, own_scales.cpu().clone())


def wanted_output(batch: Batch, multiplier: float, repair: bool) -> tuple[Tensor | None, Tensor]:
    """Return the output that would close the gap between the streams, and how much each token's error counts.

    The next norm divides a token by its size, so an error in a large token matters less.
    """
    target = (batch.original - batch.quantized).div_(multiplier) if repair else None
    return target, batch.weights / (batch.original.norm(dim=-1) + 1e-6)
