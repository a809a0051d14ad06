"""The text and tasks that a model is judged on, kept apart from the text that it was calibrated on."""

from shrinklab.config.settings import Settings
from shrinklab.data import overlap
from shrinklab.data.reader import DataReader
from shrinklab.data.tokens import CalibrationText, HeldoutText
from shrinklab.evaluation import tasks
from shrinklab.records.model import Checkpoint
from shrinklab.runtime.digests import fingerprint
from shrinklab.storage.workspace import Workspace


def set_aside(text: CalibrationText, token_rows: list[list[int]], settings: Settings, workspace: Workspace) -> None:
    """Refuse held-out text that overlaps this calibration text, and keep a copy for `evaluate` to compare with."""
    reader = DataReader(settings.data, workspace)
    with workspace.quiet():
        overlap.without_seen(reader.heldout(settings.evaluation), text)
    reader.keep_copy(text, fingerprint(token_rows))


def for_checkpoint(
    checkpoint: Checkpoint, settings: Settings, workspace: Workspace
) -> tuple[HeldoutText, list[tasks.Task]]:
    """Read the held-out text and the tasks, and refuse any that the checkpoint was calibrated on."""
    reader = DataReader(settings.data, workspace)
    heldout, text = reader.heldout(settings.evaluation), reader.calibrated_on(checkpoint.calibration)
    if text:
        heldout = overlap.without_seen(heldout, text)
    return heldout, [tasks.load(spec, text) for spec in tasks.specs(settings.evaluation, reader.data_dir)]
