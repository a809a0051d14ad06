"""The settings of the main job: which model, what text to calibrate on, how to judge it, and where to keep it."""

import os
import re
from pathlib import Path
from typing import Literal

from pydantic import field_validator

from shrinklab.config.base import CommaList, Config, Location, Seeded, Share, setting
from shrinklab.records.evaluation import Limits
from shrinklab.runtime.digests import fingerprint

BUNDLED_TEXT = "bundled"
BUNDLED_TASK = "shrinklab_quiz"
RESERVED_FOLDERS = ("rejected", "results", "prefetched")
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"
# The profiles' own models, whose names the lessons use.
NICKNAMES = {"ibm-granite/granite-3.2-2b-instruct": "granite", "huggingfacetb/smollm2-135m-instruct": "smollm2"}


class LabConfig(Config):
    profile: Literal["workshop", "quick"] = setting("A set of defaults: `workshop` with a GPU, else `quick`.")
    workspace: Path = setting(
        "The folder for models, records, logs and reports.", Path("workspace"), validate_default=True
    )
    output_path: str = setting(
        "The quantized model's name, on disk and in S3. Auto: the stored one of this base and type, or a new one.", ""
    )
    overwrite: bool = setting("Lets a name that holds a model of another base or type be given to this one.", False)

    @field_validator("workspace")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return Path(os.path.expanduser(path)).resolve()

    @field_validator("output_path")
    @classmethod
    def _one_name(cls, name: str) -> str:
        name = name.rstrip("/")
        if not re.fullmatch(NAME, name) or ".." in name:
            raise ValueError("use one name of letters, digits, '.', '_' and '-'; folders in S3 go in s3_prefix")
        if name in RESERVED_FOLDERS:
            raise ValueError("the kit keeps that folder for itself; choose another name")
        return name


class ModelConfig(Config):
    model_id: Location = setting("The base model: a Hub id, a folder, or `s3://bucket/folder`.")
    model_revision: str = setting("The Hub branch, tag or commit.", "main")

    @property
    def short_name(self) -> str:
        """The first word of the model's name: `granite` for ibm-granite/granite-3.2-2b-instruct."""
        word = re.search(r"[a-z0-9]{1,40}", self.model_id.rstrip("/").rsplit("/", 1)[-1].lower())
        return word.group() if word else "model"

    @property
    def base_name(self) -> str:
        """The start of this base's default names: `smollm2-360m-1a2b`, whose last part stands for its whole address."""
        address, revision = location_of(self.model_id), self.model_revision
        if address in NICKNAMES and revision == "main":
            return NICKNAMES[address]
        words = re.sub(r"[^a-z0-9]+", "-", address.rsplit("/", 1)[-1].lower())[:32].strip("-")
        return f"{words or 'model'}-{fingerprint(address, revision)[:4]}"


class CalibrationConfig(Seeded):
    calibration_data: Location = setting("`bundled`, a Hub data set, or a text, JSONL, CSV or Parquet file.")
    calibration_split: str = setting("The split of a Hub data set or folder.", "train")
    num_calibration_samples: int = setting("The most rows to calibrate on.", ge=1, le=16384)
    max_seq_length: int = setting("The most tokens in a calibration row.", ge=16, le=32768)


class EvaluationConfig(Config):
    eval_tasks: CommaList = setting("lm-eval tasks, separated by commas, or `none`.")
    eval_limit: int = setting("The most questions to ask from each task.", ge=1, le=1_000_000)
    num_fewshot: int | None = setting("Worked examples in each prompt. Auto: the task's own.", None, ge=0, le=64)
    heldout_data: Location = setting(
        "The text on which KL divergence and perplexity are measured, in any form that `calibration_data` takes.",
        BUNDLED_TEXT,
    )
    num_heldout_samples: int = setting("The most held-out rows, of up to 512 tokens each.", 32, ge=2, le=4096)

    @property
    def tasks(self) -> list[str]:
        return [] if self.eval_tasks.lower() == "none" else self.eval_tasks.split(",")


class VerdictConfig(Config):
    max_kl: float | None = setting("The most KL divergence from the base, in nats a token. Auto: by type.", None, gt=0)
    min_top1_agreement: Share | None = setting(
        "The least share of positions at which both models rank the same token first. Auto: by type.", None
    )
    max_perplexity_ratio: float | None = setting(
        "The most that perplexity may be, as a multiple of the base's. Auto: by type.", None, gt=0
    )
    max_score_drop: Share | None = setting("The most that a task's score may fall. Auto: by type.", None)

    def over(self, defaults: Limits) -> Limits:
        """Return the limits that were set here, with `defaults` for the rest."""
        return defaults.replace(**self.model_dump(exclude_none=True))


class DataConfig(Config):
    data_dir: Location = setting("A folder or `s3://` folder of data sets, used in place of the Hub's.", "")
    prefetched: Location = setting(
        "The prefetch cache: a folder or `s3://` folder that `shrinklab prefetch` filled.", ""
    )


class StorageConfig(Config):
    s3_prefix: str = setting("The folder in the bucket that holds everything.", "")
    secret_name: str = setting("The S3 connection, by Secret name or display name.", "minio-models")
    hf_token_secret: str = setting("A Secret with the key `HF_TOKEN`, for gated models in pods.", "")

    @field_validator("s3_prefix")
    @classmethod
    def _prefix(cls, prefix: str) -> str:
        return clean_prefix(prefix)


class TuningConfig(Config):
    max_trials: int = setting("The most recipes to try in full.", ge=1, le=1000)
    parallel_trials: int = setting("How many trials Katib runs at once. Optuna runs one.", 1, ge=1, le=100)
    max_tune_minutes: float = setting("No trial starts after this many minutes.", 120, gt=0, le=10_000)
    max_size_ratio: Share | None = setting(
        "The largest model to try, as a share of the base's size. Auto: a tenth above the default recipe's.", None
    )
    search_algorithm: Literal["tpe", "random"] = setting("How the next trial is chosen.", "tpe")
    search_runner: Literal["optuna", "katib"] | None = setting(
        "What runs the trials. Auto: Katib if the cluster has it.", None
    )


def location_of(text: str) -> str:
    """Return the one spelling of a path, an s3:// address or a Hub id."""
    if text.startswith((".", "/", "~")) or os.path.exists(text):
        return os.path.realpath(os.path.expanduser(text))
    return text.rstrip("/") if text.startswith("s3://") else text.rstrip("/").lower()


def clean_prefix(prefix: str) -> str:
    """Return an S3 prefix without stray slashes. Raises ValueError if it is not a safe one."""
    parts = [part for part in prefix.split("/") if part]
    if len(prefix) > 512 or not all(re.fullmatch(NAME, part) and ".." not in part for part in parts):
        raise ValueError("use names of letters, digits, '.', '_' and '-', joined by '/'")
    if kept := [part for part in parts if part in RESERVED_FOLDERS]:
        raise ValueError(f"the kit keeps the folder '{kept[0]}' for itself")
    return "/".join(parts)
