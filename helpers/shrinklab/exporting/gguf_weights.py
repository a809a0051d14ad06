"""A layer's stored tensors as GGUF data, whichever recipe made them.

A Q4_0, Q8_0 or MXFP4 block is 32 codes and one scale. Where a checkpoint's groups are whole numbers of such blocks,
codes are copied and nothing is rounded again. Other codes, such as fp8's, are multiplied out.
"""

from collections.abc import Mapping
from math import ceil
from typing import Any

import gguf
import numpy as np
import torch

from shrinklab.errors import LabError
from shrinklab.records import JsonObject

Type = gguf.GGMLQuantizationType
Converted = tuple[np.ndarray, Any]  # data, and its GGUF type
BLOCK = 32
PARTS = ("weight", "weight_packed", "weight_scale", "weight_shape")
NO_PLACE_FOR = {
    "weight_zero_point": "the zero points of asymmetric weights",
    "weight_g_idx": "groups in activation order",
    "weight_global_scale": "NVFP4's two levels of scales",
}


def cannot_express(what: str) -> LabError:
    return LabError(f"GGUF cannot express {what}. Serve this model with vLLM.")


def weight_formats(quantization: JsonObject) -> list[JsonObject]:
    """List the weights' formats in a config's `quantization_config`. Refuses what no layer's tensors would show."""
    if quantization.get("transform_config"):
        raise cannot_express("the transforms in this model's config.json")
    formats = [group["weights"] for group in quantization.get("config_groups", {}).values() if group.get("weights")]
    if not all(each.get("symmetric", True) for each in formats):
        raise cannot_express(NO_PLACE_FOR["weight_zero_point"])
    return formats


def convert(layer: str, parts: Mapping[str, torch.Tensor], shape: torch.Size, formats: list[JsonObject]) -> Converted:
    """Convert a layer's weight, given its tensors by the last word of their names, and the config's shape."""
    for part in parts.keys() & NO_PLACE_FOR.keys():
        raise cannot_express(f"{NO_PLACE_FOR[part]} ({layer}.{part})")
    stored = parts.get("weight_packed", parts.get("weight"))
    if stored is None or ("weight_scale" not in parts and (stored.element_size() == 1 or "weight" not in parts)):
        raise LabError(f"The files lack {layer}.weight or its scales. Fetch or make the model again.")
    if "weight_scale" not in parts:
        return unquantized(f"{layer}.weight", stored, shape)
    scales = parts["weight_scale"]
    if scales.dtype == torch.uint8:  # a power of two
        if stored.dtype != torch.uint8 or (*stored.shape, *scales.shape) != _mxfp4_shapes(shape):
            raise cannot_express(f"the microscaling format of {layer}")
        return _blocks(scales[..., None], _in_halves(_nibbles(stored))), Type.MXFP4
    codes, bits = _codes(layer, stored, parts.get("weight_shape"), shape)
    scales, run = _scales_by_row(layer, scales.float(), shape, formats)
    if bits and run % BLOCK == 0 and _fits_float16(scales):
        per_block = scales.half().repeat_interleave(run // BLOCK, 1)[:, : shape[1] // BLOCK, None]
        packed = _in_halves((codes + 8).to(torch.uint8)) if bits == 4 else codes.view(torch.uint8)
        return _blocks(per_block.contiguous().view(torch.uint8), packed), Type.Q4_0 if bits == 4 else Type.Q8_0
    return unquantized(f"{layer}.weight", codes.float() * scales.repeat_interleave(run, 1)[:, : shape[1]], shape)


def unquantized(name: str, values: torch.Tensor, shape: torch.Size) -> Converted:
    """Return a matrix in float16 if that holds it, and anything else in float32."""
    _require_shape(name, values.shape, shape)
    if values.ndim > 1 and _fits_float16(values):
        return values.half().numpy(), Type.F16
    if not values.isfinite().all():
        raise LabError(f"{name} holds NaN or infinite values. Fetch or make the model again.")
    return values.float().numpy(), Type.F32


def _fits_float16(values: torch.Tensor) -> bool:
    """Tell whether no row overflows, or is so small that float16 loses a hundredth of it."""
    largest = values.abs().amax(-1).float()
    return bool((largest <= 65504).all() and ((largest == 0) | (largest >= 3e-6)).all())


def _require_shape(name: str, found: Any, expected: torch.Size) -> None:
    if list(found) != list(expected):
        raise LabError(
            f"{name} has the shape {list(found)}, where config.json makes it {list(expected)}. "
            "Restore the config.json that came with these weights."
        )


def _mxfp4_shapes(shape: torch.Size) -> tuple[float, ...]:
    return shape[0], shape[1] / 2, shape[0], shape[1] / BLOCK


def _codes(
    layer: str, stored: torch.Tensor, listed: torch.Tensor | None, shape: torch.Size
) -> tuple[torch.Tensor, int]:
    """Return a layer's signed codes, and their bits if they are integers that fill whole blocks, or else 0."""
    _require_shape(f"{layer}.weight", stored.shape if listed is None else listed.tolist(), shape)
    if stored.dtype == torch.int32:  # packed, each as its code plus half of the range
        from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

        widths = [bits for bits in range(1, 9) if ceil(shape[1] * bits / 32) == stored.shape[1]]
        if len(widths) != 1:
            raise cannot_express(f"the packing of {layer}")
        codes, bits = unpack_from_int32(stored, widths[0], shape).contiguous(), 4 if widths[0] <= 4 else 8
    elif stored.dtype in (torch.int8, torch.float8_e4m3fn):
        codes, bits = stored, 8 if stored.dtype == torch.int8 else 0
    else:
        raise cannot_express(f"the {stored.dtype} codes of {layer}")
    return codes, 0 if shape[1] % BLOCK else bits


def _scales_by_row(
    layer: str, scales: torch.Tensor, shape: torch.Size, formats: list[JsonObject]
) -> tuple[torch.Tensor, int]:
    """Return a row of scales for each row of weights, and how many weights of the row share each."""
    rows, columns = shape
    scales = scales.reshape(1, 1) if scales.numel() == 1 else scales
    tiles = {(rows, columns), (1, columns)}
    tiles |= {(1, each["group_size"]) for each in formats if (each.get("group_size") or 0) > 0}
    tiles |= {tuple(each["block_structure"]) for each in formats if each.get("block_structure")}
    fitting = {
        (min(height, rows), min(width, columns))
        for height, width in tiles
        if (ceil(rows / height), ceil(columns / width)) == tuple(scales.shape)
    }
    if len(fitting) != 1:
        raise LabError(f"The scales of {layer} do not match the groups in config.json. Make the model again.")
    ((height, width),) = fitting
    return scales.repeat_interleave(height, 0)[:rows], width


def _nibbles(pairs: torch.Tensor) -> torch.Tensor:
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


def _in_halves(codes: torch.Tensor) -> torch.Tensor:
    """Pack 4-bit codes as GGUF does: a block's first 16 in the low halves of its bytes, and the rest in the high."""
    blocks = codes.reshape(len(codes), -1, BLOCK)
    return (blocks[..., :16] | blocks[..., 16:] << 4).flatten(1)


def _blocks(scale_bytes: torch.Tensor, code_bytes: torch.Tensor) -> np.ndarray:
    return torch.cat([scale_bytes, code_bytes.reshape(*scale_bytes.shape[:2], -1)], -1).flatten(1).numpy()
