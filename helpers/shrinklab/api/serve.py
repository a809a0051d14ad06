"""`shrinklab.serve`."""

from typing import Any, Literal, get_args

from shrinklab.api import verdicts
from shrinklab.api.checkpoints import matching_checkpoint
from shrinklab.api.common import begin
from shrinklab.api.download import download
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.serving import stage
from shrinklab.serving.server import Server

Role = Literal["base", "quantized"]
ROLES: tuple[Role, ...] = get_args(Role)


def serve(settings: Settings | None = None, /, *, role: Role = "quantized", **keywords: Any) -> Server:
    """Serve the quantized model, or with `role="base"` the original, on loopback with the OpenAI API.

    Returns once the server answers. It stops at the end of a `with` block, on `stop()`, or when this process ends.
    """
    settings, workspace = begin(settings, keywords)
    name, port = served_name(settings, role), settings.serving.port
    if role == "base":
        return stage.serve(download(settings), name, port, workspace)
    with workspace.lock(name):
        checkpoint = matching_checkpoint(settings, workspace)
        verdicts.say_verdict(settings, checkpoint, workspace)
    return stage.serve(checkpoint, name, port, workspace)


def served_name(settings: Settings, role: Role) -> str:
    """Return the model's name on its server and in the bucket."""
    if role not in ROLES:
        raise LabError(f"role cannot be {role!r}. It takes {' or '.join(ROLES)}.")
    return settings.output_path if role == "quantized" else f"{settings.model.base_name}-base"
