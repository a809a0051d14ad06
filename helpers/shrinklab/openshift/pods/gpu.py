"""The start of a step that should hold a GPU."""

from shrinklab.config.cluster import PlacementConfig
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.openshift.devices import require_devices
from shrinklab.openshift.pods import environment, secrets
from shrinklab.runtime.device import has_gpu


def enter(values: str) -> Settings:
    """Do as `environment.enter` does, and also check the GPU and fetch the Hub token."""
    settings = environment.enter(values)
    require(settings.placement)
    secrets.use_hub_token(settings.storage.hf_token_secret)
    return settings


def require(config: PlacementConfig) -> None:
    """Fail if the step asked for a GPU and has none that it can use, rather than spend hours on the CPU."""
    if config.accelerator_count:
        print(*require_devices(config.accelerator_type, config.accelerator_count), sep="\n")
        if not has_gpu():
            raise LabError("This step has a GPU that its torch cannot use. Update the driver, or set image (for AMD).")
