"""Quantizing a mixture of experts.

Each expert is fitted to the tokens that the router sends it, weighted as the router weights them. A few tokens cannot
fix a Hessian, so each one also counts as many average tokens as it has rows. That calibrates an expert that the text
never reaches, too. Experts are taken in turn, and each makes up for the errors of those before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from compressed_tensors.utils import patch_attr
from torch import Tensor, nn

from shrinklab.models import experts
from shrinklab.models.families import PROJECTIONS, part_of
from shrinklab.quantization.matched import solver
from shrinklab.quantization.matched.fitter import Batch, Fitter, Pair, wanted_output
from shrinklab.quantization.matched.sums import Sums
from shrinklab.runtime.arithmetic import linear

CHUNK = 4096  # tokens that an expert takes at once
AVERAGE_TOKENS = 2048  # the size of the sample that stands for all tokens


@dataclass(frozen=True)
class Branch:
    """An expert, or the MLP that all tokens share, with the tokens that take it and the share of each that it gives."""

    mlp: Pair
    inputs: tuple[str, ...]
    output: str
    tokens: Tensor
    shares: Tensor


class MixtureFitter(Fitter):
    """It holds the tokens of all batches in one matrix, where the streams are, so that an expert takes few steps."""

    def fit(self) -> None:
        batches, repair, width = self.run.batches, self.options.repair, len(self.norm.weight)
        self.home = batches[0].quantized.device
        self.X = torch.empty(self.tokens, width, dtype=self.run.dtype, device=self.home)
        sums = self.sums(width, width, self.tokens)
        for stored in batches:
            batch = stored.on(self.device)
            x = self.normed(batch.quantized)
            sums.add(x.to(self.run.dtype), self.normed(batch.original) - x if repair else None, batch.weights)
        # What the branches have yet to add to the quantized stream, for it to equal the original one.
        self.missing = torch.zeros(self.tokens, width, device=self.home)
        if repair:
            self._take_away(self._route([batch.original for batch in batches]))
            for stored, part in self._with_batches(self.missing):
                stored.original.sub_(part, alpha=self.multiplier)
        importance = []
        for stored, part in self._with_batches(self.missing):
            target, weights = wanted_output(stored.on(self.device), self.multiplier, repair)
            part.zero_() if target is None else part.copy_(target)
            importance.append(weights.flatten())
        self.counts, self.importance = torch.cat([b.weights.flatten() for b in batches]), torch.cat(importance)
        branches = self._route([batch.quantized for batch in batches])
        self._take_away(branches)
        average = sums.hessian() / self.counts.square().sum()
        input_repair = self.input_repair(sums.hessian(), sums.G) if repair else None
        for branch in branches:
            self._take_away([branch], sign=-1)
            if names := self.to_fit(branch.mlp, *branch.inputs):
                self._fit_input_layers(branch, names, average, input_repair)
            if self.to_fit(branch.mlp, branch.output):
                self._fit_output_layer(branch)
            self._take_away([branch])
        for stored, part in self._with_batches(self.missing):
            stored.quantized.copy_(stored.original.sub(part, alpha=self.multiplier))

    def _with_batches(self, matrix: Tensor) -> Iterator[tuple[Batch, Tensor]]:
        parts = matrix.split([batch.weights.numel() for batch in self.run.batches])
        return ((batch, part.view_as(batch.quantized)) for batch, part in zip(self.run.batches, parts, strict=True))

    def _route(self, streams: list[Tensor]) -> list[Branch]:
        """Fill X from these streams, and find which tokens take each branch."""
        sublayer, dtype = self.sublayer, self.run.dtype
        mixture, shared = self.block.part(sublayer.mixture), self.block.part(sublayer.module)
        router, gate = part_of(self.block.working, str(sublayer.router)), part_of(mixture.working, "shared_expert_gate")
        mixture.working.to(dtype)
        routed = []
        for stream, (_, part) in zip(streams, self._with_batches(self.X), strict=True):
            part.copy_(x := self.normed(stream.to(self.device)).to(dtype))
            x = x.flatten(0, 1)
            routed.append((*router(x)[1:], gate(x).sigmoid()[:, 0] if gate else x.new_ones(len(x))))
        shares, chosen, shared_shares = (torch.cat(each) for each in zip(*routed, strict=True))
        pairs = map(Pair, experts.each_of(mixture.model.experts), experts.each_of(mixture.working.experts))
        routes = experts.routes(chosen, shares.float(), mixture.model.experts.num_experts)
        branches = [
            Branch(pair, PROJECTIONS[:2], PROJECTIONS[2], *each) for pair, each in zip(pairs, routes, strict=True)
        ]
        if hasattr(shared.model, sublayer.output):  # last, since it can make up for the errors of every token
            shared.working.to(dtype)
            everyone = torch.arange(self.tokens, device=self.device)
            branches.append(Branch(shared, sublayer.inputs, sublayer.output, everyone, shared_shares.float()))
        return branches

    def _chunks(self, branch: Branch) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield some of a branch's tokens, their inputs, and their shares as a column."""
        for start in range(0, len(branch.tokens), CHUNK):
            tokens = branch.tokens[start : start + CHUNK]
            yield tokens, self._rows(self.X, tokens), branch.shares[start : start + CHUNK, None]

    def _rows(self, matrix: Tensor, tokens: Tensor) -> Tensor:
        return matrix[tokens.to(self.home)].to(self.device)

    def _take_away(self, branches: list[Branch], sign: int = 1) -> None:
        """Take what these branches give from what is missing."""
        for branch in branches:
            for tokens, x, shares in self._chunks(branch):
                given = (branch.mlp.working(x) * shares).to(self.home)
                self.missing.index_add_(0, tokens.to(self.home), given, alpha=-sign)

    def _fit_input_layers(self, branch: Branch, names: tuple[str, ...], average: Tensor, repair: Tensor | None) -> None:
        """These are not smoothed, since the router reads the same norm, and keeps its weights."""
        W = self.weights(branch.mlp, *names)
        sums, shares = Sums(W.shape[1], 0, self.device, every=0), self._relative_shares(branch)
        for (tokens, x, _), share in zip(self._chunks(branch), shares.split(CHUNK), strict=False):
            sums.add(x[None], None, self.counts[tokens] * share)
        H = sums.hessian().add_(average, alpha=len(average))
        W = W if repair is None else linear(W, repair)
        self.solve(branch.mlp, names, W, H, torch.ones_like(W[0]))

    def _fit_output_layer(self, branch: Branch) -> None:
        W, repair = self.weights(branch.mlp, branch.output), self.options.repair
        own, shares = self.sums(W.shape[1], len(W), len(branch.tokens)), self._relative_shares(branch)
        average = self.sums(W.shape[1], 0, AVERAGE_TOKENS)
        sample = torch.arange(0, self.tokens, -(-self.tokens // AVERAGE_TOKENS), device=self.device)
        with patch_attr(branch.mlp.working, branch.output, nn.Identity()):
            for (tokens, x, given), share in zip(self._chunks(branch), shares.split(CHUNK), strict=False):
                target = (self._rows(self.missing, tokens) / given.clamp(min=1e-6))[None] if repair else None
                own.add(branch.mlp.working(x)[None], target, self.importance[tokens] * share)
            scale = (W.shape[1] / self.counts[sample].square().sum().clamp(min=1)).sqrt()
            average.add(branch.mlp.working(self._rows(self.X, sample))[None], None, self.importance[sample] * scale)
        s = torch.ones_like(W[0])
        if self.options.smooth:
            s = self.smooth_output(branch.mlp, branch.inputs[-1], torch.cat(own.sample + average.sample), W)
        H = own.hessian()
        error = own.G - linear(W, H) if repair else None  # the average tokens ask for no change
        H += average.hessian()
        if error is not None:
            W = solver.retarget(W, H, error, self.options.dampening)
        self.solve(branch.mlp, (branch.output,), W, H, s)

    @staticmethod
    def _relative_shares(branch: Branch) -> Tensor:
        """Scale the router's weights so that a typical token of the branch counts as one."""
        return branch.shares / branch.shares.square().mean().sqrt().clamp(min=1e-12)
