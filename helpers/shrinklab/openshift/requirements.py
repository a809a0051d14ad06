"""The packages that each kind of pod needs: python -m shrinklab.openshift.requirements STEP COMMAND...

That installs the step's packages from the lock that suits the node's driver, and runs the command. So this module uses
the standard library alone.
"""

import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from shrinklab.openshift.bootstrap import PIP
from shrinklab.runtime import locks

_COMMON = ("pydantic", "boto3", "huggingface-hub", "kubernetes", "psutil")
# Each key is a module of shrinklab.openshift.pods.
PACKAGES = {
    "check": (*_COMMON, "lm-eval"),
    "download": (*_COMMON, "transformers"),
    "quantize": (*_COMMON, "llmcompressor"),
    "evaluate": (*_COMMON, "lm-eval", "llmcompressor"),  # it has the class that holds quantized experts
    "upload": ("pydantic", "boto3"),
    "probe": ("pydantic",),
    "trial": (*_COMMON, "llmcompressor"),
}


def pins(packages: Iterable[str], lock: Path, alone: Iterable[str] = ()) -> list[str]:
    """Pin these packages and all that they need, by the lock's `# via` notes, and those in `alone` by themselves."""
    lines = re.findall(r"^(([\w.-]+)==[^#\n]+?)\s*(?:# via (.*))?$", lock.read_text(encoding="utf-8"), re.MULTILINE)
    wanted = set(packages)
    while more := {name for _, name, via in lines if name not in wanted and wanted & set(via.split(", "))}:
        wanted |= more
    return [pin for pin, name, _ in lines if name in {*wanted, *alone}]


def for_step(step: str) -> list[str]:
    return pins(PACKAGES[step], locks.for_this_machine(), alone=["kfp"])  # its executor needs none of its dependencies


if __name__ == "__main__":
    # GKE mounts the NVIDIA driver at /usr/local/nvidia, and leaves it to the container to look there.
    for variable, folder in (("PATH", "bin"), ("LD_LIBRARY_PATH", "lib64")):
        os.environ[variable] = f"{os.environ.get(variable, '')}:/usr/local/nvidia/{folder}".lstrip(":")
    subprocess.run([*PIP, *for_step(sys.argv[1])], check=True)
    os.execvp(sys.argv[2], sys.argv[2:])
