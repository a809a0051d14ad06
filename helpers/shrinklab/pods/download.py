import os
from pathlib import Path

from shrinklab.core import kit
from shrinklab.core.workspace import write_text
from shrinklab.pods import environment, secrets
from shrinklab.quantization.plan import make_plan
from shrinklab.stages.download import download


def run(values: str) -> None:
    settings = environment.enter(values)
    for module in kit.PACKAGE.rglob("*.py"):  # for the later steps: see pipeline/bundle.py
        shared = Path(os.environ[environment.VOLUME], "code", module.relative_to(kit.PACKAGE))
        write_text(shared, module.read_text(encoding="utf-8"))
    secrets.use_hub_token(settings)
    # A group size that does not fit this model stops the run here, while it holds no GPU.
    print(make_plan(settings, download(settings)))
