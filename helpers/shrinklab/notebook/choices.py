"""The settings that an attendee has chosen in a browser, which carry on from one lesson to the next.

The workspace's settings.yaml has the values in force. cache/choices.json says where each was chosen, so that a
parameter cell can withdraw its own, and does not undo a later choice each time that it runs.
"""

from collections.abc import Mapping
from typing import Any, Literal

import yaml

from shrinklab.config import sources
from shrinklab.config.base import is_unset
from shrinklab.config.settings import names_in
from shrinklab.records import Record
from shrinklab.storage.atomic import read_json, write_json, write_text
from shrinklab.storage.workspace import Workspace

FILE = "settings.yaml"
# These hold only in the running notebook. Left on, they would replace a model, or send a token to an old server.
NOT_CARRIED = frozenset({"workspace", "overwrite", *names_in("endpoint")})


class Choice(Record):
    """One value given to a setting. In a list of choices, the last one of each name is in force."""

    name: str
    value: str
    source: Literal["cell", "widget", "file"]
    lesson: str = ""


def as_text(value: Any) -> str:
    """Spell a value as a settings file would."""
    return "auto" if is_unset(value) else ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def in_force(choices: list[Choice]) -> dict[str, Choice]:
    """Return the last choice of each setting, unless that asks for the default."""
    return {name: last for name, last in {each.name: each for each in choices}.items() if not is_unset(last.value)}


def values(choices: list[Choice]) -> dict[str, str]:
    return {name: choice.value for name, choice in in_force(choices).items()}


def with_cell(choices: list[Choice], lesson: str, cell: Mapping[str, Any]) -> list[Choice]:
    """Apply a lesson's parameter cell. Its own choices come after other lessons', in the order that they were made."""
    given = [Choice(name=name, value=as_text(value), source="cell", lesson=lesson) for name, value in cell.items()]
    own = [each for each in choices if each.lesson == lesson and (each.source != "cell" or each in given)]
    changed = [each for each in given if each not in own]
    kept = [each for each in own if each.name not in {new.name for new in changed}]
    return [*(each for each in choices if each.lesson != lesson), *kept, *changed]


def with_widget(choices: list[Choice], lesson: str, name: str, value: Any) -> list[Choice]:
    """Apply a widget's choice, in place of all others of that setting. Cells are kept, to notice when one changes."""
    kept = [each for each in choices if each.name != name or each.source == "cell"]
    return [*kept, Choice(name=name, value=as_text(value), source="widget", lesson=lesson)]


def without(choices: list[Choice], lesson: str, name: str) -> list[Choice]:
    """Forget every choice of a setting, except what this lesson's parameter cell says."""
    return [each for each in choices if each.name != name or (each.lesson, each.source) == (lesson, "cell")]


def load(workspace: Workspace) -> list[Choice]:
    """Read the choices. Where settings.yaml has been edited or deleted, it has the last word."""
    file, history = workspace.root / FILE, workspace.folder("cache") / "choices.json"
    written = {name: as_text(value) for name, value in sources.read_file(file).items()} if file.exists() else {}
    choices = [Choice(**each) for each in read_json(history)] if history.exists() else []
    known = values(choices)
    edited = {name for name in known.keys() | written.keys() if known.get(name) != written.get(name)}
    return [
        *(each for each in choices if each.name not in edited),
        *(Choice(name=name, value=written[name], source="file") for name in written if name in edited - NOT_CARRIED),
    ]


def save(choices: list[Choice], workspace: Workspace) -> None:
    carried = [each for each in choices if each.name not in NOT_CARRIED]
    write_text(workspace.root / FILE, yaml.safe_dump(values(carried)))
    write_json(workspace.folder("cache") / "choices.json", [each.model_dump() for each in carried])
