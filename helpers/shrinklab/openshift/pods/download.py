"""The download step."""

from shrinklab.api.download import download
from shrinklab.openshift.pods import environment, secrets
from shrinklab.quantization.plan import make_plan


def run(values: str) -> None:
    settings = environment.enter(values)
    secrets.use_hub_token(settings.storage.hf_token_secret)
    # A group size that does not fit this model stops the run here, while it holds no GPU.
    print(repr(make_plan(settings.recipe, download(settings))))
