from shrinklab.core.devices import require_devices
from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings, has_gpu
from shrinklab.pods import environment, secrets


def enter(values: str) -> Settings:
    settings = environment.enter(values)
    require(settings)
    secrets.use_hub_token(settings)
    return settings


def require(settings: Settings) -> None:
    """A step that should hold a GPU fails without one, rather than spend hours on the CPU."""
    if settings.accelerator_count:
        print(*require_devices(settings.accelerator_type, settings.accelerator_count), sep="\n")
        if not has_gpu():
            raise LabError("This step has a GPU that its torch cannot use. Update the driver, or set image (for AMD).")
