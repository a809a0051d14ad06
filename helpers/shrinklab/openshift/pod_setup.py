"""How a pod gets the kit: from an image that has it, or by installing the kit's wheel into a stock image."""

import ast
import inspect
import json
from dataclasses import dataclass
from pathlib import Path

from shrinklab.config.cluster import ClusterConfig
from shrinklab.config.job import StorageConfig
from shrinklab.errors import LabError
from shrinklab.openshift import bootstrap, requirements, wheel
from shrinklab.runtime import kit
from shrinklab.storage.atomic import writing
from shrinklab.storage.connection import Connection

STOCK_IMAGE = "registry.access.redhat.com/ubi9/python-311:latest"
# The CPU and memory that the larger steps request, which allow for a 2B model.
STEP_REQUESTS = {"quantize": ("2", "12G"), "evaluate": ("2", "10G")}


@dataclass(frozen=True)
class PodSetup:
    cluster: ClusterConfig
    storage: StorageConfig

    @property
    def image(self) -> str:
        return self.cluster.image or STOCK_IMAGE

    @property
    def variables(self) -> dict[str, str]:
        """A pod's variables. Its user has no home, and no entry in /etc/passwd, which torch needs without USER."""
        index = {"PIP_INDEX_URL": self.cluster.pip_index_url} if self.cluster.pip_index_url else {}
        return {"HOME": "/tmp", "USER": "shrinklab", "PYTHONUNBUFFERED": "1", "LAB_IN_POD": "1", **index}

    def launcher(self, step: str, reads_secret: bool = True) -> list[str]:
        """Return the words that go before a step's own command, to install what it needs. An `image` needs none."""
        if self.cluster.image:
            return []
        spec = {
            "step": step,
            "sha256": wheel.build().sha256,
            "key": wheel.build().key(self.storage.s3_prefix),
            "wheel_url": self.cluster.wheel_url,
            "secret_name": self.storage.secret_name if reads_secret else "",
            "s3_client": "\n".join(requirements.pins(["botocore"], kit.LOCK)),
        }
        return ["python3", "-c", _compact(inspect.getsource(bootstrap)), json.dumps(spec)]

    def store_wheel(self) -> str:
        """Put the wheel in the attached bucket, and return its address. Blank if pods get the kit from elsewhere."""
        if self.cluster.image or self.cluster.wheel_url:
            return ""
        if (s3 := Connection.from_variables()) is None:
            raise LabError("Pods fetch the kit from your bucket, and no S3 connection is attached.")
        return wheel.build().store(s3, self.storage.s3_prefix)

    def provide(self, folder: Path) -> str:
        """Put the wheel in the bucket if possible, and otherwise in `folder`. Returns what the user should know."""
        if self.cluster.image:
            return f"Pods take the kit from {self.cluster.image}, which must be built from this version of it."
        try:
            if address := self.store_wheel():
                return f"Pods will install the kit from {address}."
            remedy = f"to {self.cluster.wheel_url}"
        except LabError as error:
            key = wheel.build().key(self.storage.s3_prefix)
            remedy = f"into the connection's bucket as {key}, or to any URL that you then give as wheel_url. {error}"
        with writing(path := folder / wheel.build().name) as partial:
            partial.write_bytes(wheel.build().content)
        return f"Before this can run on a cluster, copy {path} {remedy}"


def _compact(source: str) -> str:
    """Drop docstrings, types and spare indentation. Argo stores each container eight times, within a limit of 1 MiB."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.FunctionDef) and ast.get_docstring(node):
            node.body = node.body[1:]
        if isinstance(node, ast.FunctionDef):
            node.returns = None
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(tree).replace("    ", " ").replace("\n\n", "\n")
