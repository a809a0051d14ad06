"""The inputs of a search's trials, for `tune` and for a Katib trial's pod."""

from shrinklab.api.download import download
from shrinklab.config.settings import Settings
from shrinklab.data import overlap
from shrinklab.data.reader import DataReader
from shrinklab.storage.workspace import Workspace
from shrinklab.workflows.trial import TrialRunner


def trial_runner(settings: Settings, workspace: Workspace) -> TrialRunner:
    """Fetch the model and both texts, once for all trials."""
    reader = DataReader(settings.data, workspace)
    text = reader.calibration(settings.calibration)
    heldout = overlap.without_seen(reader.heldout(settings.evaluation), text)
    return TrialRunner(download(settings), settings.recipe, text, heldout, workspace)
