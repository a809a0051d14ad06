import re

from shrinklab.pods import gpu
from shrinklab.reporting import report
from shrinklab.stages.evaluate import evaluate


def run(values: str) -> tuple[dict[str, float], str]:
    """The run's metrics and its report. A failing verdict fails the next step, once that has stored the model."""
    settings = gpu.enter(values)
    record = evaluate(settings)
    metrics = {name: record["closeness"][name] for name in ("kl", "top1_agreement", "base_perplexity", "perplexity")}
    for row in record["scores"]:
        name = re.sub(r"\W+", "_", f"{row['task']} {row['metric']}")
        metrics |= {f"{name}_base": row["base"], name: row["quantized"]}
    return {**metrics, "verdict_passed": int(record["verdict"]["passed"])}, report.html(settings)
