"""The export stage: a model as one file that llama.cpp, Ollama and LM Studio read."""

from pathlib import Path

from shrinklab.errors import LabError, first_line
from shrinklab.records.model import Checkpoint, SourceModel
from shrinklab.records.storage import Export
from shrinklab.storage.atomic import writing
from shrinklab.storage.workspace import Workspace

REVISION = 2  # of what is written. Raise it with any change, so that no cached file of an older one is served.


def export(model: Checkpoint | SourceModel, target: Path, workspace: Workspace) -> Export:
    """Write the model to a .gguf file."""
    if target.suffix != ".gguf":
        raise LabError(f"{target} should end in .gguf.")
    with workspace.step("Writing GGUF"):
        from shrinklab.exporting import gguf_file

        try:
            with writing(target) as partial:
                weights = gguf_file.write(model.path, partial)
        except OSError as error:
            # numpy gives no number for a write that the disk cut short.
            cause = error.strerror or f"its disk is full ({first_line(error)})"
            raise LabError(f"Cannot write {target}: {cause}. Free some space there, or give another path.") from None
    return Export(path=target, weights=weights, bytes=target.stat().st_size)
