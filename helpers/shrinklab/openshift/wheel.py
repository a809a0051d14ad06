"""The kit as a wheel for pods to install, and its place in the attendee's bucket."""

import base64
import functools
import hashlib
import io
import zipfile
from dataclasses import dataclass
from importlib import metadata

from shrinklab.runtime import kit, locks
from shrinklab.storage.connection import INTERNAL, Connection, join

FOLDER = f"{INTERNAL}/pods"  # in the bucket: what the kit keeps there for its pods


@dataclass(frozen=True)
class Wheel:
    name: str
    content: bytes

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def key(self, prefix: str) -> str:
        return join(prefix, FOLDER, self.sha256[:16], self.name)

    def store(self, s3: Connection, prefix: str) -> str:
        """Put the wheel in the bucket, and return its address."""
        with s3.explained():
            s3.client.put_object(Bucket=s3.bucket, Key=self.key(prefix), Body=self.content)
        return f"s3://{s3.bucket}/{self.key(prefix)}"


@functools.cache
def build() -> Wheel:
    """Pack the package that is running, with its lock files. The same files always give the same bytes.

    A build backend would need a checkout, and the kit may itself have been installed from a wheel.
    """
    paths = [*kit.PACKAGE.rglob("*.py"), *kit.BUNDLED.iterdir()]
    named = {path.relative_to(kit.PACKAGE).as_posix(): path for path in paths}
    named = {name: path for name, path in named.items() if not name.startswith("kit/") and "/." not in f"/{name}"}
    named |= {f"kit/{path.relative_to(kit.ROOT).as_posix()}": path for path in locks.ALL}
    files = {f"shrinklab/{name}": named[name].read_bytes() for name in sorted(named)}
    version = metadata.version("shrinklab")
    info = f"shrinklab-{version}.dist-info"
    files[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: shrinklab\nVersion: {version}\n".encode()
    files[f"{info}/WHEEL"] = b"Wheel-Version: 1.0\nGenerator: shrinklab\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    listed = [f"{name},sha256={_digest(content)},{len(content)}\n" for name, content in files.items()]
    files[f"{info}/RECORD"] = "".join([*listed, f"{info}/RECORD,,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # with a fixed date
    return Wheel(f"shrinklab-{version}-py3-none-any.whl", buffer.getvalue())


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
