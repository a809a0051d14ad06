"""Sorting a workspace's files into those that a reset removes and those that it leaves, each with the reason."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shrinklab.errors import LabError
from shrinklab.quantization import checkpoint
from shrinklab.runtime import kit
from shrinklab.storage import ownership
from shrinklab.storage.atomic import read_json
from shrinklab.storage.workspace import MARKER, NOTEBOOK_OF, Workspace

FINGERPRINT = "[0-9a-f]{20}"
WHEEL = r"shrinklab-\d[^/]*-py3-none-any\.whl"
# Files and scratch folders that are known by name alone, as paths within the workspace.
BY_NAME = re.compile(
    rf"settings\.yaml|quantization_pipeline\.yaml|(runs/)?{WHEEL}"
    r"|logs/(libraries|locust|qa|install-vllm)\.log"
    r"|runs/(smoke_check|shrinklab-quantization)\.yaml"
    r"|runs/pipeline/(pipeline\.yaml|run\.json|run\.log|volume|outputs|scratch)"
    rf"|cache/({FINGERPRINT}(\.\w+)?|first-\d+-blocks-{FINGERPRINT}|choices\.json)"
    r"|cache/(class-data|lesson|preemption|trials)"
    r"|(cache|models)/\.[^/]+\.shrinklab-new|(cache|reports|records/[^/]+)/\.partial-\w{8}(\.\w+)?"
)
IN_RECORDS = re.compile(
    rf"winner\.yaml|tune/{FINGERPRINT}\.db"
    rf"|load-test/{FINGERPRINT}/(load-test\.json|(prompts|[a-z0-9-]+-(users?|a-second))\.jsonl)"
)
KEPT = {
    "base": "base models stay, so that they need not be fetched again",
    "backups": "copies of your changes",
    "class": "the class's manifests and keys",
    "minio": "the local bucket's own store",
}
NOT_LISTED = (MARKER, ".gitignore", "locks")


def written_by_kit(workspace: Workspace) -> list[Path]:
    """List the files and scratch folders that the kit wrote, in an order that an interrupted reset can resume.

    Nothing is listed that is a link or lies behind one.
    """
    root = workspace.root
    folders = [folder for folder in sorted(root.glob("records/*")) if not ownership.behind_link(folder, root)]
    records = {folder.name: _records(folder) for folder in folders}
    names = [name for name, files in records.items() if files]
    found = [file for name in names for file in _checkpoint_files(name, workspace)]
    found += [root / path for n in names for path in (f"reports/{n}.html", f"runs/{n}.gguf", f"logs/serve-{n}.log")]
    found += sorted(root.glob("logs/serve-*-base.log"))
    found += _executed_notebooks(root)
    for pattern in ("*", "logs/*", "runs/*", "runs/pipeline/*", "cache/*", "models/*", "reports/*", "records/*/*"):
        found += [path for path in sorted(root.glob(pattern)) if BY_NAME.fullmatch(path.relative_to(root).as_posix())]
    found += [file for files in records.values() for file in files]  # last, since they prove the rest
    return [path for path in dict.fromkeys(found) if path.exists() and not ownership.behind_link(path, root)]


def _records(folder: Path) -> list[Path]:
    """List the kit's files in one model's folder of records. A copy has none, since its records name the original."""
    stages = {path: _read(path).get("output_path") for s in NOTEBOOK_OF if (path := folder / f"{s}.json").is_file()}
    own = [path for path, name in stages.items() if name == folder.name]
    if stages and not own:
        return []
    others = (path for path in ownership.entries(folder) if IN_RECORDS.fullmatch(path.relative_to(folder).as_posix()))
    return [*(path for path in others if own or path.parent != folder), *own]


def _checkpoint_files(name: str, workspace: Workspace) -> list[Path]:
    with suppress(LabError):  # with a damaged record, nothing is proved
        return checkpoint.untouched_files(name, workspace)
    return []


def _executed_notebooks(root: Path) -> Iterator[Path]:
    """Yield the lessons that `shrinklab run` wrote, after the notes beside them. Each says where it was written."""
    for folder in (root / "runs", *sorted(root.glob("runs/*"))):
        copies = [folder / lesson.name for lesson in sorted(kit.NOTEBOOKS.glob("*.ipynb"))]
        written = {path: _read(path).get("metadata", {}).get("papermill", {}).get("output_path") for path in copies}
        if own := [path for path, place in written.items() if str(place).endswith(f"/{path.relative_to(root)}")]:
            yield from (folder / "seconds.json", folder / "done.json", *own)


def _read(path: Path) -> dict[str, Any]:
    with suppress(LabError, OSError):
        if isinstance(stored := read_json(path), dict):
            return stored
    return {}


def left_by_reset(workspace: Workspace, removed: list[Path]) -> Iterator[str]:
    """Yield a line for everything else in the workspace, with the reason. A folder that stays whole gets one line."""
    root, gone = workspace.root, set(removed)
    touched = {parent for path in removed for parent in path.parents}
    structure = {root / name for name in ("cache", "logs", "models", "records", "reports", "runs")}

    def walk(folder: Path) -> Iterator[str]:
        for path in sorted(set(folder.iterdir()) - gone - {root / name for name in NOT_LISTED}):
            if ownership.is_real_folder(path) and (path in touched or path in structure):
                yield from walk(path)
            elif not ownership.is_real_folder(path) or any(ownership.entries(path)):
                yield f"{path}: {_reason(path, root)}"

    return walk(root)


def _reason(path: Path, root: Path) -> str:
    if path.is_symlink():
        return f"a link to {path.readlink()}, which is not followed"
    if path.parent == root and path.name in KEPT:
        return KEPT[path.name]
    if (path / checkpoint.PROVENANCE).is_file():
        return "a model that the kit has no record of writing here, such as a copy"
    if path.name in _read(path.parent / checkpoint.PROVENANCE).get("files", ()):
        return "changed since the kit wrote it"
    return "not written by the kit"
