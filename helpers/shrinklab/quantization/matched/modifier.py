"""`matched` as an llmcompressor extension. The library still does the recipe, config, packing and saving."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from compressed_tensors.compressors import compress_module
from compressed_tensors.quantization import enable_quantization
from llmcompressor.core import active_session
from llmcompressor.modifiers import Modifier, ModifierFactory
from llmcompressor.modifiers.quantization import QuantizationMixin
from llmcompressor.pipelines import CalibrationPipeline

from shrinklab.errors import LabError
from shrinklab.models import families, footprint, layers
from shrinklab.quantization import kv_cache
from shrinklab.quantization.matched import attention_sinks, blocks, smoothing, solver, synthetic_text
from shrinklab.quantization.matched.fitter import Fitted, Options
from shrinklab.quantization.matched.grid import Grid
from shrinklab.quantization.plan import MATCHED_DAMPENING
from shrinklab.runtime import arithmetic, device

WEIGHT_FORMATS = (("int", 4, "group"), ("int", 8, "channel"), ("float", 8, "channel"))  # those that the solver has


class MatchedModifier(Modifier, QuantizationMixin):
    """GPTQ that fits each layer to the original model's outputs, so that errors do not add up from layer to layer.

    Call it as `oneshot(model=model, dataset=dataset, recipe=[MatchedModifier(...)], pipeline="matched")`.
    It takes GPTQModifier's `scheme`, `config_groups`, `ignore` and `kv_cache_scheme`. For int8 it smooths too: by
    solving for the least noise, or by SmoothQuant's rule if `smoothing_strength` is given.
    """

    requires_calibration_data: bool = True
    dampening_frac: float = MATCHED_DAMPENING
    smoothing_strength: float | None = None
    effort: Literal["normal", "high"] = "normal"

    def on_initialize(self, state: Any, **kwargs: Any) -> bool:
        model = state.model
        if kwargs.get("pipeline") != "matched" or state.data.calib is None:
            raise LabError('MatchedModifier needs oneshot(..., dataset=..., pipeline="matched").')
        if model.config.model_type not in families.FAMILIES:
            raise LabError(
                f"MatchedModifier needs a {families.listed(dense_llama=False)} model. Use GPTQModifier for this one."
            )
        self.initialize_quantization(model)
        self._require_supported_scheme()
        left_alone = set(layers.to_ignore(model))
        for name, module in model.named_modules():
            if hasattr(module, "quantization_scheme") and (
                name in left_alone or isinstance(module, torch.nn.Embedding)
            ):
                raise LabError(f"This recipe quantizes {name}. Add it to `ignore`.")
        return True

    def _require_supported_scheme(self) -> None:
        scheme, *others = self.resolved_config.config_groups.values()
        weights, static = scheme.weights, scheme.input_activations and scheme.input_activations.dynamic is not True
        if (
            others
            or static
            or not weights.symmetric
            or (weights.type, weights.num_bits, weights.strategy) not in WEIGHT_FORMATS
        ):
            raise LabError(
                "MatchedModifier takes one symmetric scheme with no static activation scales, such as W4A16, W8A8 or "
                "FP8_DYNAMIC. Use GPTQModifier for this one."
            )

    def _options(self, dtype: torch.dtype) -> Options:
        (scheme,) = self.resolved_config.config_groups.values()
        weights, smooth = scheme.weights, None
        grid = Grid(weights.num_bits, weights.group_size, weights.type == "float", dtype)
        if scheme.input_activations and grid.bits == 8 and not grid.floating and self.smoothing_strength != 0:
            strength = self.smoothing_strength
            smooth = partial(smoothing.smoothquant, strength=strength) if strength else smoothing.solve
        search = (weights.observer or "imatrix_mse").removeprefix("memoryless_")
        high = self.effort == "high"
        # Nearly all of int8's error is noise from rounding activations, which a second stream cannot repair.
        repair = high or grid.bits == 4 or grid.floating
        return Options(grid, self.dampening_frac, search, smooth, 2 * high, repair)

    @torch.no_grad()
    def fit(self, model: Any, rows: list[torch.Tensor]) -> None:
        """Quantize the model in place, with these rows of tokens as calibration data."""
        options, where = self._options(model.dtype), device.current()
        arithmetic.limit_threads()
        model.eval()
        linear = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
        options = replace(options, ignored=frozenset(m for m in linear if not hasattr(m, "quantization_scheme")))
        if options.smooth is smoothing.solve:
            options = replace(options, sink_weights=attention_sinks.weights(model, rows, where))
        synthetic = synthetic_text.generate(model, rows, where, self.effort) if options.repair else []
        weight = synthetic_text.MAX_WEIGHT * sum(map(len, rows)) / max(1, sum(map(len, synthetic)))
        streams = _place_streams(model, rows + synthetic, 2 if options.repair else 1, where)
        batches = blocks.embed(model, rows, where, streams)
        batches += blocks.embed(model, synthetic, where, streams, min(1, weight)) if synthetic else []
        try:
            fitted = blocks.fit(model, batches, options)
        except torch.linalg.LinAlgError as error:
            raise LabError(
                "A layer's Hessian is singular or not finite. Give more calibration text, or raise dampening_frac."
            ) from error
        del batches
        if self.kv_cache_scheme:  # smoothing has changed the values, so their scales come last
            for layer, each in fitted.items():
                layer.weight.data = solver.dequantize(each.codes, each.scales).to(layer.weight)
            kv_cache.calibrate(model, rows, where)
        while fitted:
            _pack(*fitted.popitem(), options.grid, where)
            device.trim_host_memory()
        model.apply(enable_quantization)


def _place_streams(model: Any, rows: list[torch.Tensor], count: int, where: torch.device) -> blocks.Streams:
    """Keep the streams on the GPU if they fit its free memory beside the solver, and otherwise on the host."""
    if where.type != "cpu":
        device.release_memory()
        shape, itemsize = footprint.Shape.of(model.config.to_dict()), arithmetic.working_dtype(where).itemsize
        needed = shape.stream_bytes(sum(map(len, rows)), count, itemsize)
        needed += shape.block_fitting_bytes(max(map(len, rows)), itemsize)
        if needed > footprint.USABLE * device.gpu().free_bytes:
            return blocks.Streams(count, torch.device("cpu"))
    return blocks.Streams(count, where)


def _pack(layer: Any, fitted: Fitted, grid: Grid, where: torch.device) -> None:
    """Store a layer's codes and scales in the checkpoint's format. The work is done on the device."""
    home, scales = layer.weight.device, fitted.scales.to(where)
    # In 16 bits, code times scale would not always divide back into the same code.
    layer.weight = torch.nn.Parameter(solver.dequantize(fitted.codes.to(where), scales), requires_grad=False)
    layer.weight_scale = torch.nn.Parameter(scales, requires_grad=False)
    compress_module(layer.to(where))
    layer.weight_scale.data = layer.weight_scale.data.to(grid.scale_dtype)
    layer.to(home)


@CalibrationPipeline.register("matched")
class MatchedPipeline(CalibrationPipeline):
    """Hands the rows to MatchedModifier, which needs two streams of activations. Stock pipelines carry one."""

    @staticmethod
    def __call__(model: Any, dataloader: Iterable[dict[str, torch.Tensor]], dataset_args: Any) -> None:
        modifier, *others = active_session().lifecycle.recipe.modifiers
        if others or not isinstance(modifier, MatchedModifier):
            raise LabError('pipeline="matched" takes a recipe of one MatchedModifier and nothing else.')
        rows = [
            ids[mask.bool()]
            for batch in dataloader
            for ids, mask in zip(batch["input_ids"], batch.get("attention_mask", batch["input_ids"] >= 0), strict=True)
        ]
        modifier.fit(model, rows)


ModifierFactory.register("MatchedModifier", MatchedModifier)
