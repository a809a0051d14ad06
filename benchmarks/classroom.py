"""`status` and `reset` as whole commands, on a class and on one ten times its size: real MinIO, real kube-apiserver."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import common
from shrinklab.openshift import kube
from shrinklab.records import JsonObject
from shrinklab.records.storage import Manifest
from shrinklab.runtime import digests
from shrinklab.storage import folders, minio
from shrinklab.storage.atomic import write_text
from shrinklab.storage.connection import Connection
from tests import servers

FILES = 10  # about as many as a checkpoint has


def measure(count: int, s3: Connection, scratch: Path) -> JsonObject:
    cluster, names, model = kube.Cluster(), [f"class{count}-{n}" for n in range(count)], scratch / "model"
    for number in range(FILES):
        write_text(model / str(number), "weights")

    def attend(name: str) -> None:
        servers.plant(cluster, "Namespace", name)
        folders.put(s3, model, digests.of_folder(model), f"{name}/tiny-int8", Manifest(kind="model"))
        servers.fill(cluster.within(name), name, s3)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(attend, names))
    rows = "".join(f"{name},{name},{s3.bucket},{name}\n" for name in names)
    roster = write_text(scratch / "roster.csv", f"attendee,namespace,bucket,prefix\n{rows}")
    result: JsonObject = {"attendees": count}
    for words in (["status"], ["reset", "--yes"]):
        command = [sys.executable, "-m", "shrinklab", *words, "--roster", roster, "-p", "workspace", scratch / "w"]
        result[f"{words[0]}_seconds"], _ = common.timed(command, scratch.parent / f"{words[0]}.log")
    return result


def main() -> None:
    out = common.parser(__doc__).parse_args().out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as name:
        scratch = Path(name)
        with minio.serve(scratch / "minio") as s3, servers.kubernetes_api(scratch / "kubernetes") as (admin, _):
            os.environ.update(s3.variables(), KUBECONFIG=str(admin))
            rows = [measure(count, s3, scratch) for count in (30, 300)]
    common.publish("A class", rows, out / "classroom.json")


if __name__ == "__main__":
    main()
