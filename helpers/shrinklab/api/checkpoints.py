"""Finding the checkpoint that the settings ask for."""

from shrinklab.api.names import Wanted, disagreements
from shrinklab.config.job import location_of
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.quantization.checkpoint import open_checkpoint
from shrinklab.records.model import Checkpoint
from shrinklab.storage.workspace import Workspace


def matching_checkpoint(settings: Settings, workspace: Workspace) -> Checkpoint:
    """Open `output_path`, and refuse it if it was made with other settings than those given.

    The caller holds its lock.
    """
    name, given = settings.output_path, settings.given()
    checkpoint = open_checkpoint(name, workspace)
    base, plan, recipe = checkpoint.base, checkpoint.plan, settings.recipe
    made_with = disagreements(settings, checkpoint)
    moved = location_of(base.model_id) != location_of(settings.model.model_id)
    if moved and ("model_id" in given or "output_path" not in given) and not Wanted.of(settings).has_base(base):
        made_with, given = {"model_id": base.model_id}, {"model_id": settings.model.model_id}
    for key, differs, value in (
        ("kv_cache", plan.kv_cache != recipe.kv_cache, plan.kv_cache),
        ("ignore", set(plan.ignore) != set(recipe.ignored_layers), ",".join(plan.ignore)),
        ("recipe", "recipe" in given and plan.recipe != recipe.variant, plan.recipe),
    ):
        if differs and key in given:
            made_with[key] = value or "auto"
    for key, used in made_with.items():
        raise LabError(
            f"{name} was made with {key} {used}, and the settings now say {given[key]}. To use this model, set {key} "
            "as it was made. To make the other as well, quantize it under an output_path of its own."
        )
    return checkpoint
