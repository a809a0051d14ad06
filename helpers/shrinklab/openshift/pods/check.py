"""The first step. It refuses a run that would fail, before a volume or a GPU is taken."""

import json
import os
import tempfile
from typing import Any

from shrinklab.api import taken_names
from shrinklab.config.base import is_unset
from shrinklab.config.settings import GROUP_OF, PROFILES, Settings, field_of
from shrinklab.data.reader import DataReader
from shrinklab.errors import LabError
from shrinklab.openshift.placement import Placement
from shrinklab.openshift.pods import secrets
from shrinklab.storage.connection import VARIABLES, Connection
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace
from shrinklab.workflows import preflight

DEFAULT_OUTPUT = "granite-int8-pipeline"


def run(parameters: dict[str, Any]) -> dict[str, Any]:
    """Check the run's parameters, and return the values that the later steps take."""
    # A blank takes the workshop profile's value where the setting has no meaning for `auto` of its own.
    given = {name: value for name, value in PROFILES["workshop"].items() if field_of(name).is_required()}
    given |= {name: value for name, value in parameters.items() if name in GROUP_OF and not is_unset(value)}
    # A run has every parameter, and one that is at its default is not the user's choice.
    given = {n: value for n, value in given.items() if n in PROFILES["quick"] or value != field_of(n).default}
    if given.get("output_path") == DEFAULT_OUTPUT:  # another model or type must not be stored under this name
        del given["output_path"]
    with tempfile.TemporaryDirectory() as scratch:
        settings = for_pipeline(Settings.of(**given, profile="quick", workspace=scratch))
        Placement.of(settings.placement).require_able_to_quantize()
        secret, values = secrets.find("secret_name", settings.storage.secret_name)
        if Connection.from_variables(values) is None:
            raise LabError(
                f"The Secret {secret} is not an S3 connection: it has no AWS_S3_ENDPOINT. Correct secret_name."
            )
        os.environ.update({name: values.get(name, "") for name in VARIABLES})
        secrets.use_hub_token(settings.storage.hf_token_secret)
        workspace = Workspace(settings.workspace)
        reader, cache = DataReader(settings.data, workspace), PrefetchCache(settings.data.prefetched, workspace)
        print(preflight.check_s3(settings.storage.s3_prefix, workspace))
        taken_names.require_not_taken(settings)
        print(preflight.model_size(settings.model, workspace, cache).where)
        print(preflight.check_data(reader, settings.calibration, settings.evaluation, settings.recipe))
    given = {name: value for name, value in settings.given().items() if name != "workspace"}
    return {"settings": json.dumps(given), **resolve(settings), "secret": secret}


def for_pipeline(settings: Settings) -> Settings:
    """Add `-pipeline` to a default output_path, so that the pipeline's model does not replace the notebooks'."""
    if "output_path" in settings.given_names:
        return settings
    return settings.replace(output_path=f"{settings.replace().output_path}-pipeline")  # not a name from the workspace


def resolve(settings: Settings) -> dict[str, Any]:
    """Return the placement and the volume's settings in the forms that the pipeline backend takes."""
    placement, volume = Placement.of(settings.placement), settings.volume
    # The first pod to mount a ReadWriteOnce volume decides its zone, and that pod holds no GPU.
    steer = volume.access_mode == "ReadWriteOnce" and placement.limits.keys() == {"nvidia.com/gpu"}
    unsteered = not settings.placement.node_selector
    return {
        "accelerator": placement.resource,
        "count": str(placement.count),
        "selector": placement.node_selector,
        "volume_selector": placement.node_selector
        | ({"nvidia.com/gpu.present": "true"} if steer and unsteered else {}),
        "taints": placement.tolerations,
        "size": volume.pvc_size,
        "storage": volume.storage_class,
        "modes": [volume.access_mode],
    }
