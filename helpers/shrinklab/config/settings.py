"""All the settings of one run, as an entry point holds them. Only entry points import this module.

Users give flat names. `Settings.of` splits them into small config objects, and a stage gets only those that it needs.
"""

import dataclasses
from pathlib import Path
from typing import Any, Self, get_type_hints

from pydantic.fields import FieldInfo

from shrinklab.config.base import Config, is_unset
from shrinklab.config.cluster import ClusterConfig, PlacementConfig, VolumeConfig
from shrinklab.config.job import (
    BUNDLED_TASK,
    BUNDLED_TEXT,
    CalibrationConfig,
    DataConfig,
    EvaluationConfig,
    LabConfig,
    ModelConfig,
    StorageConfig,
    TuningConfig,
    VerdictConfig,
)
from shrinklab.config.recipe import RecipeConfig
from shrinklab.config.serving import EndpointConfig, LoadConfig, ServingConfig
from shrinklab.errors import LabError, nearest
from shrinklab.runtime.device import has_gpu

PROFILES: dict[str, dict[str, Any]] = {
    "workshop": {
        "model_id": "ibm-granite/granite-3.2-2b-instruct",
        "calibration_data": "neuralmagic/LLM_compression_calibration",
        "num_calibration_samples": 256,
        "max_seq_length": 2048,
        "eval_tasks": "gsm8k",
        "eval_limit": 250,
        "accelerator_count": 1,
        "qa_model_id": "google-bert/bert-large-uncased-whole-word-masking-finetuned-squad",
        "max_prompt_tokens": 1024,
        "output_tokens": 128,
        "users": "1,8,32",
        "load_seconds": 30,
        "warmup_seconds": 5,
        "max_trials": 12,
    },
    "quick": {
        "model_id": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "calibration_data": BUNDLED_TEXT,
        "num_calibration_samples": 32,
        "max_seq_length": 512,
        "eval_tasks": BUNDLED_TASK,
        "eval_limit": 100,
        "accelerator_count": 0,
        "qa_model_id": "distilbert/distilbert-base-cased-distilled-squad",
        "max_prompt_tokens": 48,
        "output_tokens": 48,
        "users": "1,8",
        "load_seconds": 5,
        "warmup_seconds": 1,
        "max_trials": 6,
    },
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Every setting, in groups. One that is left out, blank or `auto` takes its default, or its profile's value."""

    lab: LabConfig
    model: ModelConfig
    recipe: RecipeConfig
    calibration: CalibrationConfig
    evaluation: EvaluationConfig
    verdict: VerdictConfig
    data: DataConfig
    storage: StorageConfig
    placement: PlacementConfig
    volume: VolumeConfig
    cluster: ClusterConfig
    serving: ServingConfig
    endpoint: EndpointConfig
    load: LoadConfig
    tuning: TuningConfig
    given_names: frozenset[str]

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Check flat settings and split them into groups. This reads no variable, and no file but a recipe."""
        for name in values.keys() - GROUP_OF.keys():
            raise LabError(f"There is no setting '{name}'. Did you mean '{nearest(name, GROUP_OF)}'?")
        given = {name: value for name, value in values.items() if not is_unset(value)}
        profile = LabConfig.of({"profile": given.get("profile") or ("workshop" if has_gpu() else "quick")}).profile
        groups: dict[str, Any] = {}
        problems = []
        for group, config in GROUPS.items():
            try:
                groups[group] = config.of({"profile": profile, **PROFILES[profile], **given})
            except LabError as error:
                problems.append(str(error))
        if problems:
            raise LabError(" ".join(dict.fromkeys(problems)))
        name = groups["lab"].output_path or f"{groups['model'].base_name}-{groups['recipe'].variant}"
        return cls(**groups, given_names=frozenset(given)).with_name(name)

    def with_name(self, name: str) -> Self:
        """Return a copy with this `output_path`, which does not count as the user's choice."""
        return dataclasses.replace(self, lab=self.lab.replace(output_path=name))

    def values(self, *groups: str) -> dict[str, Any]:
        """Return the settings of these groups, or of all, by their flat names and ready for JSON."""
        dumps = (getattr(self, group).model_dump(mode="json") for group in groups or GROUPS)
        return {name: value for dump in dumps for name, value in dump.items()}

    def given(self) -> dict[str, Any]:
        """Return only the settings that the user chose, as `values` does."""
        return {name: value for name, value in self.values().items() if name in self.given_names}

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these flat settings changed. None puts a default back."""
        return self.of(**{"profile": self.lab.profile, "workspace": self.workspace, **self.given(), **changes})

    @property
    def workspace(self) -> Path:
        return self.lab.workspace

    @property
    def output_path(self) -> str:
        return self.lab.output_path

    @property
    def overwrite(self) -> bool:
        return self.lab.overwrite


GROUPS: dict[str, type[Config]] = {
    name: config for name, config in get_type_hints(Settings).items() if name != "given_names"
}
# A setting that several groups share, as `seed` is, is listed under the first of them.
GROUP_OF = {name: group for group, config in reversed(GROUPS.items()) for name in config.model_fields}


def names_in(*groups: str) -> list[str]:
    return [name for group in groups for name in GROUPS[group].model_fields if GROUP_OF[name] == group]


def field_of(name: str) -> FieldInfo:
    """Return a setting's declaration, which holds its description, default and bounds."""
    return GROUPS[GROUP_OF[name]].model_fields[name]


def choices(name: str) -> list[str]:
    """List the words that a setting allows, or none if it is free text or a number."""
    return GROUPS[GROUP_OF[name]].choices(name)
