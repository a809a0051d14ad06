"""Quantize a model with llmcompressor. Notebook 03 takes the same three steps as `quantize`, one cell each."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from shrinklab.core import checkpoint, kit, tokens
from shrinklab.core.errors import LabError
from shrinklab.core.progress import done, say, step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import FORMAT, Record, Workspace, fingerprint, recover, replacing, write_json, write_text
from shrinklab.quantization.plan import CALIBRATION, make_plan
from shrinklab.stages.download import download
from shrinklab.storage.data import with_local_data
from shrinklab.storage.whereabouts import announce

WRITERS = ("llmcompressor", "compressed-tensors", "transformers", "torch")


def quantize(settings: Settings) -> Record:
    """Keeps a checkpoint that was made from the same model, plan and text, and is untouched since."""
    job = Job(settings)
    if record := job.finished():
        done(f"{settings.output_path} is up to date")
        return record
    job.load()
    from llmcompressor import oneshot

    from shrinklab.quantization.recipes import build_recipe

    with job.running():
        recipe = build_recipe(job.plan, job.ignore)
        oneshot(model=job.model, processor=job.tokenizer, dataset=job.dataset, recipe=recipe, pipeline=job.pipeline)
    return job.save()


class Job:
    """Everything around the `oneshot` call: its inputs, its progress, and saving what it made."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.workspace = settings, Workspace(settings.workspace)
        self.folder = self.workspace.model(settings.output_path)
        self._refuse_foreign_folder()
        self.base = download(settings)
        self.plan = make_plan(settings, self.base)
        self.pipeline = "matched" if self.plan.method == "matched" else "independent"
        with step("Reading the calibration text", self.workspace):
            from transformers import AutoConfig

            from shrinklab.core import models

            self.tokenizer = models.load_tokenizer(Path(self.base["path"]))
            config = AutoConfig.from_pretrained(self.base["path"], **models.SAFELY)
            self.rows = (
                tokens.calibration_rows(with_local_data(settings), self.tokenizer, config)
                if self.plan.needs_text
                else []
            )
        self._inputs = fingerprint(self.base["digest"], self.plan.record(), self.rows, kit.versions(*WRITERS))
        self._seconds: float | None = None

    def _refuse_foreign_folder(self) -> None:
        if self.folder.exists() and not (self.folder / checkpoint.PROVENANCE).is_file():
            raise LabError(f"{self.folder} was not made by shrinklab. Move it, or choose another output_path.")
        if self.folder.exists() and (added := checkpoint.added_files(self.folder)):
            raise LabError(f"{added[0]} is not the kit's, and would be lost. Move it, or choose another output_path.")

    def finished(self) -> Record | None:
        with self.workspace.lock(self.settings.output_path):
            recover(self.folder)
            record = self.workspace.find(self.settings.output_path, "quantize")
            if record and record["inputs"] == self._inputs and record["files"] == checkpoint.digests(self.folder):
                return {**record, "path": str(self.folder)}
        return None

    def load(self) -> None:
        """Sets `model`, `dataset`, `scheme` and `ignore`."""
        with step("Loading the model", self.workspace):
            import torch

            from shrinklab.core import models
            from shrinklab.quantization.recipes import build_scheme

            # `matched` widens one block at a time by itself.
            self.model = models.load_model(Path(self.base["path"]), "auto" if self.plan.method == "matched" else None)
            self.scheme, self.ignore = build_scheme(self.plan), _outside_blocks(self.model, self.base)
            items: Any = [
                {"input_ids": torch.tensor(r), "attention_mask": torch.ones(len(r)).long()} for r in self.rows
            ]
            self.dataset = torch.utils.data.DataLoader(items) if items else None
        if self.plan.note:
            say(self.plan.note)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show progress during `oneshot`, and fail if it gave up on GPTQ for any layer."""
        from loguru import logger

        from shrinklab.quantization.recipes import hastened, pinning_only_with_a_gpu

        if getattr(self.model, "_shrinklab_used", False):
            raise LabError("This model has been through oneshot already. Run the cell with job.load() again first.")
        self.model._shrinklab_used = True
        fallbacks: list[str] = []
        with step(f"Quantizing to {self.plan.quantization_type} by {self.plan.method}", self.workspace) as progress:
            progress.expect(len(_blocks(self.model)), "blocks")
            for index, block in enumerate(_blocks(self.model)):
                block.register_forward_pre_hook(lambda *_, index=index: setattr(progress, "done", index))
            sink = logger.add(fallbacks.append, filter=lambda entry: "Hessian inversion failed" in entry["message"])
            try:
                with pinning_only_with_a_gpu(), nullcontext() if self.pipeline == "matched" else hastened(self.model):
                    yield
            finally:
                logger.remove(sink)
            if fallbacks:
                raise LabError(
                    "GPTQ could not invert some layers' Hessians, and would have rounded them plainly. "
                    "Give more calibration text, or raise dampening_frac."
                )
        self._seconds = progress.seconds

    def save(self) -> Record:
        from shrinklab.quantization import saving

        if self._seconds is None:
            raise LabError("There is nothing to save yet. Run oneshot inside `with job.running():` first.")
        name = self.settings.output_path
        calibration = {key: getattr(self.settings, key) for key in CALIBRATION}
        provenance = {
            "format": FORMAT,
            "base": {key: self.base[key] for key in ("model_id", "revision", "digest", "architecture")},
            "plan": self.plan.record(),
            "calibration": {**calibration, "rows": len(self.rows), "tokens": sum(map(len, self.rows))}
            if self.rows
            else {},
            "versions": kit.versions(*WRITERS),
        }
        with self.workspace.lock(name), step(f"Saving {name}", self.workspace):
            self._refuse_foreign_folder()
            with replacing(self.folder) as fresh:
                saving.save(self.model, self.base, fresh)
                sizes = saving.verify(fresh, self.base, self.plan, self.tokenizer)
                write_text(fresh / "README.md", saving.model_card(provenance))
                names = [path.relative_to(fresh).as_posix() for path in checkpoint.visible_files(fresh)]
                write_json(fresh / checkpoint.PROVENANCE, provenance | {"files": names})
                files = checkpoint.digests(fresh)
            record = {"output_path": name, "path": str(self.folder), **provenance, **sizes, "seconds": self._seconds}
            announce(self.settings, "quantize")
            return self.workspace.save(name, "quantize", {**record, "inputs": self._inputs, "files": files})


def _blocks(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]


def _outside_blocks(model: Any, base: Record) -> list[str]:
    """The linear layers to leave alone. Refuses a model whose blocks keep their weights in anything else."""
    import torch

    inside = {module for block in _blocks(model) for module in block.modules()}
    odd = [m for m in inside if not isinstance(m, torch.nn.Linear) and any(p.ndim > 1 for p in m.parameters(False))]
    if odd or not inside:
        kind = type(odd[0]).__name__ if odd else "unknown"
        raise LabError(
            f"{base['architecture']} keeps weights in {kind} layers, and the kit quantizes Linear ones. "
            "Choose a dense model, such as a Llama, Granite, Mistral or Qwen."
        )
    return [name for name, m in model.named_modules() if isinstance(m, torch.nn.Linear) and m not in inside]
