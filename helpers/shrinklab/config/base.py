"""What all config objects share: how a setting is declared, cleaned up and refused."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shrinklab.errors import LabError, nearest


def _comma_list(value: Any) -> str:
    items = value if isinstance(value, list | tuple) else re.split(r"[,;\s]+", str(value))
    return ",".join(dict.fromkeys(str(item) for item in items if item)) or "none"


Share = Annotated[float, Field(ge=0, le=1)]
Location = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
CommaList = Annotated[str, BeforeValidator(_comma_list)]


def setting(description: str, default: Any = ..., **limits: Any) -> Any:
    """Declare a setting. One with no default takes its value from the profile."""
    return Field(default, description=description, **limits)


def is_unset(value: Any) -> bool:
    """Tell whether a value asks for the default, as None, a blank and `auto` do."""
    return value is None or (isinstance(value, str) and value.strip() in ("", "auto"))


class Config(BaseModel):
    """A few settings that belong together. `model_fields_set` names those that have a value other than the default."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Build this config from those of the values that it declares. Raises LabError if any is bad."""
        own = {name: cls._tidy(name, values[name]) for name in cls.model_fields if not is_unset(values.get(name))}
        try:
            return cls(**own)
        except ValidationError as error:
            raise LabError(" ".join(map(cls._explain, error.errors()))) from None

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these changes. Names that belong to another config are passed over."""
        return self.of(self.model_dump(exclude_unset=True) | changes)

    @classmethod
    def choices(cls, name: str) -> list[str]:
        """List the words that a setting allows, or none if it is free text or a number."""
        options = get_args(cls.model_fields[name].annotation)
        return [word for option in options for word in get_args(option) or [option] if isinstance(word, str)]

    @classmethod
    def _tidy(cls, name: str, value: Any) -> Any:
        """Strip spaces, and forgive the letter case of a choice."""
        if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
            raise LabError(f"{name} cannot be {value}. If it is a word, put it in quotes.")
        if not isinstance(value, str):
            return value
        return next((word for word in cls.choices(name) if word.lower() == value.strip().lower()), value.strip())

    @classmethod
    def _explain(cls, problem: Any) -> str:
        name, value = problem["loc"][0], problem["input"]
        if isinstance(value, str):  # a URL may hold a password, or a key in its query
            value = re.sub(r"(://[^?#]*[?#]).+", r"\1...", re.sub(r"//.*@", "//...@", value))
        if cls.model_fields[name].annotation is bool:
            return f"{name} cannot be {value!r}. It takes true or false."
        if words := cls.choices(name):
            return f"{name} cannot be {value!r}. Did you mean '{nearest(value, words)}'? It takes {', '.join(words)}."
        return f"{name} cannot be {value!r}: {problem['msg'].removeprefix('Value error, ').replace('Input', 'it')}."


class Seeded(Config):
    seed: int = setting("Seeds the choice of calibration rows, prompts and trials.", 0, ge=0, lt=2**31)
