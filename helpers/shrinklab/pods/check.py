"""The first step. It refuses a run that would fail, before a volume or a GPU is taken."""

import json
import os
import tempfile
from typing import Any

from shrinklab.core.errors import LabError
from shrinklab.core.placement import Placement
from shrinklab.core.settings import Settings
from shrinklab.pods import secrets
from shrinklab.stages.check import check_data, check_model, check_s3
from shrinklab.storage.connection import VARIABLES, Connection

DEFAULT_OUTPUT = "granite-int8-pipeline"


def run(parameters: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in parameters.items() if name in Settings.model_fields}
    if given.get("output_path") == DEFAULT_OUTPUT:  # another model or type must not be stored under this name
        del given["output_path"]
    with tempfile.TemporaryDirectory() as scratch:
        settings = for_pipeline(Settings.of(**given, workspace=scratch))
        Placement.of(settings).require_quantizing()
        secret, values = secrets.find("secret_name", settings.secret_name)
        if Connection.from_variables(values) is None:
            raise LabError(
                f"The Secret {secret} is not an S3 connection: it has no AWS_S3_ENDPOINT. Correct secret_name."
            )
        os.environ.update({name: values.get(name, "") for name in VARIABLES})
        secrets.use_hub_token(settings)
        for check in (check_s3, check_model, check_data):
            print(check(settings))
    given = {name: value for name, value in settings.given().items() if name != "workspace"}
    return {"settings": json.dumps(given), **resolve(settings), "secret": secret}


def for_pipeline(settings: Settings) -> Settings:
    """By default the pipeline's model is stored beside the notebooks', not over it."""
    named = "output_path" in settings.model_fields_set
    return settings if named else settings.replace(output_path=f"{settings.output_path}-pipeline")


def resolve(settings: Settings) -> dict[str, Any]:
    """The values that Kubernetes reads, in the forms that the pipeline backend takes."""
    placement = Placement.of(settings)
    # The first pod to mount a ReadWriteOnce volume decides its zone, and that pod holds no GPU.
    steer = settings.access_mode == "ReadWriteOnce" and placement.limits.keys() == {"nvidia.com/gpu"}
    unsteered = not settings.node_selector
    return {
        "accelerator": placement.resource,
        "count": str(placement.count),
        "selector": placement.node_selector,
        "volume_selector": placement.node_selector
        | ({"nvidia.com/gpu.present": "true"} if steer and unsteered else {}),
        "taints": placement.tolerations,
        "size": settings.pvc_size,
        "storage": settings.storage_class,
        "modes": [settings.access_mode],
    }
