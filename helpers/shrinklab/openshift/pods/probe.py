"""The step of the smoke check, which reports the devices that its pod was given."""

from shrinklab.openshift.devices import require_devices


def run(resource: str, count: int) -> str:
    found = "; ".join(require_devices(resource, count)) if count else "CPU only, as asked"
    print(found)
    return found
