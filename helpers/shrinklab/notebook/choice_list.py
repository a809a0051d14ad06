"""The list, near the top of each lesson, of the settings that are not at their defaults and where each was chosen."""

from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets

from shrinklab.config import sources
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.notebook import choices
from shrinklab.notebook.choices import Choice

PLACES = {"cell": "the parameter cell", "widget": "a widget"}


class ChoiceList:
    """A line for each choice in force. One that this lesson's cell does not show has a button to forget it."""

    def __init__(self, lesson: str, forget: Callable[[str], None]) -> None:
        self._lesson, self._forget = lesson, forget
        self._message = ipywidgets.HTML()
        self.box = ipywidgets.VBox()

    def show(self, chosen: list[Choice], settings: Settings) -> None:
        in_force = choices.in_force(chosen)
        in_cell = {each.name: each for each in chosen if (each.lesson, each.source) == (self._lesson, "cell")}
        last, given = {each.name: each for each in chosen}, settings.given()
        lines = []
        for name in sorted(given.keys() | in_cell.keys()):
            if name in given and name not in in_force:
                lines.append(_text(name, given[name], f"from the variable {sources.PREFIX}{name.upper()}"))
                continue
            line = _text(name, last[name].value, self._origin(last[name], in_cell.get(name)))
            can_forget = last[name] != in_cell.get(name)
            lines.append(ipywidgets.HBox([line, self._button(name)]) if can_forget else line)
        title = "Settings in force. All others are at their defaults." if lines else "Every setting is at its default."
        self.box.children = [ipywidgets.HTML(f"<b>{title}</b>"), *lines, self._message]

    def _origin(self, choice: Choice, in_cell: Choice | None) -> str:
        place = PLACES.get(choice.source, choices.FILE)
        origin = f"from {place}" if choice.lesson in ("", self._lesson) else f"from {place} in {choice.lesson}"
        if in_cell and in_cell.value != choice.value:
            origin += f", chosen after the parameter cell's {in_cell.value}"
        return f"{origin}, for this notebook only" if choice.name in choices.NOT_CARRIED else origin

    def _button(self, name: str) -> Any:
        def clicked(_: Any) -> None:
            try:
                self._forget(name)
                self._message.value = f"{name} is forgotten. Run this cell and those below it again."
            except LabError as error:
                self._message.value = f"<b>Not changed.</b> {escape(str(error))}"

        button = ipywidgets.Button(description="Forget", tooltip=f"Forget {name}", layout={"width": "6em"})
        button.on_click(clicked)
        return button


def _text(name: str, value: Any, origin: str) -> Any:
    return ipywidgets.HTML(f"<code>{escape(name)} = {escape(str(value))}</code> {escape(origin)}")
