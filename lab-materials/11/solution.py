from typing import Any

from kfp import dsl

from shrinklab.config.settings import Settings
from shrinklab.openshift.pipeline import definition, steps


@dsl.component(base_image="registry.access.redhat.com/ubi9/python-311")
def announce(team: str, address: str) -> None:
    print(f"{team} has a new model at {address}")


def build_with_announcement(settings: Settings) -> Any:
    def wiring(run: definition.Run) -> None:
        downloaded = run.step(steps.download)
        quantized = run.step(steps.quantize, gpu=True).after(downloaded)
        evaluated = run.step(steps.evaluate, gpu=True).after(quantized)
        uploaded = run.step(steps.upload).after(evaluated)
        announce(team=run.team, address=uploaded.output).set_caching_options(False)

    return definition.build(settings, wiring, extra={"team": "The lab"})
