"""One trial: the quantize stage, then closeness on half of the held-out rows. The other half confirms the winner."""

import shutil
from dataclasses import dataclass, replace

from shrinklab.config.recipe import RecipeConfig
from shrinklab.data.tokens import CalibrationText, HeldoutText
from shrinklab.errors import LabError
from shrinklab.evaluation.cached_model import CachedModel
from shrinklab.models import loading, shortening
from shrinklab.models.download import describe_folder
from shrinklab.quantization.job import quantize
from shrinklab.records.model import SourceModel
from shrinklab.runtime.digests import fingerprint
from shrinklab.storage.workspace import Workspace
from shrinklab.workflows.search import Point


@dataclass(frozen=True)
class Measurement:
    kl: float
    mb: float
    seconds: float
    kl_by_row: list[float]

    @property
    def metrics(self) -> dict[str, float]:
        return {"kl": self.kl, "mb": self.mb, "seconds": self.seconds}


class TrialRunner:
    """Runs the trials of one model, in a scratch workspace that also keeps the base model's outputs."""

    def __init__(
        self,
        source: SourceModel,
        recipe: RecipeConfig,
        text: CalibrationText,
        heldout: HeldoutText,
        workspace: Workspace,
    ) -> None:
        self.source, self.recipe, self.text, self._heldout, self._workspace = source, recipe, text, heldout, workspace
        self._scratch = Workspace(workspace.root / "cache" / "trials")
        self._tokenizer = loading.load_tokenizer(source.path)
        rows = heldout.tokenize(self._tokenizer, loading.load_config(source.path))
        if len(rows) < 2:
            raise LabError(
                "A search needs at least 2 held-out rows, one to choose by and one to confirm, and "
                f"{heldout.source} has one. Give more heldout_data."
            )
        self.search_rows, self.unseen_rows = rows[0::2], rows[1::2]

    def on_first_blocks(self, blocks: int) -> "TrialRunner":
        """Return a runner for a shortened copy of the model, whose trials are quick previews."""
        folder = shortening.first_blocks(self.source, blocks, self._workspace)
        shortened = describe_folder(folder, self._scratch)
        return TrialRunner(shortened, self.recipe, self.text, self._heldout, self._workspace)

    def _name(self, point: Point) -> str:
        return f"trial-{fingerprint(self.source.digest, point)[:8]}"

    def measure(self, point: Point, unseen: bool = False) -> Measurement:
        """Quantize with the point's settings, and measure on the search's rows or on the unseen ones."""
        rows = self.unseen_rows if unseen else self.search_rows
        with CachedModel("Base", self.source.path, self.source.digest, self._tokenizer, self._scratch) as base:
            reference = base.reference(rows)
        text = replace(self.text, config=self.text.config.replace(**point))
        checkpoint = quantize(self.source, self.recipe.replace(**point), text, self._name(point), self._scratch)
        with CachedModel("Trial", checkpoint.path, checkpoint.digest, self._tokenizer, self._scratch) as model:
            closeness = model.closeness(rows, reference)
        return Measurement(closeness.kl, checkpoint.bytes / 1e6, checkpoint.seconds, closeness.kl_by_row)

    def keep_only(self, *kept: Point) -> None:
        """Delete the checkpoints of all other trials."""
        for folder in self._scratch.folder("models").glob("trial-*"):
            if folder.name not in map(self._name, kept) and not folder.is_symlink():
                shutil.rmtree(folder)
