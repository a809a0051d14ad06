"""The quantize step."""

import shrinklab
from shrinklab.openshift.pods import gpu


def run(values: str) -> dict[str, float]:
    record = shrinklab.quantize(gpu.enter(values))
    return {"base_mb": record.base_bytes / 1e6, "quantized_mb": record.bytes / 1e6, "seconds": record.seconds}
