"""The export stage: a model as one file that llama.cpp, Ollama and LM Studio read."""

from pathlib import Path

from shrinklab.config.schemes import SCHEMES
from shrinklab.errors import LabError
from shrinklab.records.model import Checkpoint, SourceModel
from shrinklab.records.storage import Export
from shrinklab.storage.atomic import writing
from shrinklab.storage.workspace import Workspace


def export(model: Checkpoint | SourceModel, target: Path, workspace: Workspace) -> Export:
    """Write the model to a .gguf file."""
    if target.suffix != ".gguf":
        raise LabError(f"{target} should end in .gguf.")
    scheme = SCHEMES[model.plan.quantization_type] if isinstance(model, Checkpoint) else None
    with workspace.step("Writing GGUF"), writing(target) as partial:
        from shrinklab.exporting import gguf_file

        weights = gguf_file.write(model.path, scheme, partial)
    return Export(path=target, weights=weights, bytes=target.stat().st_size)
