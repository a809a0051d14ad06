"""`shrinklab.quantize` and `shrinklab.prepare_quantization`."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from shrinklab.api import taken_names
from shrinklab.api.common import begin, report_progress
from shrinklab.api.download import download
from shrinklab.api.evaluation_inputs import set_aside
from shrinklab.api.names import Wanted, disagreements
from shrinklab.api.verdicts import refresh_report
from shrinklab.config.settings import Settings
from shrinklab.data.reader import DataReader
from shrinklab.errors import LabError
from shrinklab.quantization.checkpoint import require_replaceable
from shrinklab.quantization.job import Job
from shrinklab.quantization.plan import make_plan
from shrinklab.records.model import Quantization
from shrinklab.runtime.progress import done


def quantize(settings: Settings | None = None, /, **keywords: Any) -> Quantization:
    """Quantize the base model, fetching it if need be, and save it in the workspace as `output_path`.

    A checkpoint that was made from the same model, settings and text, and is untouched since, is kept as it is.
    """
    settings, workspace = begin(settings, keywords)
    name = settings.output_path
    if "output_path" not in settings.given_names and not Wanted.of(settings).is_default(name):
        stored = workspace.require(name, Quantization)  # the user named it, so it is reused but not replaced
        with suppress(LabError):
            if not disagreements(settings, stored) and prepare_quantization(settings, output_path=name).finished():
                done(f"{name} is up to date")
                return stored.replace(path=workspace.model(name))
    return prepare_quantization(settings).run()


def prepare_quantization(settings: Settings | None = None, /, **keywords: Any) -> Job:
    """Return the job that `quantize` would run, so that you can call llmcompressor's `oneshot` yourself."""
    settings, workspace = begin(settings, keywords)
    taken_names.require_not_taken(settings)
    source, text = download(settings), None
    wanted = Wanted(settings.model, source.digest, settings.recipe.variant)
    name = taken_names.name_to_write(settings, wanted)
    require_replaceable(workspace.model(name))
    reader, address = DataReader(settings.data, workspace), settings.recipe.recipe
    with workspace.quiet():
        file = Path(reader.local(address)).expanduser() if address else None
        plan = make_plan(settings.recipe, source, file)
        if plan.variant != plan.quantization_type:
            from shrinklab.quantization.targets import require_servable

            require_servable(source, settings.recipe, plan, file)
    if plan.needs_text:
        with workspace.step("Reading the calibration text"):
            text = reader.calibration(settings.calibration)

    def report(saved: str) -> None:
        refresh_report(saved, workspace)
        report_progress(settings, Quantization.stage)

    name_for = partial(taken_names.name_at_saving, settings, wanted, name)
    job = Job(source, settings.recipe, text, name, workspace, after_saving=report, name_for=name_for, recipe_file=file)
    if text:
        set_aside(text, job.rows, settings, workspace)
    return job
