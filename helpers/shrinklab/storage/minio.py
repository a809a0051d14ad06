"""The bucket to use: the attached connection's, else one in a real MinIO that keeps its data in the workspace."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shrinklab.runtime import programs
from shrinklab.storage.atomic import read_json, write_text
from shrinklab.storage.connection import DEFAULT_BUCKET, Connection
from shrinklab.storage.workspace import Workspace

_open: dict[Path, Connection] = {}


@contextmanager
def connect(workspace: Workspace) -> Iterator[Connection]:
    """Yield the attached connection, or else run the workspace's MinIO for the length of the block."""
    with ExitStack() as stack:
        connection = Connection.from_variables() or _open.get(workspace.root)
        if connection is None:
            stack.enter_context(workspace.lock(".minio", wait=True))
            connection = _open[workspace.root] = stack.enter_context(serve(workspace.folder("minio")))
            stack.callback(_open.pop, workspace.root)
        with connection.explained():
            yield connection


@contextmanager
def connect_if_used(workspace: Workspace) -> Iterator[Connection | None]:
    """Yield what `connect` does, or None where that would start a MinIO that has never held anything."""
    if Connection.from_variables() or (workspace.root / "minio" / "data").is_dir():
        with connect(workspace) as connection:
            yield connection
    else:
        yield None


@contextmanager
def connect_to(url: str, workspace: Workspace) -> Iterator[tuple[Connection, str]]:
    """Yield a connection to the bucket of an s3:// address, and the folder that the address names."""
    bucket, _, folder = url.removeprefix("s3://").partition("/")
    with connect(workspace) as connection, (s3 := connection.with_bucket(bucket)).explained():
        yield s3, folder.strip("/")


@contextmanager
def serve(folder: Path, port: int = 0, env: Mapping[str, str] = {}) -> Iterator[Connection]:
    """Run MinIO on loopback, with keys that are generated once and readable by their owner alone."""
    if not (folder / "keys.json").exists():
        write_text(folder / "keys.json", json.dumps([secrets.token_hex(10), secrets.token_hex(20)]), mode=0o600)
    access_key, secret_key = read_json(folder / "keys.json")
    address, log = f"127.0.0.1:{port or programs.free_port()}", folder / "minio.log"
    command = [programs.find("minio", "minio-server"), "server", folder / "data", "--address", address, "--quiet"]
    keys = {"MINIO_ROOT_USER": access_key, "MINIO_ROOT_PASSWORD": secret_key}
    offline = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "HOME": str(folder)}
    with programs.running(command, log, {**keys, **offline, **env}) as process:
        programs.wait_until(lambda: programs.answers(f"http://{address}/minio/health/cluster"), process, log)
        connection = Connection(f"http://{address}", DEFAULT_BUCKET, access_key, secret_key, local=True, disk=folder)
        with connection.explained():
            if all(bucket["Name"] != DEFAULT_BUCKET for bucket in connection.client.list_buckets()["Buckets"]):
                connection.client.create_bucket(Bucket=DEFAULT_BUCKET)
        yield connection
