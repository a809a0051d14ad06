from shrinklab.pods import gpu
from shrinklab.stages.quantize import quantize


def run(values: str) -> dict[str, float]:
    record = quantize(gpu.enter(values))
    return {"base_mb": record["base_bytes"] / 1e6, "quantized_mb": record["bytes"] / 1e6, "seconds": record["seconds"]}
