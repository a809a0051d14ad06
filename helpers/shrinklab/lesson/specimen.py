"""Props for lesson 02: one real layer with its real inputs, and a few real blocks."""

import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shrinklab.core import arithmetic, models, tokens
from shrinklab.core.errors import LabError
from shrinklab.core.progress import hushed, quiet, step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Workspace
from shrinklab.quantization.plan import LLAMA_LIKE
from shrinklab.stages.download import download
from shrinklab.stages.quantize import quantize
from shrinklab.storage.data import with_local_data
from shrinklab.tuning import preview

BLOCKS = 8
ROWS = 256


class Specimen:
    """`W` is the first rows of a `q_proj`. `calibration`, `heldout` and `random` are inputs to it."""

    def __init__(self, settings: Settings) -> None:
        self.base, self.workspace = download(settings), Workspace(settings.workspace)
        if self.base["model_type"] not in LLAMA_LIKE:
            raise LabError(
                f"This lesson looks inside a block, and needs one of these layouts: {', '.join(LLAMA_LIKE)}."
            )
        folder = preview.shortened(settings, BLOCKS)
        small = {
            "num_calibration_samples": 32,
            "max_seq_length": 512,
            "workspace": settings.workspace / "cache" / "lesson",
        }
        self._settings = with_local_data(settings).replace(model_id=folder, quantization_type="int4", **small)
        with step("Watching a layer at work", self.workspace), torch.no_grad(), arithmetic.fast_linears():
            self._model, tokenizer = models.load_model(folder, torch.float32), models.load_tokenizer(folder)
            rows = tokens.calibration_rows(self._settings, tokenizer, self._model.config)
            self._heldout_rows = tokens.heldout_rows(self._settings, tokenizer, self._model.config)[:8]
            generator = torch.Generator().manual_seed(0)
            noise = [torch.randint(len(tokenizer), (len(row),), generator=generator).tolist() for row in rows]
            layer = self._model.model.layers[len(self._model.model.layers) // 2].self_attn.q_proj
            self.W = layer.weight[:ROWS].clone()
            self.calibration, self.heldout, self.random = (
                self._inputs(layer, each) for each in (rows, self._heldout_rows, noise)
            )
            self._original = self._streams(self._model)

    def _inputs(self, layer: Any, rows: list[list[int]]) -> Tensor:
        seen = []
        with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0][0, 1:])):
            for row in rows:
                self._model.model(torch.tensor([row]), use_cache=False)
        return torch.cat(seen)

    def library_gptq(self, H: Tensor, scales: Tensor, dampening: float) -> Tensor:
        """llmcompressor's GPTQ on `W`, with one 4-bit scale a row and the columns in their own order."""
        with quiet(self.workspace):
            from compressed_tensors.quantization import QuantizationArgs
            from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

            arguments = QuantizationArgs(num_bits=4, strategy="channel", symmetric=True)
            zeros = torch.zeros_like(scales, dtype=torch.int8)
            return quantize_weight(
                self.W[None].clone(), H[None].clone(), scales[None], zeros[None], None, arguments, 128, dampening
            )[0][0]

    def drift(self, method: str) -> list[float]:
        """After each block, how far the int4 model's stream is from the original's, for the median held-out token."""
        with step(f"Quantizing {BLOCKS} blocks by {method}", self.workspace):
            made = hushed(quantize)(self._settings.replace(method=method, output_path=method))
            with torch.no_grad(), arithmetic.fast_linears():
                gap = self._streams(models.load_model(Path(made["path"]), torch.float32)) - self._original
        return (gap.norm(dim=-1) / self._original.norm(dim=-1)).median(1).values.tolist()

    def _streams(self, model: Any) -> Tensor:
        outputs = (
            model.model(torch.tensor([row]), output_hidden_states=True).hidden_states for row in self._heldout_rows
        )
        return torch.cat([torch.cat(states[1:-1]) for states in outputs], 1)  # the last has been through the final norm


def memory_bandwidth() -> float:
    """Bytes a second that this machine reads in a matrix-vector product too large for its caches."""
    matrix = torch.ones(8192, 8192, device=models.device())
    times = []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix[0]).sum().item()
        times.append(time.perf_counter() - started)
    return matrix.nbytes / min(times)
