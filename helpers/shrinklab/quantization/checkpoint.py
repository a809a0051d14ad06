"""A quantized checkpoint in the workspace: opening it, and telling the kit's files from the user's."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.models import model_folder
from shrinklab.records.model import Checkpoint, Provenance, Quantization
from shrinklab.runtime import digests
from shrinklab.runtime.progress import say
from shrinklab.storage import ownership
from shrinklab.storage.atomic import current, read_json, recover, replacing, write_json
from shrinklab.storage.stored_models import PROVENANCE
from shrinklab.storage.workspace import Workspace

MODEL_CARD = "README.md"


def open_checkpoint(name: str, workspace: Workspace) -> Checkpoint:
    """Describe the checkpoint of this name as its files are now. The caller holds its lock."""
    folder = workspace.model(name)
    recover(folder)
    if (origin := provenance(folder)) is None:
        raise workspace.missing(name, "quantize")
    size = sum(tensor.bytes for tensor in model_folder.tensors(folder))
    files = digests.of_folder(folder)
    return Checkpoint(**origin.model_dump(exclude={"files"}), output_path=name, path=folder, bytes=size, files=files)


def provenance(folder: Path) -> Provenance | None:
    """Read how the checkpoint in a folder was made, if it holds one."""
    path = current(folder) / PROVENANCE
    return Provenance.parse(read_json(path), path) if path.is_file() else None


def untouched_files(name: str, workspace: Workspace) -> list[Path]:
    """List the files that the kit wrote under this name, and that nobody has changed since. The provenance is last.

    A checkpoint that the record does not describe has none, such as a copy, or one that the user put back.
    """
    folder, record = workspace.model(name), workspace.find(name, Quantization)
    if record is None or record.output_path != name or (origin := provenance(folder)) is None:
        return []
    present = set(ownership.entries(folder)) - set(ownership.foreign(folder, record.files))
    files = [file for file in (*origin.files, PROVENANCE) if folder / file in present]
    found = digests.of_folder(folder, [folder / file for file in files])
    same = [file for file in files if found[file] == record.files[file]]
    return [folder / file for file in same] if PROVENANCE in same else []


def require_replaceable(folder: Path) -> None:
    """Refuse a link, and a folder to which the user has added anything but a model card or hidden files."""
    if folder.is_symlink():
        raise LabError(
            f"{folder} is a link to {folder.readlink()}, and the kit replaces nothing through a link. "
            "Choose another output_path."
        )
    origin = provenance(folder)
    added = ownership.foreign(folder, [MODEL_CARD, PROVENANCE, *(origin.files if origin else ())])
    if folder.is_file() or (added and not origin):
        raise LabError(f"{folder} was not made by shrinklab. Move it, or choose another output_path.")
    if added:
        raise LabError(f"{added[0]} is not the kit's, and would be lost. Move it, or choose another output_path.")


@contextmanager
def replacing_checkpoint(name: str, workspace: Workspace) -> Iterator[Path]:
    """Yield an empty folder for a checkpoint, which takes this name if the block succeeds. The caller holds its lock.

    Hidden files and the user's own model card stay in place. Any other file that was edited is kept in backups/.
    """
    folder = workspace.model(name)
    recover(folder)
    require_replaceable(folder)
    with replacing(folder) as fresh:
        yield fresh
        require_replaceable(folder)
        old, untouched = provenance(folder), untouched_files(name, workspace)
        edited = ownership.foreign(folder, [path.relative_to(folder).as_posix() for path in untouched])
        # A card beside files that the record does not describe may be the kit's own, of a run that was killed.
        card_is_users = old is None or MODEL_CARD not in old.files or folder / PROVENANCE in untouched
        if folder / MODEL_CARD in edited and card_is_users:
            edited.remove(folder / MODEL_CARD)
            _keep_card(folder, fresh)
        if edited:
            say(f"Changed files of {name} are kept in {workspace.back_up(edited, workspace.root)}.")


def _keep_card(folder: Path, fresh: Path) -> None:
    """Put the user's model card in place of the new one, and strike it from the list of the kit's files."""
    shutil.copy2(folder / MODEL_CARD, fresh / MODEL_CARD)
    origin = read_json(fresh / PROVENANCE)
    write_json(fresh / PROVENANCE, origin | {"files": [file for file in origin["files"] if file != MODEL_CARD]})
    say(f"{folder / MODEL_CARD} is yours, so it stays as it is. {PROVENANCE} beside it describes the new weights.")
