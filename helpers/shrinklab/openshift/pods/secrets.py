"""Secrets that a step reads through the API. One that is mounted but missing would leave the pod waiting for ever."""

import os
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.openshift import kube
from shrinklab.openshift.pods import environment


def find(setting: str, typed: str) -> tuple[str, dict[str, str]]:
    """Return the name and the values of the Secret that a setting names."""
    for name in kube.secret_names(typed):
        if folder := os.environ.get(environment.SECRETS):
            values = environment.read_secret(Path(folder, name)) if Path(folder, name).is_dir() else None
        else:
            values = kube.Cluster().secret(name)
        if values:
            return name, values
    raise LabError(f"This project has no Secret or connection '{typed}'. Create it, or correct {setting}.")


def use_hub_token(hf_token_secret: str) -> None:
    """Put the Hub token from this Secret into the environment. A blank name does nothing."""
    if hf_token_secret:
        name, values = find("hf_token_secret", hf_token_secret)
        if "HF_TOKEN" not in values:
            raise LabError(f"The Secret {name} has no key HF_TOKEN. Add one that holds your Hub token.")
        os.environ["HF_TOKEN"] = values["HF_TOKEN"].strip()
