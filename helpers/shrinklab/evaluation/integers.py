"""Run an int8 checkpoint on its codes. transformers rounds the same values, and then multiplies them as floats."""

from pathlib import Path
from typing import Any

from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from torch import Tensor, nn

from shrinklab import compat
from shrinklab.config import formats
from shrinklab.models import loading
from shrinklab.runtime import arithmetic, device
from shrinklab.storage.atomic import read_json

ROUNDING = {"num_bits", "type", "symmetric", "strategy", "dynamic"}


class Int8Linear(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.weight, self.weight_scale, self.bias = layer.weight, layer.weight_scale, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        y = arithmetic.int8_linear(*arithmetic.int8_rows(x.flatten(0, -2)), self.weight, self.weight_scale)
        return (y if self.bias is None else y.add_(self.bias)).unflatten(0, x.shape[:-1])


def suits(folder: Path) -> bool:
    """Tell whether this is a W8A8 checkpoint, and will run on a processor with fast int8 products."""
    config = read_json(folder / "config.json").get("quantization_config")
    if not config or not arithmetic.has_fast_int8(device.current()):
        return False
    if formats.online_transforms(config.get("transform_config")):
        return False
    wanted = dict.fromkeys(("weights", "input_activations", "output_activations"), ROUNDING)
    groups = QuantizationConfig.model_validate(config).config_groups
    schemes = [scheme for name, scheme in groups.items() if name != compat.READER_HINT]
    w8a8 = preset_name_to_scheme("W8A8", ["Linear"]).model_dump(include=wanted)
    return all(scheme.model_dump(include=wanted) == w8a8 for scheme in schemes)


def load_model(folder: Path) -> Any:
    model = loading.load_model(folder, dequantize=False)
    compat.keep_compressed(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and hasattr(layer, "quantization_scheme"):
            model.set_submodule(name, Int8Linear(layer))
    return model
