"""Where a pod finds its volume and Secrets. The local runner points the same variables at folders."""

import json
import os
from pathlib import Path

from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.storage.connection import VARIABLES

VOLUME, CONNECTION, SECRETS = "LAB_VOLUME", "LAB_CONNECTION", "LAB_SECRETS"


def enter(values: str) -> Settings:
    """Put the mounted connection into the environment, and return the run's settings with a workspace on the volume."""
    os.environ.update(
        {name: value for name, value in read_secret(Path(os.environ[CONNECTION])).items() if name in VARIABLES}
    )
    if not any(os.environ.get(name) for name in VARIABLES):
        raise LabError("The mounted Secret is not an S3 connection. Correct secret_name.")
    return Settings.of(**json.loads(values), workspace=Path(os.environ[VOLUME]) / "workspace")


def read_secret(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir() if path.is_file()}
