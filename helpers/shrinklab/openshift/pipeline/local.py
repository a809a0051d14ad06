"""Run a compiled pipeline on `kfp.local`, with a folder for the volume and the lab's own S3.

kfp.local has no volumes or Secrets. So the two volume stubs become Python, and the mounts become folders. Every
step's code, the graph and the exit handler run as compiled. It all happens in a child, since kfp.local patches `print`.
"""

# mypy: disable-error-code="valid-type"

import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from kfp import components, dsl, local

from shrinklab.config.job import StorageConfig
from shrinklab.errors import LabError
from shrinklab.openshift.kube import secret_names
from shrinklab.openshift.pods import environment
from shrinklab.records.pipeline import PipelineRun
from shrinklab.runtime import programs
from shrinklab.runtime.progress import say
from shrinklab.storage import minio
from shrinklab.storage.atomic import read_json, write_json, write_text
from shrinklab.storage.workspace import Workspace

WORTH_SHOWING = re.compile(r"(Task '.*' (finished with status|failed).*|^ *[A-Z][\w ,./-]*: [\w ,]*\d s$|Stored at .*)")


def create_volume(name: dsl.OutputPath(str)) -> None:
    import os
    import pathlib

    os.mkdir(os.environ["LAB_VOLUME"])
    pathlib.Path(name).write_text("local-volume", encoding="utf-8")


def delete_volume() -> None:
    import os
    import shutil

    shutil.rmtree(os.environ["LAB_VOLUME"])


def adapt(compiled: Path, folders: Mapping[str, Path]) -> str:
    """Return the compiled YAML with local stand-ins for its volume steps, mounts and images."""
    spec = next(yaml.safe_load_all(compiled.read_bytes()))
    stubs = {"argostub/createpvc": create_volume, "argostub/deletepvc": delete_volume}
    for executor in spec["deploymentSpec"]["executors"].values():
        container = executor["container"]
        if stub := stubs.get(container["image"]):
            made = dsl.component(stub, base_image="python", install_kfp_package=False).component_spec.implementation
            container.update(command=made.container.command, args=made.container.args)
        container["command"] = container["command"][container["command"].index("sh") :]  # nothing is installed
        kept = {
            item["name"]: item["value"]
            for item in container.get("env", [])
            if item["name"] not in ("HOME", "LAB_IN_POD")
        }
        container["env"] = [{"name": name, "value": str(value)} for name, value in {**kept, **folders}.items()]
        container["image"] = "python"
    for graph in (spec["root"], *spec["components"].values()):
        for task in graph.get("dag", {}).get("tasks", {}).values():
            task.get("retryPolicy", {}).update(backoffDuration="0s")
    return yaml.safe_dump(spec)


def run(compiled: Path, arguments: Mapping[str, Any], storage: StorageConfig, workspace: Workspace) -> PipelineRun:
    """Run a compiled pipeline. Its steps use this environment."""
    with workspace.lock(".pipeline"), minio.connect(workspace) as s3, tempfile.TemporaryDirectory() as secrets:
        folder = workspace.root / "runs" / "pipeline"
        if folder.is_symlink():
            raise LabError(f"{folder} is a link, and a local run clears that folder. Rename it, and run again.")
        for scratch in ("volume", "outputs", "scratch"):
            shutil.rmtree(folder / scratch, ignore_errors=True)
        connection = Path(secrets, secret_names(storage.secret_name)[0])
        files = {connection / name: value for name, value in s3.variables().items()}
        if storage.hf_token_secret and "HF_TOKEN" in os.environ:
            files[Path(secrets, secret_names(storage.hf_token_secret)[0], "HF_TOKEN")] = os.environ["HF_TOKEN"]
        for path, value in files.items():
            write_text(path, value, mode=0o600)
        mounts = {
            environment.VOLUME: folder / "volume",
            environment.CONNECTION: connection,
            environment.SECRETS: Path(secrets),
        }
        write_text(folder / "pipeline.yaml", adapt(compiled, mounts))
        write_json(folder / "run.json", arguments)
        log, started = folder / "run.log", time.monotonic()
        log.unlink(missing_ok=True)
        with programs.running([sys.executable, "-u", "-m", __name__, folder], log) as process:
            for line in programs.follow(process, log):
                if shown := WORTH_SHOWING.search(re.sub(r"\x1b\[\d+m", "", line)):
                    say(shown[1].strip())
    if process.returncode:
        causes = re.findall(
            r"^\s*(?:[\w.]+\.)?(\w*(?:Error|Failed): .*)", log.read_text(encoding="utf-8"), re.MULTILINE
        )
        own = [cause for cause in causes if cause.startswith(("LabError", "VerdictFailed"))]
        raise LabError(f"The pipeline failed. {(own or causes or [''])[0]} The whole log is {log}.")
    return PipelineRun(state="SUCCEEDED", seconds=round(time.monotonic() - started, 1), log=log)


if __name__ == "__main__":
    home = Path(sys.argv[1])
    local.init(local.SubprocessRunner(use_venv=False), str(home / "outputs"), str(home / "scratch"))
    components.load_component_from_file(str(home / "pipeline.yaml"))(**read_json(home / "run.json"))
