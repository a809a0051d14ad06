"""A quantized model in the workspace, checked against the settings that ask for it."""

from dataclasses import dataclass
from pathlib import Path

from shrinklab.core import checkpoint
from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import FORMAT, Record, Workspace, read_json, recover


@dataclass(frozen=True)
class Made:
    folder: Path
    provenance: Record
    files: dict[str, str]


def open_made(settings: Settings, workspace: Workspace) -> Made:
    """The caller holds the model's lock. A setting that was given must be the one that the model was made with."""
    name = settings.output_path
    folder = workspace.model(name)
    recover(folder)
    if not (folder / checkpoint.PROVENANCE).is_file():
        raise workspace.missing(name, "quantize")
    provenance = read_json(folder / checkpoint.PROVENANCE)
    if provenance["format"] > FORMAT:
        raise LabError(f"{folder} was written by a newer shrinklab. Upgrade to use it.")
    made_with = provenance["plan"] | provenance["calibration"] | {"model_id": provenance["base"]["model_id"]}
    if provenance["plan"]["note"]:  # the method was changed to suit the layout
        del made_with["method"]
    for key, value in settings.given().items():
        if made_with.get(key) is not None and not _same(made_with[key], value):
            raise LabError(
                f"{name} was made with {key} {made_with[key]}, and the settings now say {value}. "
                "Run notebook 03_quantize or `shrinklab quantize` again, or choose another output_path."
            )
    checkpoint.tensors(folder)
    return Made(folder, provenance, checkpoint.digests(folder))


def _same(old: object, new: object) -> bool:
    """Two spellings of one path are the same."""
    return Path(str(old)).expanduser().resolve() == Path(str(new)).expanduser().resolve()
