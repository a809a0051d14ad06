"""The class: who has which project, bucket and prefix."""

import itertools
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from shrinklab.config.job import clean_prefix
from shrinklab.data import texts
from shrinklab.errors import LabError, first_line, nearest

COLUMNS = ("attendee", "namespace", "bucket", "prefix")
MAX_ATTENDEES = 2000


@dataclass(frozen=True)
class Attendee:
    """A blank bucket is the connection's own, and a blank namespace means that there is no project."""

    name: str
    namespace: str
    bucket: str
    prefix: str


@dataclass
class LabRow:
    """What a command found in one attendee's lab. `problems` are the parts of its work that failed."""

    attendee: str
    problems: list[str] = field(default_factory=list)


Row = TypeVar("Row", bound=LabRow)


def read(path: Path, only: list[str]) -> list[Attendee]:
    """Read and check a roster, and return the attendees named in `only`, or else all of them."""
    if path.suffix.lower() not in (".csv", ".tsv"):
        raise LabError(f"{path} is not a .csv file. In the spreadsheet, save it as CSV UTF-8.")
    rows = list(itertools.islice(texts.read_table(path, COLUMNS), MAX_ATTENDEES + 1))
    if not 0 < len(rows) <= MAX_ATTENDEES:
        raise LabError(f"{path} should list 1 to {MAX_ATTENDEES} attendees under its header.")
    if missing := [column for column in COLUMNS if column not in rows[0]]:
        raise LabError(f"{path} has no column '{missing[0]}'. Its header should be {','.join(COLUMNS)}.")
    attendees = [_attendee(row, path) for row in rows]
    require_apart(attendees)
    by_name = {attendee.name.casefold(): attendee for attendee in attendees}
    for name in only:
        if name.strip().casefold() not in by_name:
            raise LabError(f"{path} has no attendee '{name}'. Did you mean '{by_name[nearest(name, by_name)].name}'?")
    return list(dict.fromkeys(by_name[name.strip().casefold()] for name in only)) or attendees


def _attendee(row: dict[str, str], path: Path) -> Attendee:
    """Check one row. The names of projects and buckets are put in lower case, and prefixes keep theirs."""
    name, namespace, bucket = " ".join(row["attendee"].split()), row["namespace"].lower(), row["bucket"].lower()
    try:
        if not name:
            raise ValueError("it has no attendee")
        if not re.fullmatch(r"([a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)?", namespace):
            raise ValueError(f"'{namespace}' is not a project's name")
        if not re.fullmatch(r"([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])?", bucket):
            raise ValueError(f"'{bucket}' is not a bucket's name")
        return Attendee(name, namespace, bucket, clean_prefix(row["prefix"]))
    except ValueError as error:
        raise LabError(f"Correct the row '{', '.join(row.values())}' of {path}: {error}.") from None


def require_apart(attendees: list[Attendee]) -> None:
    """Refuse a roster on which resetting one attendee could touch another. A blank bucket might be any bucket."""
    for what, key in (("name", lambda a: a.name.casefold()), ("namespace", lambda a: a.namespace)):
        for one, other in itertools.pairwise(sorted(attendees, key=key)):
            if key(one) and key(one) == key(other):
                raise LabError(f"'{one.name}' and '{other.name}' have the same {what}. Give each their own.")
    by_prefix: dict[str, list[Attendee]] = {}
    for attendee in sorted(attendees, key=lambda each: len(each.prefix)):
        parts = attendee.prefix.split("/")
        for other in (each for depth in range(len(parts) + 1) for each in by_prefix.get("/".join(parts[:depth]), ())):
            if attendee.bucket == other.bucket or not (attendee.bucket and other.bucket):
                raise LabError(
                    f"The prefixes of '{other.name}' ({other.prefix or 'the whole bucket'}) and '{attendee.name}' "
                    f"({attendee.prefix or 'the whole bucket'}) overlap. Give each a folder of their own."
                )
        by_prefix.setdefault(attendee.prefix, []).append(attendee)


def numbered(count: int) -> list[Attendee]:
    if not 0 < count <= MAX_ATTENDEES:
        raise LabError(f"A class has 1 to {MAX_ATTENDEES} attendees.")
    return [Attendee(f"user{number}", f"lab-{number}", "", f"lab-{number}") for number in range(1, count + 1)]


def for_each(attendees: list[Attendee], kind: type[Row], *parts: Callable[[Attendee, Row], None]) -> list[Row]:
    """Make a row for each attendee, and let each part fill it in. A part that fails is noted, and stops no other."""

    def one(attendee: Attendee) -> Row:
        row = kind(attendee.name)
        for part in parts:
            try:
                part(attendee, row)
            except Exception as error:
                row.problems.append(first_line(error))
        return row

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(one, attendees))
