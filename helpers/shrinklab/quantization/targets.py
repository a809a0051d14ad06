"""What the settings ask of one model's layers."""

from pathlib import Path
from typing import Any

from shrinklab.config.recipe import RecipeConfig
from shrinklab.models import families, layers, loading
from shrinklab.quantization import layer_formats, own_recipes, recipes
from shrinklab.records.model import Plan, SourceModel


class Targets:
    """The layers that stay in 16 bits, and the modifiers for the others. `file` is a local copy of any recipe file."""

    def __init__(self, model: Any, settings: RecipeConfig, plan: Plan, file: Path | None) -> None:
        self._model, self.settings, self._plan, self._file = model, settings, plan, file
        self.protected = layers.to_ignore(model)  # a server keeps these in 16 bits
        self._asked = layer_formats.named_layers(model, plan.ignore)

    @property
    def ignore(self) -> list[str]:
        return list(dict.fromkeys(self.protected + self._asked))

    def modifiers(self) -> list[Any]:
        """Return fresh modifiers that carry out the settings."""
        if not self.settings.recipe:
            return recipes.build_recipe(self._plan, self.ignore, families.FAMILIES.get(self._model.config.model_type))
        head = self._model.get_output_embeddings()  # which a recipe file may quantize
        kept = [name for name in self.protected if self._model.get_submodule(name) is not head]
        return own_recipes.read(self.settings, self._file, kept + self._asked)


def require_servable(source: SourceModel, settings: RecipeConfig, plan: Plan, file: Path | None) -> None:
    """Refuse settings whose checkpoint no server could load, from the model's config alone."""
    model = loading.empty_model(source.path)
    targets = Targets(model, settings, plan, file)
    layer_formats.assign(model, targets.modifiers(), targets.protected)
