"""Where settings come from: a YAML file, then SHRINKLAB_* variables, then parameters. The later one wins."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from shrinklab.core.errors import LabError, first_line
from shrinklab.core.settings import Settings

PREFIX = "SHRINKLAB_"
MAX_FILE_BYTES = 100_000


def read_file(path: Path) -> dict[str, Any]:
    """A settings file's values, as text: the settings model converts them, so `1e-2` and `no` keep their meaning."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise LabError(f"{path} is over {MAX_FILE_BYTES:,} bytes, so it is not a settings file.")
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise LabError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise LabError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise LabError(f"{path} should hold one 'name: value' on each line.")
    values: dict[str, Any] = {}
    for key, node in document.value:
        name = setting_name(str(key.value))
        if name in values:
            raise LabError(f"{path} sets {name} again on line {key.start_mark.line + 1}. Keep one.")
        try:
            values[name] = [_text(item) for item in node.value] if isinstance(node, yaml.SequenceNode) else _text(node)
        except TypeError as error:
            raise LabError(f"{path}, line {key.start_mark.line + 1}: {name} {first_line(error)}.") from None
    return values


def _text(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise TypeError("takes a value or a list of values, with nothing nested")
    return None if node.tag.endswith(":null") else node.value


def setting_name(typed: str) -> str:
    return typed.strip().lower().replace("-", "_").replace(" ", "_")


def gather(parameters: Mapping[str, Any], file: Path | None = None) -> dict[str, Any]:
    variables = {name[len(PREFIX) :].lower(): value for name, value in os.environ.items() if name.startswith(PREFIX)}
    return {
        **(read_file(file) if file else {}),
        **{name: value for name, value in variables.items() if value},
        **{setting_name(name): value for name, value in parameters.items() if value is not None},
    }


def load(parameters: Mapping[str, Any], file: Path | None = None) -> Settings:
    return Settings.of(**gather(parameters, file))
