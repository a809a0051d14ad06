"""What a pod finds around it. The local runner points the same variables at folders."""

import json
import os
from pathlib import Path

from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings
from shrinklab.storage.connection import VARIABLES

VOLUME, CONNECTION, SECRETS = "LAB_VOLUME", "LAB_CONNECTION", "LAB_SECRETS"


def enter(values: str) -> Settings:
    """The run's settings, with the workspace on the volume and the mounted connection in the environment."""
    os.environ.update(
        {name: value for name, value in read_secret(Path(os.environ[CONNECTION])).items() if name in VARIABLES}
    )
    if not any(os.environ.get(name) for name in VARIABLES):
        raise LabError("The mounted Secret is not an S3 connection. Correct secret_name.")
    return Settings.of(**json.loads(values), workspace=Path(os.environ[VOLUME]) / "workspace")


def read_secret(folder: Path) -> dict[str, str]:
    return {path.name: path.read_text(encoding="utf-8") for path in folder.iterdir() if path.is_file()}
