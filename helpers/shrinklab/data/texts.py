"""Reading a file, a folder or a Hub data set into rows of text or chat messages."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shrinklab.errors import LabError, first_line

Row = dict[str, Any]

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".md", ".raw")
COLUMNS = ("text", "messages", "conversations")
ROLES = {"human": "user", "gpt": "assistant"}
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


def data_files(folder: Path, split: str = "") -> list[Path]:
    """List a folder's data files that are named for the split, such as train.jsonl and train-00001.parquet."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    files = [path for path in files if "/." not in f"/{path.relative_to(folder)}" and path.stem.upper() != "README"]
    return [path for path in files if not split or re.search(rf"(^|[-.]){re.escape(split)}([-.]|$)", path.stem, re.I)]


def read_rows(source: str, split: str, data_dir: str = "", enough: int = MAX_ROWS) -> list[Row]:
    """Read the source's first rows, each with `text`, `messages` or both. Empty rows are dropped."""
    rows, characters = [], 0
    for number, raw in enumerate(_raw_rows(source, split, data_dir), 1):
        if row := _as_row(raw, f"{source}, row {number}"):
            rows.append(row)
            characters += len(as_text(row))
        if len(rows) >= min(enough, MAX_ROWS) or characters > MAX_CHARACTERS:
            break
    if not rows:
        raise LabError(f"{source} holds no text. Give a file with a `text` or `messages` column, or plain text.")
    return rows


def as_text(row: Row) -> str:
    return row.get("text") or "\n\n".join(message["content"] for message in row["messages"])


def as_json_lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def on_disk(source: str, data_dir: str) -> Path | None:
    """Find the file or folder that a source names, itself or within data_dir."""
    path = Path(source).expanduser()
    return path if path.exists() else find_folder(data_dir, source, source.rsplit("/", 1)[-1])


def _raw_rows(source: str, split: str, data_dir: str) -> Iterable[Any]:
    path, folder = Path(source).expanduser(), on_disk(source, data_dir)
    if path.is_file():
        return read_table(path)
    if folder:
        files = data_files(folder, split)
        if not files and not any(data_files(folder, other) for other in ("train", "validation", "test")):
            files = data_files(folder)
        if not files:
            raise LabError(f"{folder} has no data file for the split '{split}'. Name another split, or a file.")
        return itertools.chain.from_iterable(map(read_table, files))
    if path.suffix.lower() in SUFFIXES or not re.fullmatch(r"[\w-][\w.-]*/[\w.-]+(:[\w.-]+)?", source):
        raise LabError(f"There is no file {path.resolve()}. Give a file, a folder, or a Hub data set as owner/name.")
    return _hub_rows(source, split)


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
            if suffix in (".csv", ".tsv"):
                yield from read_csv(file, columns, str(path))
            elif suffix in (".json", ".jsonl", ".ndjson"):
                yield from _read_json(file, path)
            else:
                for has_words, lines in itertools.groupby(file, key=lambda line: bool(line.strip())):
                    if has_words:
                        yield {"text": "\n".join(map(str.rstrip, lines)), "paragraph": True}
    except UnicodeError:
        raise LabError(f"{path} is not UTF-8 text. Save it as UTF-8 text, CSV, JSON Lines or Parquet.") from None
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        raise LabError(f"Cannot read {path}: {first_line(error)}. Repair the file, or export it again.") from error


def _read_json(file: io.TextIOBase, path: Path) -> Iterator[Any]:
    opening = file.read(4096).lstrip()
    file.seek(0)
    if re.match(r"\[|\{\s*\n", opening):  # an array, or objects spread over several lines
        text, decoder, position = file.read(), json.JSONDecoder(), 0
        while start := re.compile(r"\S").search(text, position):
            value, position = decoder.raw_decode(text, start.start())
            yield from value if isinstance(value, list) else [value]
        return
    for number, line in enumerate(file, 1):
        try:
            if line.strip():
                yield json.loads(line)
        except ValueError as error:
            raise LabError(f"{path}, line {number}, is not JSON ({error}). Give one object on each line.") from None


def read_csv(file: Iterable[str], columns: tuple[str, ...], where: str) -> Iterator[dict[str, str]]:
    """Read the rows under the first line that names one of the columns. That line also shows the separator."""
    csv.field_size_limit(MAX_CHARACTERS)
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
        row = {"text": text, "paragraph": fields.get("paragraph") is True}
    if messages := fields.get("messages") or fields.get("conversations"):
        try:
            row["messages"] = [
                _as_message(m) for m in (json.loads(messages) if isinstance(messages, str) else messages)
            ]
        except (ValueError, TypeError, KeyError, AttributeError):
            raise LabError(f'{where}: `messages` should be a JSON list of {{"role": ..., "content": ...}}.') from None
    return row


def _as_message(raw: dict[str, Any]) -> dict[str, str]:
    fields = {key.strip().lower(): value for key, value in raw.items()}
    role = (fields.get("role") or fields["from"]).strip().lower()
    content = fields["content" if "content" in fields else "value"] or ""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content)
    return {"role": ROLES.get(role, role), "content": content.strip()}
