"""`shrinklab.evaluate`."""

from typing import Any

from shrinklab.api import evaluation_inputs
from shrinklab.api.checkpoints import matching_checkpoint
from shrinklab.api.common import begin, report_progress
from shrinklab.api.download import download
from shrinklab.config.settings import Settings
from shrinklab.evaluation import stage
from shrinklab.records.evaluation import Evaluation


def evaluate(settings: Settings | None = None, /, **keywords: Any) -> Evaluation:
    """Compare the quantized model with its base, on held-out text and lm-eval tasks, and give a verdict.

    A failing verdict is returned, so that it can be inspected. The result's `require_pass()` raises on one.
    """
    settings, workspace = begin(settings, keywords)
    with workspace.lock(settings.output_path):
        checkpoint, source = matching_checkpoint(settings, workspace), download(settings)
        stage.require_made_from(checkpoint, source)
        with workspace.step("Reading the held-out text and the tasks"):
            heldout, loaded = evaluation_inputs.for_checkpoint(checkpoint, settings, workspace)
        record = workspace.save(stage.evaluate(source, checkpoint, heldout, loaded, settings.verdict, workspace))
    report_progress(settings, record.stage, record.verdict)
    return record
