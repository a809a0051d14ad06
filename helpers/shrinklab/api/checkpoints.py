"""Finding the checkpoint that the settings ask for."""

from pathlib import Path

from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.quantization.checkpoint import open_checkpoint
from shrinklab.records.model import Checkpoint
from shrinklab.storage.workspace import Workspace


def matching_checkpoint(settings: Settings, workspace: Workspace) -> Checkpoint:
    """Open `output_path`, and refuse it if it was made with other settings than those given.

    The caller holds its lock.
    """
    checkpoint = open_checkpoint(settings.output_path, workspace)
    made_with = {**dict(checkpoint.plan), **dict(checkpoint.calibration or {}), "model_id": checkpoint.base.model_id}
    if checkpoint.plan.note:  # the method was changed to suit the model
        del made_with["method"]
    for key, value in settings.given().items():
        if made_with.get(key) is not None and not _same(made_with[key], value):
            raise LabError(
                f"{settings.output_path} was made with {key} {made_with[key]}, and the settings now say {value}. "
                "Run notebook 03_quantize or `shrinklab quantize` again, or choose another output_path."
            )
    return checkpoint


def _same(old: object, new: object) -> bool:
    """Compare two values, counting two spellings of one path as the same."""
    return Path(str(old)).expanduser().resolve() == Path(str(new)).expanduser().resolve()
