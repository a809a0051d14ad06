"""Where settings come from: a YAML file, then SHRINKLAB_* variables, then parameters. The later one wins."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import create_model
from pydantic_settings import BaseSettings, EnvSettingsSource, InitSettingsSource, PydanticBaseSettingsSource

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

    class Sources(BaseSettings, env_prefix=PREFIX, extra="allow"):
        @classmethod
        def settings_customise_sources(  # type: ignore[override]
            cls, settings_cls: type[BaseSettings], env_settings: EnvSettingsSource, **_: Any
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            given = {setting_name(name): value for name, value in parameters.items() if value is not None}
            from_file = read_file(file) if file else {}
            env_settings.env_vars = _own_variables()
            return InitSettingsSource(settings_cls, given), env_settings, InitSettingsSource(settings_cls, from_file)

    fields: dict[str, Any] = dict.fromkeys(GROUP_OF, (Any, None))
    return create_model("Unchecked", __base__=Sources, **fields)().model_dump(exclude_unset=True)


def _own_variables() -> dict[str, str]:
    """Return the variables that are settings, in lower case, and refuse a mistyped one, which would be passed over.

    Kubernetes sets NAME_SERVICE_HOST, NAME_PORT and others for each Service, also for one whose name starts like ours.
    """
    services = [name.removesuffix("_SERVICE_HOST") for name in os.environ if name.endswith("_SERVICE_HOST")]
    platform = tuple(f"{service}_{word}" for service in services for word in ("SERVICE_", "PORT"))
    own = [
        name
        for name, value in os.environ.items()
        if value and name.startswith(PREFIX) and not name.startswith(platform)
    ]
    for variable in own:
        if (name := variable.removeprefix(PREFIX).lower()) not in GROUP_OF:
            raise LabError(
                f"There is no setting '{name}', which {variable} sets. Did you mean '{nearest(name, GROUP_OF)}'?"
            )
    return {variable.lower(): os.environ[variable] for variable in own}


def load(parameters: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Return the settings that the file, the variables and the parameters give together."""
    return Settings.of(**gather(parameters, file))
