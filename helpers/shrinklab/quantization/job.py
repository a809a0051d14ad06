"""The quantize stage. Notebook 03 takes the same steps as `Job.run`, one cell each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shrinklab.config.recipe import RecipeConfig, read_recipe_text
from shrinklab.data.tokens import CalibrationText
from shrinklab.errors import LabError
from shrinklab.models import families
from shrinklab.quantization import reuse
from shrinklab.quantization.checkpoint import open_checkpoint, replacing_checkpoint, require_replaceable
from shrinklab.quantization.plan import make_plan, unused_settings
from shrinklab.records import now
from shrinklab.records.model import Calibration, Plan, Quantization, SourceModel
from shrinklab.runtime import device
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import done, say
from shrinklab.storage.workspace import Workspace

if TYPE_CHECKING:
    from shrinklab.quantization.runs import Run

START_AGAIN = "Run every cell again from the one with job.load(), which also makes a fresh recipe."


def quantize(
    source: SourceModel, recipe: RecipeConfig, text: CalibrationText | None, name: str, workspace: Workspace
) -> Quantization:
    """Quantize a model into the workspace under this name. `text` may be None if the plan needs none."""
    return Job(source, recipe, text, name, workspace).run()


class Job:
    """Everything around llmcompressor's `oneshot` call: its inputs, its progress, and saving what it made.

    `name_for` gives the name to save a plan's checkpoint under, or refuses one that is taken. `recipe_file` is a local
    copy of the `recipe` setting's file.
    """

    def __init__(
        self,
        source: SourceModel,
        recipe: RecipeConfig,
        text: CalibrationText | None,
        name: str,
        workspace: Workspace,
        after_saving: Callable[[str], None] = lambda _: None,
        name_for: Callable[[Plan], str] | None = None,
        recipe_file: Path | None = None,
    ) -> None:
        self._after_saving, self._name_for = after_saving, name_for or (lambda _: name)
        self.source, self.name, self.workspace, self._recipe = source, name, workspace, recipe
        self.folder, self.family = workspace.model(name), families.FAMILIES.get(source.model_type)
        require_replaceable(self.folder)
        self._file = recipe_file or (Path(recipe.recipe).expanduser() if recipe.recipe else None)
        self._file_digest = fingerprint(read_recipe_text(self._file)) if self._file else None
        with workspace.quiet():
            self.plan = make_plan(recipe, source, self._file)
        if unused := unused_settings(recipe, self.plan):
            what = "a recipe file" if recipe.recipe else f"{self.plan.quantization_type} by {self.plan.method}"
            done(f"Unused, having no effect on {what}: {', '.join(unused)}.")
        self.pipeline = "matched" if self.plan.method == "matched" else "independent"
        self.rows: list[list[int]] = []
        self._calibration: Calibration | None = None
        self._model_is_fresh = False
        self._finished: Run | None = None
        with workspace.step("Tokenizing the calibration text" if self.plan.needs_text else "Loading the tokenizer"):
            from shrinklab.models import loading

            self.tokenizer = loading.load_tokenizer(source.path)
            if text and self.plan.needs_text:
                self.rows = rows = text.tokenize(self.tokenizer, loading.load_config(source.path))
                self._calibration = Calibration(
                    **text.config.model_dump(), rows=len(rows), tokens=sum(map(len, rows)), digest=fingerprint(rows)
                )

    def run(self) -> Quantization:
        """Quantize and save, unless an untouched checkpoint of the same model, plan and text is already there."""
        if record := reuse.mended(self.name, self._inputs, self.workspace):
            done(f"{self.name} is up to date")
            return record
        self.load()
        from llmcompressor import oneshot

        recipe = self.recipe()
        with self.running(recipe):
            oneshot(
                model=self.model, processor=self.tokenizer, dataset=self.dataset, recipe=recipe, pipeline=self.pipeline
            )
        return self.save()

    def finished(self) -> Quantization | None:
        """Return the record of an earlier run that had this job's inputs, if its files need no change."""
        return reuse.finished(self.name, self._inputs, self.workspace)

    @property
    def _inputs(self) -> reuse.Inputs:
        return reuse.Inputs(self.source, self.plan, self.rows, self._file_digest)

    def load(self) -> None:
        """Load the model, and set `model`, `dataset`, and the arguments `scheme`, `ignore` and `kv_cache_scheme`."""
        self._model_is_fresh, self._finished = False, None
        with self.workspace.step("Loading the model"):
            import torch

            from shrinklab.models import loading
            from shrinklab.quantization import own_recipes
            from shrinklab.quantization.targets import Targets

            # `matched` converts one block at a time to float32 by itself.
            self.model = loading.load_for_quantizing(
                self.source.path, "auto" if self.plan.method == "matched" else None
            )
            self._targets = Targets(self.model, self._recipe, self.plan, self._file)
            config, self.ignore = own_recipes.quantizers(self.recipe())[-1].resolved_config, self._targets.ignore
            self.scheme, self.kv_cache_scheme = next(iter(config.config_groups.values())), config.kv_cache_scheme
            items: Any = [
                {"input_ids": torch.tensor(r), "attention_mask": torch.ones(len(r)).long()} for r in self.rows
            ]
            self.dataset = torch.utils.data.DataLoader(items) if items else None
        self._model_is_fresh = True
        if self.plan.note:
            say(self.plan.note)

    def recipe(self) -> list[Any]:
        """Return fresh modifiers that carry out the settings on the loaded model."""
        return self._targets.modifiers()

    @contextmanager
    def running(self, recipe: Any = None) -> Iterator[None]:
        """Show progress during `oneshot`, and note what it did if it finishes.

        Give the recipe, so that one that cannot be served is refused before the work, and `pipeline` is set to suit it.
        """
        from shrinklab.quantization import recipes, runs

        with self.workspace.quiet():
            modifiers = recipes.as_modifiers(recipe)
        if not self._model_is_fresh or any(modifier.initialized for modifier in modifiers):
            raise LabError(f"oneshot needs a model and a recipe that it has not used. {START_AGAIN}")
        run = self._checked(modifiers) if modifiers else None
        if run:
            self._name_for(run.plan)
            self.pipeline = recipes.pipeline_for(modifiers)
            done(run.serving)
        plan, self._model_is_fresh = run.plan if run else self.plan, False
        with self.workspace.step(f"Quantizing to {plan.quantization_type} by {plan.method}") as progress:
            with runs.watching(self.model, progress, stock=self.pipeline != "matched", explain=bool(self._file)):
                yield
            if not (ran := runs.finished_modifiers(self.model)):
                raise LabError(f"oneshot did not finish on job.model, so there is nothing to save. {START_AGAIN}")
            if not run or list(map(id, ran)) != list(map(id, modifiers)):
                run = self._checked(ran)
        self._finished = run.finished(progress.seconds)

    def _checked(self, modifiers: list[Any]) -> "Run":
        from shrinklab.quantization import runs

        with self.workspace.quiet():
            return runs.check(self.model, modifiers, self._targets, self._inputs)

    def save(self) -> Quantization:
        """Write the checkpoint of a finished run, check it, and record it. An older one stays until then."""
        from shrinklab.quantization import runs, saving

        if not (run := self._finished) or runs.was_run_again(self.model, run):
            raise LabError(f"There is no finished run to save, and any earlier checkpoint stays. {START_AGAIN}")
        name, calibration = self._name_for(run.plan), self._calibration if run.plan.needs_text else None
        with self.workspace.lock(name), self.workspace.step(f"Saving {name}"):
            if self._name_for(run.plan) != name:
                raise LabError(f"Another process has just saved {name}. Save again.")
            with replacing_checkpoint(name, self.workspace) as fresh:
                predicted = saving.save(self.model, self.source, run, calibration, fresh)
            record = Quantization(
                **dict(open_checkpoint(name, self.workspace)),
                created_at=now(),
                predicted_bytes=predicted,
                base_bytes=self.source.bytes,
                seconds=run.seconds,
                inputs=run.inputs.digest(),
                device=device.name(),
            )
            self.workspace.save(record)
        if run.plan.variant != self.plan.variant:
            say(f"This recipe is your own, so its model is {name}. To evaluate and upload it, set output_path to that.")
        if device.has_gpu():
            self._leave_the_gpu()
        self._after_saving(name)
        return record

    def _leave_the_gpu(self) -> None:
        """Move the model to the host. Notebook 03's kernel keeps the job while notebook 04 needs the GPU."""
        from compressed_tensors.offload import remove_dispatch

        remove_dispatch(self.model).cpu()
        device.release_memory()
