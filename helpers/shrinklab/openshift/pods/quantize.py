"""The quantize step."""

from shrinklab.api.quantize import quantize
from shrinklab.openshift.pods import gpu


def run(values: str) -> dict[str, float]:
    record = quantize(gpu.enter(values))
    return {"base_mb": record.base_bytes / 1e6, "quantized_mb": record.bytes / 1e6, "seconds": record.seconds}
