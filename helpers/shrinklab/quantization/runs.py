"""One call of `oneshot`: what its recipe amounts to, its progress, and whether it finished."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llmcompressor.core import active_session
from torch import nn

from shrinklab import compat
from shrinklab.config.formats import ONLINE_TRANSFORMS, since
from shrinklab.errors import LabError, first_line
from shrinklab.models import layers
from shrinklab.models.families import FAMILIES
from shrinklab.quantization import contents, layer_formats, own_recipes, recipes
from shrinklab.quantization.plan import TUNING
from shrinklab.quantization.reuse import Inputs
from shrinklab.quantization.targets import Targets
from shrinklab.records.model import Plan, label_of
from shrinklab.runtime import memory
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import Progress


@dataclass(frozen=True)
class Run:
    """A recipe that has been checked against a model."""

    modifiers: list[Any]
    inputs: Inputs
    formats: dict[str, layer_formats.LayerFormat]
    seconds: float = 0

    @property
    def plan(self) -> Plan:
        return self.inputs.plan

    @property
    def serving(self) -> str:
        """Say which releases of vLLM and which GPUs will serve the checkpoint."""
        needed = layer_formats.features(self.modifiers, self.formats)
        if (family := FAMILIES.get(self.inputs.source.model_type)) and family.vllm_since > (0, 0):
            needed.append(since(family.vllm_since, f"a quantized {family.name}"))
        lines = [feature.summary() for feature in needed]
        if self.needs_a_server:
            lines.append("transformers does not compute those, and would load a model that answers badly.")
        return " ".join(lines)

    @property
    def needs_a_server(self) -> bool:
        return ONLINE_TRANSFORMS in layer_formats.features(self.modifiers, self.formats)

    def finished(self, seconds: float) -> "Run":
        return replace(self, seconds=seconds)


def check(model: Any, modifiers: list[Any], targets: Targets, inputs: Inputs) -> Run:
    """Work out what these modifiers make of the model, and refuse them if no server could load that.

    `inputs` are those of the job. A recipe written by hand gets a plan of its own.
    """
    own_recipes.require_sound(modifiers)
    formats = layer_formats.assign(model, modifiers, targets.protected)
    if (spelled := recipes.spelled_out(modifiers)) == recipes.spelled_out(targets.modifiers()):
        return Run(modifiers, inputs, formats)
    plan, _ = contents.describe_recipe(modifiers)
    if plan.calibrated and not inputs.rows:
        raise LabError("This recipe needs calibration text, and the job has none. Set method to gptq, and start again.")
    if _is_another_method(model, plan, set(formats), targets, inputs.plan) and not layer_formats.transforms(modifiers):
        plan = plan.replace(ignore=inputs.plan.ignore)
    else:
        plan = plan.replace(recipe=label_of(plan.quantization_type, spelled))
    return Run(modifiers, replace(inputs, plan=plan, own_recipe=fingerprint(spelled)), formats)


def _is_another_method(model: Any, plan: Plan, quantized: set[str], targets: Targets, asked: Plan) -> bool:
    """Tell whether a recipe written by hand gives the planned layers the planned type, and keeps to the settings."""
    linear = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    given = targets.settings.model_fields_set & {"method", *TUNING}
    return (
        plan.replace(ignore=asked.ignore).variant == asked.variant
        and quantized == linear - set(targets.ignore)
        and all((getattr(plan, name) or None) == (getattr(asked, name) or None) for name in given)
    )


@contextmanager
def watching(model: Any, progress: Progress, stock: bool, explain: bool) -> Iterator[None]:
    """Count blocks while `oneshot` runs, and fail if it gave up on GPTQ for any layer.

    `stock` says that llmcompressor's own modifiers run. `explain` puts the library's errors down to the recipe.
    """
    with ExitStack() as stack:
        fallbacks = stack.enter_context(compat.gptq_fallbacks())
        if stock:  # `matched` counts its own progress
            progress.expect(len(blocks := layers.blocks(model)), "blocks")
            for index, block in enumerate(blocks):
                stack.enter_context(block.register_forward_pre_hook(lambda *_, at=index: setattr(progress, "done", at)))
            stack.enter_context(recipes.running_stock_modifiers(model))
        try:
            yield
        except (ValueError, RuntimeError, LookupError, AssertionError, TypeError) as error:
            if not explain or memory.is_exhausted(error):
                raise
            raise LabError(
                f"llmcompressor cannot run this recipe on this model ({first_line(error)}). Correct the recipe."
            ) from error
    if fallbacks:
        raise LabError(
            "GPTQ could not invert some layers' Hessians, and would have rounded them plainly. "
            "Give more calibration text, or raise dampening_frac."
        )


def finished_modifiers(model: Any) -> list[Any]:
    """Return the modifiers of the latest `oneshot` call, if that ran to its end on this model."""
    lifecycle = active_session().lifecycle
    return list(lifecycle.recipe.modifiers) if lifecycle.finalized and lifecycle.state.model is model else []


def was_run_again(model: Any, run: Run) -> bool:
    """Tell whether `oneshot` has been called on this model since the run, which leaves the run's account untrue."""
    same = list(map(id, finished_modifiers(model))) == list(map(id, run.modifiers))
    return active_session().lifecycle.state.model is model and not same
