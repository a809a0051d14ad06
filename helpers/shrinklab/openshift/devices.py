"""The accelerators that this process really has, found with the standard library alone."""

import shutil
import subprocess
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.openshift.placement import device_kind

DEVICE_FILES = {
    "NVIDIA GPU": ["nvidia[0-9]*"],
    "AMD GPU": ["dri/renderD*"],
    "TPU": ["accel[0-9]*", "vfio/[0-9]*"],
    "FPGA": ["xclmgmt*", "xfpga/*", "dri/renderD*", "intel-fpga-port*", "dfl-port*"],
}


def require_devices(resource: str, count: int, dev: Path = Path("/dev")) -> list[str]:
    """List this pod's devices, and fail if there are too few. An older pipeline backend can silently drop a request."""
    kind = device_kind(resource)
    if kind is None:
        raise LabError(f"The kit cannot tell what device {resource} is. It knows: {', '.join(DEVICE_FILES)}.")
    found = [str(path) for pattern in DEVICE_FILES[kind] for path in sorted(dev.glob(pattern))]
    if kind == "NVIDIA GPU" and shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
        found = [line.partition(" (UUID")[0] for line in listing.splitlines() if line.startswith("GPU")]
    if len(found) < count:
        raise LabError(
            f"This step asked for {count} x {resource} and has {len(found)}. Check the node's device plug-in. "
            "On OpenShift AI 2.19, compile with openshift_ai set to 2.19."
        )
    return found
