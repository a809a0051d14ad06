"""The download step."""

import os
from pathlib import Path

from shrinklab.api.download import download
from shrinklab.openshift.pods import environment, secrets
from shrinklab.quantization.plan import make_plan
from shrinklab.runtime import kit
from shrinklab.storage.atomic import write_text


def run(values: str) -> None:
    settings = environment.enter(values)
    for module in kit.PACKAGE.rglob("*.py"):  # for the later steps: see openshift/bundle.py
        shared = Path(os.environ[environment.VOLUME], "code", module.relative_to(kit.PACKAGE))
        write_text(shared, module.read_text(encoding="utf-8"))
    secrets.use_hub_token(settings.storage.hf_token_secret)
    # A group size that does not fit this model stops the run here, while it holds no GPU.
    print(repr(make_plan(settings.recipe, download(settings))))
