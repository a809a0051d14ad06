"""A quantized checkpoint in the workspace: opening it, and telling the kit's files from the user's."""

from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.records.model import Checkpoint, Provenance
from shrinklab.runtime import digests
from shrinklab.storage.atomic import read_json, recover
from shrinklab.storage.workspace import Workspace

PROVENANCE = "shrinklab.json"


def open_checkpoint(name: str, workspace: Workspace) -> Checkpoint:
    """Describe the checkpoint of this name as its files are now. The caller holds its lock."""
    folder = workspace.model(name)
    recover(folder)
    if not (folder / PROVENANCE).is_file():
        raise workspace.missing(name, "quantize")
    origin = _provenance(folder).model_dump(exclude={"files"})
    size = sum(tensor.bytes for tensor in model_folder.tensors(folder))
    return Checkpoint(**origin, output_path=name, path=folder, bytes=size, files=digests.of_folder(folder))


def written_files(folder: Path) -> list[Path]:
    """List the files that the kit wrote into a checkpoint's folder. The provenance file, which names them, is last."""
    names = _provenance(folder).files
    listed = [path for path in digests.visible_files(folder) if path.relative_to(folder).as_posix() in names]
    return [*listed, folder / PROVENANCE]


def require_replaceable(folder: Path) -> None:
    """Refuse a folder that holds anything that the kit did not write."""
    if not folder.exists():
        return
    if not (folder / PROVENANCE).is_file():
        raise LabError(f"{folder} was not made by shrinklab. Move it, or choose another output_path.")
    if added := sorted(set(digests.visible_files(folder)) - set(written_files(folder))):
        raise LabError(f"{added[0]} is not the kit's, and would be lost. Move it, or choose another output_path.")


def _provenance(folder: Path) -> Provenance:
    return Provenance.parse(read_json(folder / PROVENANCE), folder / PROVENANCE)
