"""Looking through folders that may hold the user's files as well as the kit's. Nothing here follows a link."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path


def is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def entries(folder: Path) -> Iterator[Path]:
    """Yield the files and links below a folder. A hidden folder is yielded whole, and not entered."""
    for path in sorted(folder.iterdir()) if is_real_folder(folder) else ():
        if is_real_folder(path) and not path.name.startswith("."):
            yield from entries(path)
        else:
            yield path


def foreign(folder: Path, names: Collection[str]) -> list[Path]:
    """List the visible entries of a folder that are links, or are not among these names of files within it."""
    visible = (path for path in entries(folder) if not path.name.startswith("."))
    return [path for path in visible if path.is_symlink() or path.relative_to(folder).as_posix() not in names]


def behind_link(path: Path, root: Path) -> bool:
    """Tell whether a path is a link, or is reached from `root` through one."""
    return any(part.is_symlink() for part in (path, *path.parents) if root in part.parents)


def remove_empty_parents(path: Path, root: Path) -> None:
    """Remove the folders between `root` and a deleted file, as far as they are empty."""
    with suppress(OSError):
        for parent in (parent for parent in path.parents if root in parent.parents):
            os.rmdir(parent)
