"""Choosing the files of a folder that hold a split, such as train or test."""

import re
from pathlib import Path

from shrinklab.data.formats import SUFFIXES
from shrinklab.errors import LabError
from shrinklab.runtime.progress import say

USUAL_SPLITS = ("train", "validation", "valid", "test")
MAX_LISTED = 20


def listed(names: list[str]) -> str:
    """Join names for a message, and count those that there is no room for."""
    more = f" and {len(names) - MAX_LISTED:,} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more


def data_files(folder: Path, split: str = "") -> list[Path]:
    """List a folder's data files with the split in their names, such as train.jsonl and train-00001.parquet."""
    files = [path for path in _visible(folder) if path.is_file() and path.suffix.lower() in SUFFIXES]
    return [path for path in files if path.stem.upper() != "README" and (not split or _word(split).search(path.stem))]


def files_to_read(folder: Path, split: str) -> list[Path]:
    """List the split's files, or every data file if the folder has no splits. Says which files it skips, and why."""
    files = data_files(folder)
    split_of = _splits(folder, files, list(dict.fromkeys(filter(None, (split.lower(), *USUAL_SPLITS)))))
    chosen = [path for path in files if not split or not split_of or split_of.get(path) == split.lower()]
    skipped = {
        f"not of the split '{split}'": sorted(set(files) - set(chosen)),
        f"not data, which is {' '.join(SUFFIXES)}": sorted(set(_visible(folder)) - set(files)),
    }
    note = "; ".join(
        f"{listed([str(path.relative_to(folder)) for path in paths])} ({why})"
        for why, paths in skipped.items()
        if paths
    )
    if not chosen:
        found = f" Skipped: {note}." if note else ""
        raise LabError(f"{folder} has no data file for the split '{split}'.{found} Name another split, or a file.")
    if note:
        say(f"{folder}: reading {len(chosen):,} of its files. Skipped: {note}.")
    return chosen


def _visible(folder: Path) -> list[Path]:
    """List the files that are not hidden, and the links to folders, which are not followed."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path for path in paths if "/." not in f"/{path.relative_to(folder)}")


def _word(split: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![^-._]){re.escape(split)}(?=[-.]|_\d|$)", re.I)


def _splits(folder: Path, files: list[Path], names: list[str]) -> dict[Path, str]:
    """Return the split of each file that has one.

    train.txt, train-0001.txt and train/a.txt have. night-train.txt has one only beside night-test.txt, or where every
    file's name holds a split.
    """
    certain, possible = {}, {}
    for path in files:
        parts = [*path.relative_to(folder).parent.parts, path.stem]
        for name in reversed(names):
            if any(re.fullmatch(rf"{re.escape(name)}([-_.]\d.*)?", part, re.I) for part in parts):
                certain[path] = name
            elif _word(name).search(path.stem):
                possible[path] = name
    if len(certain | possible) == len(files):
        return possible | certain
    series: dict[str, dict[Path, str]] = {}
    for path, name in possible.items():
        series.setdefault(re.sub(r"\d+", "", _word(name).sub("", path.stem)), {})[path] = name
    paired = {path: name for each in series.values() if len(set(each.values())) > 1 for path, name in each.items()}
    return paired | certain
