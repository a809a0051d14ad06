"""SHA-256 digests of files, and short fingerprints of values."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def visible_files(folder: Path) -> list[Path]:
    """List the files below a folder, leaving out any whose name or folder starts with a dot."""
    return sorted(path for path in folder.rglob("*") if "/." not in f"/{path.relative_to(folder)}" and path.is_file())


def of_folder(folder: Path, paths: list[Path] | None = None) -> dict[str, str]:
    """Return the SHA-256 of the given files, or of every visible one, by path within the folder."""
    paths = visible_files(folder) if paths is None else sorted(paths)
    with ThreadPoolExecutor(8) as pool:
        return dict(zip((path.relative_to(folder).as_posix() for path in paths), pool.map(sha256, paths), strict=True))


def fingerprint(*parts: Any) -> str:
    """Return a short hash of these values, for use as a cache key or to tell whether an input has changed."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]
