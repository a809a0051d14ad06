"""Reading a file, a folder or a Hub data set into rows of text or chat messages."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shrinklab.data import chats, splits
from shrinklab.data.formats import COLUMNS, SUFFIXES
from shrinklab.data.formats import read_table as read_table
from shrinklab.data.splits import data_files as data_files
from shrinklab.errors import LabError, first_line
from shrinklab.runtime.progress import say

Row = dict[str, Any]

MAX_ROWS = 50_000
MAX_CHARACTERS = 200_000_000


def plain_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def find_folder(data_dir: str, *names: str) -> Path | None:
    """Find the folder of data_dir with one of these names, whatever its case and punctuation."""
    if not data_dir:
        return None
    if not Path(data_dir).expanduser().is_dir():
        raise LabError(f"data_dir {data_dir} is not a folder. Correct it, or leave it unset to use the Hub.")
    folders = {plain_name(path.name): path for path in Path(data_dir).expanduser().iterdir() if path.is_dir()}
    return next((folders[plain_name(name)] for name in names if plain_name(name) in folders), None)


def read_rows(source: str, split: str, data_dir: str = "", enough: int = MAX_ROWS) -> list[Row]:
    """Read the source's first rows, each with `text`, `messages` or both. Says which files and rows it leaves out."""
    files, rows, characters = _files(source, split, data_dir), [], 0
    left_out: dict[str, list[str]] = defaultdict(list)
    for origin, number, raw in _raw_rows(source, split, files):
        try:
            row = _as_row(raw, f"{origin}, row {number}")
        except chats.NotText as cause:
            left_out[str(cause)].append(f"row {number}" + (f" of {Path(origin).name}" if len(files) > 1 else ""))
            continue
        if row:
            rows.append(row)
            characters += len(as_text(row))
        if len(rows) >= MAX_ROWS or characters > MAX_CHARACTERS:
            if len(files) > 1 and (unread := [path.name for path in files[files.index(Path(origin)) + 1 :]]):
                say(f"{source}: {len(rows):,} rows are enough, so these files were not read: {splits.listed(unread)}.")
            break
        if len(rows) >= enough:
            break
    causes = "; ".join(f"{splits.listed(places)}, for {cause}" for cause, places in left_out.items())
    if not rows:
        found = f" Left out: {causes}." if causes else ""
        raise LabError(f"{source} holds no text.{found} Give a file with a `text` or `messages` column, or plain text.")
    if causes:
        say(f"{source}: left out {causes}. Only text is read.")
    return rows


def as_text(row: Row) -> str:
    """Return a row's text, or what the turns of its chat say."""
    return row.get("text") or "\n\n".join(map(chats.spelled_out, row["messages"]))


def as_json_lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def on_disk(source: str, data_dir: str) -> Path | None:
    """Find the file or folder that a source names, itself or within data_dir."""
    path = Path(source).expanduser()
    return path if path.exists() else find_folder(data_dir, source, source.rsplit("/", 1)[-1])


def _files(source: str, split: str, data_dir: str) -> list[Path]:
    """List the files that a source names, or none for a Hub data set."""
    if found := on_disk(source, data_dir):
        return splits.files_to_read(found, split) if found.is_dir() else [found]
    path = Path(source).expanduser()
    if path.suffix.lower() in SUFFIXES or not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+(:[\w.-]+)?", source):
        raise LabError(f"There is no file {path.resolve()}. Give a file, a folder, or a Hub data set as owner/name.")
    return []


def _raw_rows(source: str, split: str, files: list[Path]) -> Iterator[tuple[str, int, Any]]:
    """Yield each row with the name of its file or data set, and its number there."""
    for path in files:
        for number, raw in enumerate(read_table(path), 1):
            yield str(path), number, _without_padding(raw) if path.suffix.lower() == ".parquet" else raw
    if not files:
        for number, raw in enumerate(_hub_rows(source, split), 1):
            yield source, number, _without_padding(raw)


def _without_padding(value: Any, is_row: bool = True) -> Any:
    """Drop the nulls with which Arrow gives all of a column's objects the same keys, as in a tool's parameters."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or is_row or key == "content"}
        return {key: _without_padding(item, False) for key, item in kept.items()}
    return [_without_padding(item, False) for item in value] if isinstance(value, list) else value


def _hub_rows(source: str, split: str) -> Iterator[Row]:
    import datasets

    name, _, subset = source.partition(":")
    try:
        yield from datasets.load_dataset(name, subset or None, split=split, streaming=True)
    except Exception as error:
        raise LabError(
            f"Cannot read the split '{split}' of the Hub data set {source} ({first_line(error)}). "
            "Check the name, set HF_TOKEN if it is gated, or put a copy under data_dir."
        ) from error


def _as_row(raw: Any, where: str) -> Row:
    if isinstance(raw, str):
        raw = {"text": raw}
    fields = {str(key).strip().lower(): value for key, value in raw.items()} if isinstance(raw, dict) else {}
    if not fields.keys() & set(COLUMNS):
        raise LabError(f"{where} has no `text` or `messages`, only: {', '.join(fields) or 'a bare value'}. Rename one.")
    row: Row = {}
    if isinstance(text := fields.get("text") or "", list | dict):
        raise LabError(f"{where}: `text` should be a string. Put a conversation under `messages`.")
    if text := str(text).replace("\r\n", "\n").replace("\xa0", " ").strip():
        row = {"text": text, "paragraph": fields.get("paragraph") is True} | (
            {"cut": True} if fields.get("cut") is True else {}
        )
    if fields.get("messages") or fields.get("conversations"):
        row |= chats.read(fields, where)
    if row and "\0" in as_text(row):
        raise chats.NotText("NUL characters")
    return row
