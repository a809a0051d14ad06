"""Quantizing a sublayer that every token takes: attention, a recurrent layer, or a dense MLP."""

from typing import Any

import torch
from compressed_tensors.utils import patch_attr
from torch import Tensor, nn

from shrinklab.quantization.matched import solver
from shrinklab.quantization.matched.fitter import Batch, Fitter, wanted_output
from shrinklab.runtime.arithmetic import linear

WEAK_CHANNEL = 0.05  # a norm's channel hardly reaches the stream if its squared weight is this share of the mean


class DenseFitter(Fitter):
    """Fits the layers that read the norm, and then the output layer."""

    def fit(self) -> None:
        self.inner = self.block.part(self.sublayer.module)
        self.inner.working.to(self.run.dtype)
        after = self.sublayer.norm_after
        self.norm_after: Any = getattr(self.block.working, after).float() if after else None
        self._fit_input_layers()
        if self.to_fit(self.inner, self.sublayer.output):
            self._fit_output_layer()
        else:
            self._advance([None] * len(self.run.batches))

    def _forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.sublayer.kind != "attention":
            return self.inner.working(x.to(self.run.dtype))
        mask, positions = (batch.arguments[self.index][name] for name in ("attention_mask", "position_embeddings"))
        mask = None if mask is None else mask.to(self.device)
        positions = positions and tuple(part.to(self.device) for part in positions)
        return self.inner.working(x.to(self.run.dtype), position_embeddings=positions, attention_mask=mask)[0]

    def _add(self, stream: Tensor, output: Tensor) -> Tensor:
        return stream.add_(self.norm_after(output.float()) if self.norm_after else output, alpha=self.multiplier)

    def _fit_input_layers(self) -> None:
        """Fit the layers that read the norm to the original model's outputs. They share one Hessian."""
        names, width = self.to_fit(self.inner, *self.sublayer.inputs), len(self.norm.weight)
        sums = self.sums(width, width, self.tokens)
        for stored in self.run.batches:
            batch = stored.on(self.device)
            x, gap = self.normed(batch.quantized), None
            if self.options.repair:
                gap = (original := self.normed(batch.original)) - x
                stored.original.copy_(self._add(batch.original, self._forward(original, batch)))
            if names:
                sums.add(x.to(self.run.dtype), gap, batch.weights)
        if not names:
            return
        W = self.weights(self.inner, *names)
        s, norm = torch.ones_like(W[0]), getattr(self.block.model, self.sublayer.norm)
        # Smoothing changes every layer that reads the norm, and a recurrent layer's gates keep their weights.
        if self.options.smooth and names == self.sublayer.inputs and self.sublayer.kind != "recurrent":
            X = torch.cat(sums.sample)
            if weight := self.options.sink_weights.get(norm):
                firsts = self.normed(torch.cat([batch.quantized[:, 0] for batch in self.run.batches]).to(self.device))
                X = torch.cat([X, firsts * (weight * len(X) / len(firsts)) ** 0.5])
            wanted = self.options.smooth(X, W, torch.arange(width, device=self.device))
            s = self.divide(norm.weight.data, wanted, self.run.norm_offset)
        H = sums.hessian()
        if self.options.repair:
            W = linear(W, self.input_repair(H, sums.G))
        self.solve(self.inner, names, W, H, s)

    def _fit_output_layer(self) -> None:
        """Fit the output layer to whatever output would make the two streams equal again."""
        name = self.sublayer.output
        layer, W = getattr(self.inner.working, name), self.weights(self.inner, name)
        sums, inputs = self.sums(W.shape[1], W.shape[0], self.tokens), []
        with patch_attr(self.inner.working, name, nn.Identity()):
            for stored in self.run.batches:
                batch = stored.on(self.device)
                x = self._forward(self.normed(batch.quantized), batch)
                # These inputs are several times the size of a stream. A GPU computes them again, to spare its memory.
                inputs.append(x if x.is_cpu else None)
                target, weights = wanted_output(batch, self.multiplier, self.options.repair)
                if self.norm_after:
                    target, weights = self._before_the_norm(layer(x).float(), target, weights)
                sums.add(x, target, weights)
        s = torch.ones_like(W[0])
        if self.options.smooth:
            feeder = "norm" if self.sublayer.kind == "recurrent" else self.sublayer.inputs[-1]
            s = self.smooth_output(self.inner, feeder, torch.cat(sums.sample), W)
        H = sums.hessian()
        if self.options.repair:
            W = solver.retarget(W, H, sums.G - linear(W, H), self.options.dampening)
        self.solve(self.inner, (name,), W, H, s)
        self._advance(inputs)

    def _advance(self, inputs: list[Tensor | None]) -> None:
        """Move the quantized stream past the sublayer. `inputs` are each batch's to the output layer, if kept."""
        layer = getattr(self.inner.working, self.sublayer.output)
        for stored, kept in zip(self.run.batches, inputs, strict=True):
            stream = stored.quantized.to(self.device)
            output = self._forward(self.normed(stream), stored) if kept is None else layer(kept)
            stored.quantized.copy_(self._add(stream, output))

    def _before_the_norm(self, output: Tensor, target: Tensor | None, weights: Tensor) -> tuple[Tensor | None, Tensor]:
        """Restate a target and its tokens' weights for an output layer that a norm follows."""
        size = output.square().mean(-1, keepdim=True).add_(1e-12).sqrt_()
        if target is not None:
            gain = self.norm_after(torch.ones_like(output[0, 0]))
            inverse = gain / (gain.square() + WEAK_CHANNEL * gain.square().mean())
            target = output + (target - self.norm_after(output)) * size * inverse
        return target, weights / size[..., 0]
