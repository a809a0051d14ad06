"""One trial: the quantize stage, then closeness on half of the held-out rows. The other half confirms the winner."""

import shutil
from pathlib import Path

from transformers import AutoConfig

from shrinklab.core import models, tokens
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, fingerprint
from shrinklab.evaluation.subject import Subject
from shrinklab.stages.download import download
from shrinklab.stages.quantize import quantize
from shrinklab.storage.data import with_local_data


class Bench:
    """Trials of one model. They have a workspace of their own, in which the base model's outputs are kept."""

    def __init__(self, settings: Settings) -> None:
        settings, self.base = with_local_data(settings), download(settings)
        folder = Path(self.base["path"])
        self.settings = settings.replace(
            model_id=folder, workspace=settings.workspace / "cache" / "trials", prefetched=None
        )
        self.workspace, self.tokenizer = Workspace(self.settings.workspace), models.load_tokenizer(folder)
        rows = tokens.heldout_rows(settings, self.tokenizer, AutoConfig.from_pretrained(folder, **models.SAFELY))
        self.search_rows, self.unseen_rows = rows[0::2], rows[1::2]

    def _name(self, parameters: Record) -> str:
        return f"trial-{fingerprint(self.base['digest'], parameters)[:8]}"

    def measure(self, parameters: Record, unseen: bool = False) -> Record:
        rows = self.unseen_rows if unseen else self.search_rows
        base = Subject("Base", Path(self.base["path"]), self.base["digest"], self.tokenizer, self.workspace)
        reference = base.reference(rows)
        base.unload()
        made = quantize(self.settings.replace(**parameters, output_path=self._name(parameters)))
        subject = Subject("Trial", Path(made["path"]), fingerprint(made["files"]), self.tokenizer, self.workspace)
        closeness = subject.closeness(rows, reference)
        subject.unload()
        return {
            "kl": closeness["kl"],
            "mb": made["bytes"] / 1e6,
            "seconds": made["seconds"],
            "kl_by_row": closeness["kl_by_row"],
        }

    def keep_only(self, *kept: Record) -> None:
        for folder in self.workspace.folder("models").iterdir():
            if folder.name not in map(self._name, kept):
                shutil.rmtree(folder)
