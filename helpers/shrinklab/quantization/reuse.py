"""Telling whether the checkpoint under a name is the one that a job would make."""

from dataclasses import dataclass, replace

from shrinklab.quantization import older_readers
from shrinklab.records.model import Plan, Quantization, SourceModel
from shrinklab.runtime import digests, kit
from shrinklab.runtime.progress import say
from shrinklab.storage.atomic import recover
from shrinklab.storage.workspace import Workspace

WRITERS = ("llmcompressor", "compressed-tensors", "transformers", "torch")


@dataclass(frozen=True)
class Inputs:
    """All that decides a checkpoint's weights."""

    source: SourceModel
    plan: Plan
    rows: list[list[int]]
    own_recipe: str | None  # a digest of the recipe, unless the kit built it from the plan

    def digest(self) -> str:
        plan = self.plan.model_dump(exclude_defaults=True) | {"note": self.plan.note}  # as format 1 spelled it
        own = [self.own_recipe] if self.own_recipe else []
        return digests.fingerprint(self.source.digest, plan, self.rows, kit.versions(*WRITERS), *own)


def finished(name: str, inputs: Inputs, workspace: Workspace) -> Quantization | None:
    """Return the record of an untouched checkpoint of these inputs, if older releases of vLLM can read it."""
    with workspace.lock(name):
        record = _of_same_inputs(name, inputs, workspace)
        return record if record and not older_readers.respellings(record.path) else None


def mended(name: str, inputs: Inputs, workspace: Workspace) -> Quantization | None:
    """Return the record of an untouched checkpoint of these inputs, after any respelling for older vLLM."""
    with workspace.lock(name):
        record = _of_same_inputs(name, inputs, workspace)
        if record and (changed := older_readers.respell(record.path)):
            record = record.replace(files=record.files | digests.of_folder(record.path, changed))
            workspace.save(record)
            say(
                f"Older releases of vLLM would have misread {name}, so its {' and '.join(p.name for p in changed)} "
                "had to be respelled. Its weights are unchanged. Evaluate and upload it again."
            )
        return record


def _of_same_inputs(name: str, inputs: Inputs, workspace: Workspace) -> Quantization | None:
    folder = workspace.model(name)
    recover(folder)
    if not (record := workspace.find(name, Quantization)):
        return None
    # Format 1 records an observer even where it has no effect, and a note may be reworded.
    as_recorded = inputs.plan.replace(observer=inputs.plan.observer or record.plan.observer, note=record.plan.note)
    if record.inputs != replace(inputs, plan=as_recorded).digest() or record.files != digests.of_folder(folder):
        return None
    if record.contents is None and not _is_of_its_type(record.replace(path=folder)):
        return None
    return record.replace(path=folder)


def _is_of_its_type(record: Quantization) -> bool:
    """Tell whether a checkpoint of format 1 holds what it records. That format noted no recipe written by hand."""
    from shrinklab.quantization import contents

    found, _ = contents.describe(record.path)
    return (found.variant, found.method) == (record.plan.variant, record.plan.method)
