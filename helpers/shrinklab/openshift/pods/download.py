"""The download step."""

from shrinklab.api import taken_names
from shrinklab.api.download import download
from shrinklab.api.names import Wanted
from shrinklab.openshift.pods import environment, secrets
from shrinklab.quantization.plan import make_plan


def run(values: str) -> None:
    settings = environment.enter(values)
    secrets.use_hub_token(settings.storage.hf_token_secret)
    source = download(settings)
    # A name that is taken, or a recipe that does not fit this model, stops the run here, while it holds no GPU.
    taken_names.name_to_write(settings, Wanted(settings.model, source.digest, settings.recipe.variant))
    if not settings.recipe.recipe:  # only llmcompressor, which this pod lacks, can read a recipe file
        print(repr(make_plan(settings.recipe, source)))
