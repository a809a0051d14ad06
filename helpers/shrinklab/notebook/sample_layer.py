"""Examples for lesson 02: one real layer with its real inputs, and a few real blocks."""

import time
from typing import Any

import torch
from torch import Tensor

from shrinklab import compat
from shrinklab.api.download import download
from shrinklab.config.settings import Settings
from shrinklab.data.reader import DataReader
from shrinklab.errors import LabError
from shrinklab.models import families, loading, shortening
from shrinklab.models.download import describe_folder
from shrinklab.quantization.job import quantize
from shrinklab.runtime import arithmetic, device
from shrinklab.runtime.progress import without_summaries
from shrinklab.storage.workspace import Workspace

BLOCKS = 8
ROWS = 256


class SampleLayer:
    """The first rows `W` of one `q_proj`, and its inputs on `calibration`, `heldout` and `random` tokens.

    The blocks run on the device. These four tensors are small, and are kept on the host for the lesson's own cells.
    """

    def __init__(self, settings: Settings) -> None:
        self.base, self.workspace = download(settings), Workspace(settings.workspace)
        if self.base.model_type not in families.FAMILIES:
            raise LabError(f"This lesson looks inside a block, and needs a {families.listed(dense_llama=False)} model.")
        self._family, folder = (
            families.FAMILIES[self.base.model_type],
            shortening.first_blocks(self.base, BLOCKS, self.workspace),
        )
        small = settings.replace(quantization_type="int4", num_calibration_samples=32, max_seq_length=512)
        self._recipe, reader = small.recipe, DataReader(settings.data, self.workspace)
        self._scratch = Workspace(settings.workspace / "cache" / "lesson")
        with self.workspace.step("Recording a layer's inputs"), torch.no_grad(), arithmetic.fast_linears():
            model, tokenizer = loading.load_for_inference(folder, torch.float32), loading.load_tokenizer(folder)
            self._shortened = without_summaries(describe_folder)(folder, self._scratch)
            self._text = reader.calibration(small.calibration)
            heldout = reader.heldout(small.evaluation)
            rows = self._text.tokenize(tokenizer, model.config)
            self._heldout_rows = heldout.tokenize(tokenizer, model.config)[:8]
            generator = torch.Generator().manual_seed(0)
            ids = min(len(tokenizer), model.get_input_embeddings().num_embeddings)
            noise = [torch.randint(ids, (len(row),), generator=generator).tolist() for row in rows]
            attention = next(each for each in self._family.sublayers if each.kind == "attention")
            blocks = [each for each in self._family.blocks_of(model) if attention in self._family.sublayers_of(each)]
            layer = blocks[len(blocks) // 2].get_submodule(f"{attention.module}.{attention.inputs[0]}")
            self.W = layer.weight[:ROWS].to("cpu", copy=True)
            self.calibration, self.heldout, self.random = (
                self._inputs(model, layer, each) for each in (rows, self._heldout_rows, noise)
            )
            self._original = self._streams(model)
        del model, blocks, layer
        device.release_memory()

    def _inputs(self, model: Any, layer: Any, rows: list[list[int]]) -> Tensor:
        seen = []
        with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, 1:].cpu())):
            for row in rows:
                self._family.decoder_of(model)(torch.tensor([row], device=model.device), use_cache=False)
        return torch.cat(seen)

    def library_gptq(self, H: Tensor, scales: Tensor, dampening: float) -> Tensor:
        """Run llmcompressor's GPTQ on `W`, with one 4-bit scale a row and the columns in their own order."""
        with self.workspace.quiet():
            return compat.gptq_on_one_layer(self.W, H, scales, dampening)

    def drift(self, method: str) -> list[float]:
        """Quantize to int4, and return the median held-out token's relative error in the stream after each block."""
        with self.workspace.step(f"Quantizing {BLOCKS} blocks by {method}"):
            recipe = self._recipe.replace(method=method)
            checkpoint = without_summaries(quantize)(self._shortened, recipe, self._text, method, self._scratch)
            with torch.no_grad(), arithmetic.fast_linears():
                gap = self._streams(loading.load_for_inference(checkpoint.path, torch.float32)) - self._original
            device.release_memory()
        return (gap.norm(dim=-1) / self._original.norm(dim=-1)).median(1).values.tolist()

    def _streams(self, model: Any) -> Tensor:
        decoder = self._family.decoder_of(model)
        outputs = (
            decoder(torch.tensor([row], device=model.device), output_hidden_states=True).hidden_states
            for row in self._heldout_rows
        )
        # The last state has been through the final norm.
        return torch.cat([torch.cat(states[1:-1]).cpu() for states in outputs], 1)


def memory_bandwidth() -> float:
    """Measure the bytes a second that this machine reads in a matrix-vector product too large for its caches."""
    matrix = torch.ones(8192, 8192, device=device.current())
    times = []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix[0]).sum().item()
        times.append(time.perf_counter() - started)
    return matrix.nbytes / min(times)
