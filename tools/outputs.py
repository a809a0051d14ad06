"""Run every notebook on the quick profile, and keep the outputs in notebooks/, with no trace of this machine."""

import os
import sys
import tempfile
from pathlib import Path

import nbformat

from shrinklab.config.settings import Settings
from shrinklab.notebook import batch, runner
from shrinklab.report import tables
from shrinklab.storage.atomic import read_json


def keep(workspace: Path) -> None:
    for path in runner.notebooks(["all"]):
        text = (workspace / "runs" / path.name).read_text(encoding="utf-8").replace(str(workspace), "workspace")
        executed, clean = nbformat.reads(text, 4), nbformat.read(path, 4)
        outputs = {cell.id: cell.outputs for cell in executed.cells if cell.cell_type == "code"}
        for count, cell in enumerate((cell for cell in clean.cells if cell.cell_type == "code"), 1):
            cell.outputs, cell.execution_count = outputs[cell.id], count
            for output in (each for each in cell.outputs if "execution_count" in each):
                output.execution_count = count
        nbformat.write(clean, path)
    print(tables.facts("Seconds", read_json(workspace / "runs" / "seconds.json")))


if __name__ == "__main__":
    if len(sys.argv) > 1:  # the workspace of a `shrinklab run all` that has just finished
        keep(Path(sys.argv[1]).resolve())
    else:
        os.environ.update(AWS_S3_ENDPOINT="", AWS_S3_BUCKET="")
        with tempfile.TemporaryDirectory() as folder:
            batch.run(runner.notebooks(["all"]), [Settings.of(profile="quick", workspace=folder)])
            keep(Path(folder).resolve())
