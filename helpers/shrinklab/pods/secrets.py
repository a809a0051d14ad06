"""Secrets that a step reads through the API. One that is mounted but missing would leave the pod waiting for ever."""

import os
from pathlib import Path

from shrinklab.cluster import api
from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings
from shrinklab.pods import environment


def find(setting: str, typed: str) -> tuple[str, dict[str, str]]:
    for name in api.secret_names(typed):
        if folder := os.environ.get(environment.SECRETS):
            values = environment.read_secret(Path(folder, name)) if Path(folder, name).is_dir() else None
        else:
            values = api.Cluster().secret(name)
        if values:
            return name, values
    raise LabError(f"This project has no Secret or connection '{typed}'. Create it, or correct {setting}.")


def use_hub_token(settings: Settings) -> None:
    if settings.hf_token_secret:
        name, values = find("hf_token_secret", settings.hf_token_secret)
        if "HF_TOKEN" not in values:
            raise LabError(f"The Secret {name} has no key HF_TOKEN. Add one that holds your Hub token.")
        os.environ["HF_TOKEN"] = values["HF_TOKEN"].strip()
