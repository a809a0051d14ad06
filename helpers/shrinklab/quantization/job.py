"""The quantize stage. Notebook 03 takes the same steps as `Job.run`, one cell each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from shrinklab import compat
from shrinklab.config.recipe import RecipeConfig
from shrinklab.data.tokens import CalibrationText
from shrinklab.errors import LabError
from shrinklab.models import families
from shrinklab.quantization.checkpoint import PROVENANCE, open_checkpoint, require_replaceable
from shrinklab.quantization.plan import make_plan
from shrinklab.records import now
from shrinklab.records.model import Calibration, Origin, Plan, Provenance, Quantization, SourceModel
from shrinklab.runtime import device, digests, kit
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import done, say
from shrinklab.storage.atomic import recover, replacing, write_json, write_text
from shrinklab.storage.workspace import Workspace

WRITERS = ("llmcompressor", "compressed-tensors", "transformers", "torch")


def quantize(
    source: SourceModel, recipe: RecipeConfig, text: CalibrationText | None, name: str, workspace: Workspace
) -> Quantization:
    """Quantize a model into the workspace under this name. `text` may be None if the plan needs none."""
    return Job(source, recipe, text, name, workspace).run()


class Job:
    """Everything around llmcompressor's `oneshot` call: its inputs, its progress, and saving what it made."""

    def __init__(
        self,
        source: SourceModel,
        recipe: RecipeConfig,
        text: CalibrationText | None,
        name: str,
        workspace: Workspace,
        after_saving: Callable[[], None] = lambda: None,
    ) -> None:
        self._after_saving = after_saving
        self.source, self.name, self.workspace, self._recipe = source, name, workspace, recipe
        self.folder, self.family = workspace.model(name), families.FAMILIES.get(source.model_type)
        require_replaceable(self.folder)
        self.plan = make_plan(recipe, source)
        self.pipeline = "matched" if self.plan.method == "matched" else "independent"
        self.rows: list[list[int]] = []
        self._calibration: Calibration | None = None
        self._seconds: float | None = None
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
        if record := self.finished():
            done(f"{self.name} is up to date")
            return record
        self.load()
        from llmcompressor import oneshot

        from shrinklab.quantization.recipes import build_recipe

        with self.running():
            recipe = build_recipe(self.plan, self.ignore, self.family)
            oneshot(
                model=self.model, processor=self.tokenizer, dataset=self.dataset, recipe=recipe, pipeline=self.pipeline
            )
        return self.save()

    def finished(self) -> Quantization | None:
        """Return the record of an earlier run that had this job's inputs, if its files are unchanged."""
        with self.workspace.lock(self.name):
            recover(self.folder)
            record = self.workspace.find(self.name, Quantization)
            if record and record.inputs == self._inputs(self.plan) and record.files == digests.of_folder(self.folder):
                return record.replace(path=self.folder)
        return None

    def _inputs(self, plan: Plan) -> str:
        return fingerprint(
            self.source.digest,
            plan.model_dump(exclude_defaults=True) | {"note": plan.note},
            self.rows,
            kit.versions(*WRITERS),
        )

    def load(self) -> None:
        """Load the model, and set `model`, `dataset`, `scheme` and `ignore`."""
        with self.workspace.step("Loading the model"):
            import torch

            from shrinklab.models import loading
            from shrinklab.quantization.recipes import build_scheme

            # `matched` converts one block at a time to float32 by itself.
            self.model = loading.load_model(self.source.path, "auto" if self.plan.method == "matched" else None)
            self.scheme, self.ignore = build_scheme(self.plan), self._layers_to_ignore()
            items: Any = [
                {"input_ids": torch.tensor(r), "attention_mask": torch.ones(len(r)).long()} for r in self.rows
            ]
            self.dataset = torch.utils.data.DataLoader(items) if items else None
        self._model_is_fresh = True
        if self.plan.note:
            say(self.plan.note)

    def _layers_to_ignore(self) -> list[str]:
        """List the Linear layers to leave in 16 bits. Refuses a model whose blocks keep weights in other layers."""
        from torch import nn

        inside = {module for block in compat.decoder_blocks(self.model) for module in block.modules()}
        odd = [m for m in inside if not isinstance(m, nn.Linear) and any(p.ndim > 1 for p in m.parameters(False))]
        if odd or not inside:
            raise LabError(
                f"{self.source.architecture} keeps weights in {type(odd[0]).__name__ if odd else 'unknown'} layers, "
                f"and the kit quantizes Linear ones. Choose a dense model, such as a {families.listed()}."
            )
        linear = {name: module for name, module in self.model.named_modules() if isinstance(module, nn.Linear)}
        return [n for n, m in linear.items() if m not in inside or (self.family and self.family.leaves_unquantized(n))]

    @contextmanager
    def running(self) -> Iterator[None]:
        """Show progress during `oneshot`, and fail if it gave up on GPTQ for any layer."""
        from shrinklab.quantization.recipes import running_stock_modifiers

        if not self._model_is_fresh:
            raise LabError("This model has been through oneshot already. Run the cell with job.load() again first.")
        self._model_is_fresh = False
        blocks, stock = compat.decoder_blocks(self.model), self.pipeline != "matched"
        with self.workspace.step(f"Quantizing to {self.plan.quantization_type} by {self.plan.method}") as progress:
            progress.expect(len(blocks), "blocks")
            for index, block in enumerate(blocks):
                block.register_forward_pre_hook(lambda *_, index=index: setattr(progress, "done", index))
            with compat.gptq_fallbacks() as fallbacks, running_stock_modifiers(self.model) if stock else nullcontext():
                yield
            if fallbacks:
                raise LabError(
                    "GPTQ could not invert some layers' Hessians, and would have rounded them plainly. "
                    "Give more calibration text, or raise dampening_frac."
                )
        self._seconds = progress.seconds

    def save(self) -> Quantization:
        """Write the checkpoint, check it, and record what its files say was done. An older one stays until then."""
        from shrinklab.models import loading
        from shrinklab.quantization import contents, saving

        if self._seconds is None:
            raise LabError("There is nothing to save yet. Run oneshot inside `with job.running():` first.")
        with self.workspace.lock(self.name), self.workspace.step(f"Saving {self.name}"):
            require_replaceable(self.folder)
            with replacing(self.folder) as fresh:
                saving.save(self.model, self.source, fresh)
                described, found = contents.describe(fresh)
                plan = saving.plan_that_ran(described, self.plan, self._recipe)
                predicted = saving.require_predicted_size(fresh, self.source, plan, self.ignore)
                loading.require_same_tokenizer(fresh, self.tokenizer)
                origin = Origin(
                    base=self.source.identity,
                    plan=plan,
                    contents=found,
                    calibration=self._calibration,
                    versions=kit.versions(*WRITERS),
                )
                write_text(fresh / "README.md", saving.model_card(origin))
                names = [path.relative_to(fresh).as_posix() for path in digests.visible_files(fresh)]
                write_json(fresh / PROVENANCE, Provenance(**dict(origin), files=names).model_dump(mode="json"))
            record = Quantization(
                **dict(open_checkpoint(self.name, self.workspace)),
                created_at=now(),
                predicted_bytes=predicted,
                base_bytes=self.source.bytes,
                seconds=self._seconds,
                inputs=self._inputs(plan),
                device=device.name(),
            )
            self.workspace.save(record)
        if device.has_gpu():
            self._leave_the_gpu()
        self._after_saving()
        return record

    def _leave_the_gpu(self) -> None:
        """Move the model to the host. Notebook 03's kernel keeps the job while notebook 04 needs the GPU."""
        from compressed_tensors.offload import remove_dispatch

        remove_dispatch(self.model).cpu()
        device.release_memory()
