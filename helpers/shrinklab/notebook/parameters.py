"""A notebook's settings: its parameter cell, what papermill injects after it, and the attendee's widgets.

In a browser, choices are remembered in the workspace, so the next notebook follows on from this one. A headless run
ignores them: its parameters are the whole truth.
"""

import ast
import os
from pathlib import Path
from typing import Any

import yaml
from IPython.core.getipython import get_ipython

from shrinklab.config import sources
from shrinklab.config.settings import Settings
from shrinklab.runtime import kit
from shrinklab.storage.atomic import write_text
from shrinklab.storage.workspace import Workspace

OWN_CELL, INJECTED_CELL = "# Parameters:", "# Parameters\n"
_parameters: dict[str, Any] = {}


def interactive() -> bool:
    """Tell whether a person is running this notebook. JupyterLab's requests allow `input()`, and papermill's do not."""
    request = getattr(get_ipython(), "parent_header", None) or {}
    return bool(request.get("content", {}).get("allow_stdin"))


def read() -> Settings:
    """Read the parameter cells that have run. Any name in them that is not a setting is refused."""
    if Path.cwd().resolve() == kit.NOTEBOOKS:  # so that ./workspace is the same folder as for `make run`
        os.chdir(kit.ROOT)
    names: set[str] = set()
    namespace = get_ipython().user_ns
    for cell in namespace["In"]:
        if cell.startswith((OWN_CELL, INJECTED_CELL)):
            stored = {
                n.id for n in ast.walk(ast.parse(cell)) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
            }
            names = stored | (names if cell.startswith(INJECTED_CELL) else set())
    _parameters.clear()
    _parameters.update({name: namespace[name] for name in names if namespace.get(name) is not None})
    if interactive():
        remember(**{name: value for name, value in _parameters.items() if name != "workspace"})
    return current()


def _remembered() -> Path:
    return Workspace(sources.load({"workspace": _parameters.get("workspace")}).workspace).root / "settings.yaml"


def current() -> Settings:
    """Return the settings as they stand now, widgets included."""
    return remember() if interactive() else sources.load(_parameters)


def remember(**changes: Any) -> Settings:
    """Add to the remembered choices, if the result is valid. `auto` forgets one."""
    choices = {**(sources.read_file(_remembered()) if _remembered().exists() else {}), **changes}
    chosen = sources.load({**choices, "workspace": _parameters.get("workspace")})
    if changes:
        write_text(
            _remembered(), yaml.safe_dump({name: value for name, value in chosen.given().items() if name in choices})
        )
    return chosen
