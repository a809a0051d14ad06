"""`shrinklab.quantize` and `shrinklab.prepare_quantization`."""

from functools import partial
from typing import Any

from shrinklab.api.common import begin, report_progress
from shrinklab.api.download import download
from shrinklab.config.settings import Settings
from shrinklab.data.reader import DataReader
from shrinklab.quantization.checkpoint import require_replaceable
from shrinklab.quantization.job import Job
from shrinklab.quantization.plan import make_plan
from shrinklab.records.model import Quantization


def quantize(settings: Settings | None = None, /, **keywords: Any) -> Quantization:
    """Quantize the base model, fetching it if need be, and save it in the workspace as `output_path`.

    A checkpoint that was made from the same model, settings and text, and is untouched since, is kept as it is.
    """
    return prepare_quantization(settings, **keywords).run()


def prepare_quantization(settings: Settings | None = None, /, **keywords: Any) -> Job:
    """Return the job that `quantize` would run, so that you can call llmcompressor's `oneshot` yourself."""
    settings, workspace = begin(settings, keywords)
    require_replaceable(workspace.model(settings.output_path))
    source, text = download(settings), None
    if make_plan(settings.recipe, source).needs_text:
        with workspace.step("Reading the calibration text"):
            text = DataReader(settings.data, workspace).calibration(settings.calibration)
    report = partial(report_progress, settings, Quantization.stage)
    return Job(source, settings.recipe, text, settings.output_path, workspace, after_saving=report)
