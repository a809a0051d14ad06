"""A notebook's settings: its parameter cell, what papermill injects after it, and the attendee's widgets.

In a browser, choices carry on from earlier lessons, and each lesson lists those in force. A headless run ignores
them: its parameters are the whole truth.
"""

import ast
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.display import display

from shrinklab.api.names import named
from shrinklab.config import sources
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.notebook import choice_list, choices
from shrinklab.notebook.choices import Choice
from shrinklab.runtime import kit
from shrinklab.storage.workspace import Workspace

OWN_CELL, INJECTED_CELL = "# Parameters:", "# Parameters\n"


@dataclass
class _Notebook:
    """What this kernel's notebook shows. Choices that another open notebook makes reach it only through `read`."""

    lesson: str = "another notebook"
    in_browser: bool = False  # kept, since a widget's callback is no request that `interactive` could judge
    cells_run: int = -1
    parameters: dict[str, Any] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)
    views: list[Callable[[Settings], None]] = field(default_factory=list)


_notebook = _Notebook()


def interactive() -> bool:
    """Tell whether a person is running this notebook. JupyterLab's requests allow `input()`, and papermill's do not."""
    request = getattr(get_ipython(), "parent_header", None) or {}
    return bool(request.get("content", {}).get("allow_stdin"))


def read(lesson: str = "") -> Settings:
    """Read this lesson's parameter cell and, in a browser, list the choices in force. An unknown name is refused."""
    if Path.cwd().resolve() == kit.NOTEBOOKS:  # so that ./workspace is the same folder as for `make run`
        os.chdir(kit.ROOT)
    _notebook.lesson = f"lesson {lesson}" if lesson else _Notebook.lesson
    _read_cells()
    if _notebook.in_browser:
        listed = choice_list.ChoiceList(_notebook.lesson, forget)
        watch(lambda settings: listed.show(_notebook.choices, settings))
        display(listed.box)
    return current()


def current() -> Settings:
    """Return the settings as they stand now, with any change to the parameter cell or a widget."""
    if len(_parameter_cells()) != _notebook.cells_run:
        _read_cells()
    return _settings(_notebook.choices) if _notebook.in_browser else named(sources.load(_notebook.parameters))


def require_current(planned: Settings) -> None:
    """Refuse to carry on with work that was planned before a setting changed."""
    before, now = planned.given(), current().given()
    if changed := [name for name in before | now if before.get(name) != now.get(name)]:
        listed = ", ".join(f"{name} is now {now.get(name, 'auto')}" for name in changed)
        raise LabError(f"This job was planned with other settings: {listed}. Run the cell that plans it again.")


def choose(name: str, value: Any) -> None:
    """Apply a widget's choice, if the settings stay valid. None or `auto` puts the default back."""
    _change(lambda chosen: choices.with_widget(chosen, _notebook.lesson, name, value))


def forget(name: str) -> None:
    """Put a setting back to what the parameter cell says, or else to its default."""
    _change(lambda chosen: choices.without(chosen, _notebook.lesson, name))


def watch(view: Callable[[Settings], None]) -> None:
    """Call a function with this notebook's settings now, and again whenever they change."""
    view(current())
    _notebook.views.append(view)


def _change(change: Callable[[list[Choice]], list[Choice]]) -> None:
    """Make a change both to this notebook's choices and to the stored ones, which another notebook may have changed."""
    _settings(chosen := change(_notebook.choices))
    workspace = _workspace(_notebook.parameters)
    choices.save(change(choices.load(workspace)), workspace)
    _adopt(chosen)


def _adopt(chosen: list[Choice]) -> None:
    _notebook.choices, settings = chosen, _settings(chosen)
    for view in _notebook.views:
        view(settings)


def _settings(chosen: list[Choice]) -> Settings:
    return named(sources.load(choices.values(chosen)))


def _workspace(parameters: dict[str, Any]) -> Workspace:
    return Workspace(sources.load({"workspace": parameters.get("workspace")}).workspace)


def _parameter_cells() -> list[str]:
    return [cell for cell in get_ipython().user_ns["In"] if cell.startswith((OWN_CELL, INJECTED_CELL))]


def _read_cells() -> None:
    """Take the values of the names that the last parameter cell assigns, and those that papermill added to them."""
    cells, namespace = _parameter_cells(), get_ipython().user_ns
    injected = [cell for cell in cells if cell.startswith(INJECTED_CELL)]
    own = [cell for cell in cells if cell not in injected]
    nodes = (node for cell in (*own[-1:], *injected) for node in ast.walk(ast.parse(cell)))
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    parameters = {name: namespace[name] for name in sorted(names) if namespace.get(name) is not None}
    if len(cells) == _notebook.cells_run:  # a later cell may have used a name such as `recipe` for something else
        parameters = _notebook.parameters
    _notebook.in_browser = interactive()
    if _notebook.in_browser:
        _apply_cell(parameters)
    _notebook.cells_run, _notebook.parameters = len(cells), parameters


def _apply_cell(parameters: dict[str, Any]) -> None:
    """Add the cell's values to the stored choices, if the settings stay valid."""
    workspace = _workspace(parameters)
    not_carried = [each for each in _notebook.choices if each.name in choices.NOT_CARRIED]
    chosen = choices.with_cell([*choices.load(workspace), *not_carried], _notebook.lesson, parameters)
    try:
        _settings(chosen)
    except LabError as error:
        carried = [f"{name} {value}" for name, value in choices.values(chosen).items() if name not in parameters]
        if not carried:
            raise
        raise LabError(
            f"{error} Also in force, from {workspace.root / choices.FILE}: {', '.join(carried)}. To drop one of "
            'those, set it to "auto" in the parameter cell.'
        ) from None
    choices.save(chosen, workspace)
    _adopt(chosen)
