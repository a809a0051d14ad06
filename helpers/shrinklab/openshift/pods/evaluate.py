"""The evaluate step."""

import re

from shrinklab.api.evaluate import evaluate
from shrinklab.openshift.pods import gpu
from shrinklab.report import page
from shrinklab.storage.workspace import Workspace


def run(values: str) -> tuple[dict[str, float], str]:
    """Return the run's metrics and its report. Any verdict but a pass fails the next step, after its upload."""
    settings = gpu.enter(values)
    record = evaluate(settings)
    metrics = record.closeness.model_dump(include={"kl", "top1_agreement", "base_perplexity", "perplexity"})
    for score in record.scores:
        name = re.sub(r"\W+", "_", f"{score.task} {score.metric}")
        metrics |= {f"{name}_base": score.base, name: score.quantized}
    report = page.html(settings.output_path, Workspace(settings.workspace))
    return {**metrics, "verdict_passed": int(record.verdict.passed)}, report
