"""Where settings come from: a YAML file, then SHRINKLAB_* variables, then parameters. The later one wins."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import create_model
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource

from shrinklab.config.settings import GROUP_OF, Settings
from shrinklab.errors import LabError, first_line, nearest

PREFIX = "SHRINKLAB_"
MAX_FILE_BYTES = 100_000


def read_file(path: Path) -> dict[str, Any]:
    """Read a settings file's values as text. YAML's own conversions would change the meaning of `010` and `no`."""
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
    """Merge the three sources into flat values, which are not checked yet: a batch may give lists."""

    class Sources(BaseSettings, env_prefix=PREFIX, env_ignore_empty=True, extra="allow"):
        @classmethod
        def settings_customise_sources(  # type: ignore[override]
            cls, settings_cls: type[BaseSettings], env_settings: PydanticBaseSettingsSource, **_: Any
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            given = {setting_name(name): value for name, value in parameters.items() if value is not None}
            from_file = read_file(file) if file else {}
            return InitSettingsSource(settings_cls, given), env_settings, InitSettingsSource(settings_cls, from_file)

    _refuse_mistyped_variables()
    fields: dict[str, Any] = dict.fromkeys(GROUP_OF, (Any, None))
    return create_model("Unchecked", __base__=Sources, **fields)().model_dump(exclude_unset=True)


def _refuse_mistyped_variables() -> None:
    """pydantic-settings passes over a variable that it does not know, and the default would run in its place."""
    for variable, value in os.environ.items():
        if value and variable.startswith(PREFIX) and (name := variable.removeprefix(PREFIX).lower()) not in GROUP_OF:
            raise LabError(
                f"There is no setting '{name}', which {variable} sets. Did you mean '{nearest(name, GROUP_OF)}'?"
            )


def load(parameters: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Return the settings that the file, the variables and the parameters give together."""
    return Settings.of(**gather(parameters, file))
