"""Reading a file's rows as JSON, CSV, Parquet or plain text, with no more than a row in memory."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from shrinklab.errors import LabError, first_line

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".md", ".raw")
COLUMNS = ("text", "messages", "conversations")
MAX_ROW_CHARACTERS = 50_000_000
PIECE_CHARACTERS = 1_000_000
# How files begin that decode as text and are not prose, and what to do with each.
NOT_PROSE = {
    r"%PDF-|%!PS": "a PDF or PostScript file. Save its text as a .txt file",
    r"\{\\rtf": "an RTF file. Save it as plain text",
    r"(<!--.*?-->\s*)*<(\?xml|!doctype|html|head|body)\b": "HTML or XML. Save its text as a .txt file",
    r"MIME-Version:": "a saved web page or mail. Save its text as a .txt file",
    r"\\documentclass": "LaTeX source. Save its text as a .txt file",
    r'(\[\s*)?\{\s*"[^"\n]*"\s*:': "JSON. If it holds rows of text or chats, give it the suffix .jsonl",
    r"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
MARKUP_SUFFIXES = (".html", ".htm", ".xhtml", ".mht", ".mhtml", ".xml", ".tex")


def read_table(path: Path, columns: tuple[str, ...] = COLUMNS) -> Iterator[Any]:
    """Read a file's rows in the format that its suffix names. Plain text gives one row for each paragraph."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            import pyarrow.parquet

            for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024):
                yield from batch.to_pylist()
            return
        with path.open(encoding="utf-8-sig") as file:
            opening = _without_nuls(file.read(4096), path).lstrip()
            file.seek(0)
            if suffix in (".csv", ".tsv"):
                yield from read_csv(_lines(file, path), columns, str(path))
            elif suffix not in (".json", ".jsonl", ".ndjson"):
                _require_prose(opening, path)
                yield from _paragraphs(file, path)
            elif re.match(r"\[|\{\s*\n", opening):
                yield from _json_values(file, path)
            else:
                yield from _json_lines(file, path)
    except UnicodeError:
        raise _not_utf8(path) from None
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        raise LabError(f"Cannot read {path}: {first_line(error)}. Repair the file, or export it again.") from error


def _not_utf8(path: Path, sign: str = "") -> LabError:
    return LabError(f"{path} is not UTF-8 text{sign}. Save it as UTF-8 text, CSV, JSON Lines or Parquet.")


def _without_nuls(text: str, path: Path) -> str:
    if "\0" in text:
        raise _not_utf8(path, ": it holds NUL characters, as UTF-16 and binary files do")
    return text


def _require_prose(opening: str, path: Path) -> None:
    for pattern, kind in NOT_PROSE.items():
        if re.match(pattern, opening, re.I | re.S):
            raise LabError(f"{path} is not plain text, but {kind}.")
    if path.suffix.lower() in MARKUP_SUFFIXES:
        raise LabError(f"{path} is not plain text, but markup. Save its text as a .txt file.")


def _paragraphs(file: TextIO, path: Path) -> Iterator[dict[str, Any]]:
    """Yield each paragraph. A very long one comes in pieces, of which all but the last are marked `cut`."""
    held: list[str] = []
    size = 0
    while line := _without_nuls(file.readline(PIECE_CHARACTERS), path):
        if line.strip():
            held.append(line.rstrip())
            size += len(line)
        if held and (not line.strip() or size >= PIECE_CHARACTERS):
            yield {"text": "\n".join(held), "paragraph": True} | ({"cut": True} if line.strip() else {})
            held, size = [], 0
    if held:
        yield {"text": "\n".join(held), "paragraph": True}


def _lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise LabError(f"{path}, line {number}, has over {MAX_ROW_CHARACTERS:,} characters. Give shorter rows.")
        yield _without_nuls(line, path)


def _json_lines(file: TextIO, path: Path) -> Iterator[Any]:
    for number, line in enumerate(_lines(file, path), 1):
        try:
            if line.strip():
                yield json.loads(line)
        except ValueError as error:
            raise LabError(f"{path}, line {number}, is not JSON ({error}). Give one object on each line.") from None


def _json_values(file: TextIO, path: Path) -> Iterator[Any]:
    """Yield the items of an array, or objects that are each spread over several lines."""
    decoder, next_value = json.JSONDecoder(), re.compile(r"[^\s,]")
    text, position, in_array, count = "", 0, False, 0
    while True:
        start, problem = next_value.search(text, position), "the file ends inside its array" if in_array else ""
        if start and start[0] == "[]"[in_array]:
            in_array, position = not in_array, start.end()
            continue
        if start:
            try:
                value, position = decoder.raw_decode(text, start.start())
            except json.JSONDecodeError as error:
                problem = error.msg
            else:
                count += 1
                yield value
                continue
        text, position = text[start.start() :] if start else "", 0
        if len(text) >= MAX_ROW_CHARACTERS:
            problem += f", or it has over {MAX_ROW_CHARACTERS:,} characters"
        elif more := file.read(max(PIECE_CHARACTERS, len(text))):
            text += more
            continue
        if problem:
            raise LabError(f"{path}, row {count + 1}, is not JSON ({problem}). Repair the file, or export it again.")
        return


def read_csv(file: Iterable[str], columns: tuple[str, ...], where: str) -> Iterator[dict[str, str]]:
    """Read the rows under the first line that names one of the columns. That line also shows the separator."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = iter(file)
    for skipped, line in enumerate(itertools.islice(lines, 20), 1):  # noqa: B007
        options = {
            mark: [cell.strip().lower() for cell in next(csv.reader([line], delimiter=mark))] for mark in ",;\t|"
        }
        if marks := [mark for mark, header in options.items() if set(header) & set(columns)]:
            break
    else:
        raise LabError(f"{where} has no column named {' or '.join(columns[:2])}. Add a header row that names one.")
    header = options[marks[0]]
    if twice := [name for name in columns if header.count(name) > 1]:
        raise LabError(f"{where} has two columns named {twice[0]}. Keep one.")
    # In a file of one column, a comma is part of the text.
    reader = csv.reader(lines, delimiter=marks[0] if len(header) > 1 else "\x1f", strict=True, skipinitialspace=True)
    for cells in reader:
        if any(cell.strip() for cell in cells[len(header) :]):
            raise LabError(
                f"{where}, line {skipped + reader.line_num}, has more cells than the header. Quote its text."
            )
        row = {name: cell.strip() for name, cell in zip(header, cells, strict=False)}
        if any(row.values()) and [cell.lower() for cell in row.values()] != list(row):
            yield dict.fromkeys(header, "") | row
