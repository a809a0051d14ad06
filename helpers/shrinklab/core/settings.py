"""The one settings model behind notebooks, commands and the pipeline."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from shrinklab.core import placement
from shrinklab.core.errors import LabError, nearest

BUNDLED_TEXT = "bundled"
BUNDLED_TASK = "shrinklab_quiz"
RESERVED_FOLDERS = ("rejected", "results", "prefetched")
DATA = ("data_dir", "calibration_data", "heldout_data", "prompts_data")
NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}"

Scheme = Literal["int8", "int4", "fp8"]
Method = Literal["matched", "gptq", "awq", "rtn"]
Observer = Literal["minmax", "mse", "imatrix_mse"]
Share = Annotated[float, Field(ge=0, le=1)]

PROFILES: dict[str, dict[str, Any]] = {
    "workshop": {
        "model_id": "ibm-granite/granite-3.2-2b-instruct",
        "calibration_data": "neuralmagic/LLM_compression_calibration",
        "num_calibration_samples": 256,
        "max_seq_length": 2048,
        "eval_tasks": "gsm8k",
        "eval_limit": 250,
        "num_fewshot": 5,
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


def setting(group: str, description: str, default: Any = ..., **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **limits)


class Settings(BaseModel):
    """Every setting. One left out, blank or `auto` takes its profile's value, or is worked out from the model."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    profile: Literal["workshop", "quick"] = setting("lab", "A set of defaults: `workshop` with a GPU, else `quick`.")
    workspace: Path = setting("lab", "The folder for models, records, logs and reports.", Path("workspace"))
    data_dir: str = setting("data", "A folder or `s3://` folder of data sets, used in place of the Hub's.", "")

    model_id: str = setting("model", "A Hub id, a folder, or `s3://bucket/folder`.")
    model_revision: str = setting("model", "The Hub branch, tag or commit.", "main")
    output_path: str = setting("model", "The result's name, on disk and in S3. Auto: from model and type.", "")
    quantization_type: Scheme = setting("model", "`int8` is W8A8, `int4` is W4A16, `fp8` is dynamic W8A8.", "int8")

    method: Method = setting("recipe", "How weights are chosen. `rtn` is plain rounding.", "matched")
    effort: Literal["normal", "high"] = setting("recipe", "`high` gives `matched` more text and more passes.", "normal")
    group_size: int | None = setting("recipe", "int4 weights to a scale. Auto: largest of 128, 64, 32 to fit.", None)
    dampening_frac: float | None = setting("recipe", "Added to the Hessian's diagonal.", None, gt=0, le=1)
    observer: Observer | None = setting("recipe", "How the weights' scales are searched.", None)
    smoothing_strength: Share | None = setting("recipe", "SmoothQuant's alpha for int8; 0 is no smoothing.", None)
    seed: int = setting("recipe", "Seeds the choice of rows, prompts and trials.", 0, ge=0, lt=2**31)

    calibration_data: str = setting("calibration", "`bundled`, a Hub data set, or a text, JSONL, CSV or Parquet file.")
    calibration_split: str = setting("calibration", "The split of a Hub data set or folder.", "train")
    num_calibration_samples: int = setting("calibration", "The most rows to calibrate on.", ge=1, le=16384)
    max_seq_length: int = setting("calibration", "The most tokens in a row.", ge=16, le=32768)

    eval_tasks: str = setting("evaluation", "lm-eval tasks, separated by commas, or `none`.")
    eval_limit: int = setting("evaluation", "The most questions in a task.", ge=1, le=1_000_000)
    num_fewshot: int | None = setting("evaluation", "Worked examples in a prompt. Auto: the task's.", None, ge=0, le=64)
    heldout_data: str = setting("evaluation", "The text for closeness, in any calibration form.", BUNDLED_TEXT)
    num_heldout_samples: int = setting("evaluation", "The most held-out rows, of up to 512 tokens.", 32, ge=2, le=4096)

    max_kl: float | None = setting("verdict", "The most KL divergence a token. Auto: by type.", None, gt=0)
    min_top1_agreement: Share | None = setting("verdict", "The least top-token agreement. Auto: by type.", None)
    max_perplexity_ratio: float | None = setting("verdict", "The most perplexity over base. Auto: by type.", None, gt=0)
    max_score_drop: Share | None = setting("verdict", "The most that a task's score may fall. Auto: by type.", None)

    s3_prefix: str = setting("storage", "The folder in the bucket that holds everything.", "")
    secret_name: str = setting("storage", "The S3 connection, by Secret name or display name.", "minio-models")
    hf_token_secret: str = setting("storage", "A Secret with the key `HF_TOKEN`, for gated models in pods.", "")

    accelerator_type: str = setting(
        "placement", "The resource to ask for.", "nvidia.com/gpu", pattern=placement.RESOURCE
    )
    accelerator_count: int = setting("placement", "How many of it; 0 runs on the CPU.", ge=0, le=16)
    node_selector: str = setting("placement", "Node labels, as `key=value,key=value`.", "")
    tolerations: str = setting("placement", "Taints to accept, as `key=value:Effect` or `key`, with commas.", "")
    spot: Literal["never", "prefer", "require"] = setting("placement", "Whether to run on spot nodes.", "never")
    spot_label: str = setting("placement", "The label, and taint, of spot nodes.", placement.GKE_SPOT)

    pvc_size: str = setting("volume", "The size of the pipeline's volume.", "30Gi", pattern=r"^[1-9]\d*[MGT]i?$")
    storage_class: str = setting("volume", "Its storage class.", "standard", pattern=r"^[a-z0-9][a-z0-9.-]*$")
    access_mode: Literal["ReadWriteMany", "ReadWriteOnce"] = setting("volume", "Its access mode.", "ReadWriteMany")

    namespace: str = setting("cluster", "The project. Auto: the workbench's.", "", pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")
    pipeline_url: str = setting("cluster", "The pipeline server. Auto: the project's route.", "", pattern="^https?://")
    image: str = setting("cluster", "An image made from the kit's Containerfile, so that pods install nothing.", "")
    pip_index_url: str = setting(
        "cluster", "The pods' package index, with no password.", "", pattern="^https?://[^@]+$"
    )
    openshift_ai: Literal["2.19", "2.20+"] = setting("cluster", "`2.19` bakes Secret and placement in.", "2.20+")

    port: int = setting("serving", "The loopback port for `serve`; 0 picks a free one.", 8000, ge=0, le=65535)

    min_replicas: int = setting("serving", "The fewest pods of an InferenceService.", 1, ge=0, le=100)
    max_replicas: int = setting("serving", "The most.", 1, ge=1, le=100)
    deployment_mode: Literal["RawDeployment", "Serverless"] = setting("serving", "KServe's mode.", "RawDeployment")
    serving_image: str = setting("serving", "A vLLM image. Auto: the one in the cluster's template.", "")
    qa_model_id: str = setting("serving", "The question-answering model of lesson 07.")

    endpoint: str = setting("load", "A server to test. Auto: the kit's own.", "", pattern="^https?://[^@]+$")
    endpoint_api: Literal["openai", "tgi", "triton"] = setting("load", "The API that it speaks.", "openai")
    endpoint_model: str = setting("load", "Its name for the model. Auto: the first that it lists.", "")
    prompts_data: str = setting("load", "`bundled`, or a ShareGPT, text or other calibration-style file.", BUNDLED_TEXT)
    num_prompts: int = setting("load", "The most prompts to draw.", 500, ge=1, le=50_000)
    min_prompt_tokens: int = setting("load", "Shorter prompts are left out.", 8, ge=1)
    max_prompt_tokens: int = setting("load", "Longer prompts are left out.", ge=1, le=32768)
    output_tokens: int = setting("load", "The length of every answer.", ge=2, le=8192)
    users: str = setting("load", "Numbers of users who each wait for their answer, with commas.")
    rates: str = setting("load", "Requests a second, with commas, or `none`. Auto: swept to saturation.", "")
    load_seconds: float = setting("load", "The measured time at each level. A slow server gets more.", gt=0, le=3600)
    warmup_seconds: float = setting("load", "The time before that, which is dropped.", ge=0, le=600)
    max_ttft_ms: float = setting("load", "Goodput's limit on the time to the first token.", 1000, gt=0)
    max_tpot_ms: float = setting("load", "Goodput's limit on the time per output token.", 50, gt=0)
    cost_per_hour: float = setting("load", "What the server costs, in your currency.", 1, ge=0)
    locust_workers: int = setting("load", "Locust workers; 0 sends from the master.", 0, ge=0, le=64)

    max_trials: int = setting("tuning", "The most trials.", ge=1, le=1000)
    parallel_trials: int = setting("tuning", "Trials at once under Katib. Optuna runs one.", 1, ge=1, le=100)
    max_tune_minutes: float = setting("tuning", "No trial starts after this long.", 120, gt=0, le=10_000)
    max_size_ratio: Share | None = setting("tuning", "The size budget, over the base's. Auto: the default's.", None)
    search_algorithm: Literal["tpe", "random"] = setting("tuning", "How trials are chosen.", "tpe")
    search_runner: Literal["optuna", "katib"] | None = setting("tuning", "Auto: Katib if the cluster has it.", None)

    prefetched: str = setting("data", "The folder or `s3://` folder that `shrinklab prefetch` filled.", "")

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Drop blanks, and forgive the case of a choice."""
        values = {}
        for name, value in given.items():
            if isinstance(value, str):
                value = next((word for word in choices(name) if word.lower() == value.strip().lower()), value.strip())
            if isinstance(value, bool) and name in cls.model_fields:
                raise ValueError(f"{name} cannot be {value}. If it is a word, put it in quotes")
            if name not in cls.model_fields or value not in (None, "", "auto"):
                values[name] = value
        return values

    @field_validator("workspace")
    @classmethod
    def _absolute(cls, path: Path) -> Path:
        return Path(os.path.expanduser(path)).resolve()

    @field_validator("node_selector", "spot_label")
    @classmethod
    def _labels(cls, text: str) -> str:
        placement.parse_labels(text)
        return text

    @field_validator("tolerations")
    @classmethod
    def _taints(cls, text: str) -> str:
        placement.parse_tolerations(text)
        return text

    @field_validator("model_id", "qa_model_id", "prefetched", *DATA, mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("eval_tasks", "users", "rates", mode="before")
    @classmethod
    def _list(cls, value: Any) -> str:
        names = value if isinstance(value, list | tuple) else re.split(r"[,;\s]+", str(value))
        return ",".join(dict.fromkeys(str(name) for name in names if name)) or "none"

    @field_validator("users", "rates")
    @classmethod
    def _levels(cls, text: str, info: ValidationInfo) -> str:
        whole = info.field_name == "users"
        if text != "none" or whole:
            number = r"\d+" if whole else r"\d*\.?\d+"
            if not all(re.fullmatch(number, item) and 0 < float(item) <= 2000 for item in text.split(",")):
                raise ValueError("give numbers above 0 and up to 2000, with commas between them")
        return text

    @field_validator("group_size")
    @classmethod
    def _servable_group(cls, size: int | None) -> int | None:
        if size not in (None, 32, 64, 128):
            raise ValueError("vLLM's int4 kernels read groups of 32, 64 or 128")
        return size

    @field_validator("output_path")
    @classmethod
    def _one_name(cls, name: str) -> str:
        name = name.rstrip("/")
        if not re.fullmatch(NAME, name) or ".." in name:
            raise ValueError("use one name of letters, digits, '.', '_' and '-'; folders in S3 go in s3_prefix")
        if name in RESERVED_FOLDERS:
            raise ValueError("the kit keeps that folder for itself; choose another name")
        return name

    @field_validator("s3_prefix")
    @classmethod
    def _prefix(cls, prefix: str) -> str:
        return clean_prefix(prefix)

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Settings from the given values and their profile. `model_fields_set` tells which were given."""
        for name in given.keys() - cls.model_fields.keys():
            raise LabError(f"There is no setting '{name}'. Did you mean '{nearest(name, cls.model_fields)}'?")
        try:
            given = cls._tidy(given)  # type: ignore[operator]
            profile = given.get("profile") or ("workshop" if has_gpu() else "quick")
            defaults = PROFILES.get(str(profile), PROFILES["quick"])
            checked = cls(**{"profile": profile, "workspace": "workspace", **defaults, **given})
        except ValidationError as error:
            raise LabError(" ".join(map(_explain, error.errors()))) from None
        except ValueError as error:
            raise LabError(f"{error}.") from None
        name = checked.output_path or f"{checked.family}-{checked.quantization_type}"
        return cls.model_construct(set(given), **{**dict(checked), "output_path": name})

    def given(self) -> dict[str, Any]:
        """The values that were chosen rather than defaulted, ready for JSON."""
        return self.model_dump(mode="json", exclude_unset=True)

    def replace(self, **changes: Any) -> Self:
        return self.of(**{"profile": self.profile, "workspace": self.workspace, **self.given(), **changes})

    @property
    def family(self) -> str:
        """`granite` for ibm-granite/granite-3.2-2b-instruct."""
        word = re.search(r"[a-z0-9]{1,40}", self.model_id.rstrip("/").rsplit("/", 1)[-1].lower())
        return word.group() if word else "model"

    @property
    def tasks(self) -> list[str]:
        return [] if self.eval_tasks.lower() == "none" else self.eval_tasks.split(",")


def names_in(*groups: str) -> list[str]:
    extras: dict[str, Any] = {name: field.json_schema_extra for name, field in Settings.model_fields.items()}
    return [name for name, extra in extras.items() if extra["group"] in groups]


def choices(name: str) -> list[str]:
    """The words that a setting allows; none if it is free."""
    field = Settings.model_fields.get(name)
    options = get_args(field.annotation) if field else ()
    return [word for option in options for word in get_args(option) or [option] if isinstance(word, str)]


def clean_prefix(prefix: str) -> str:
    parts = [part for part in prefix.split("/") if part]
    if len(prefix) > 512 or not all(re.fullmatch(NAME, part) and ".." not in part for part in parts):
        raise ValueError("use names of letters, digits, '.', '_' and '-', joined by '/'")
    if kept := [part for part in parts if part in RESERVED_FOLDERS]:
        raise ValueError(f"the kit keeps the folder '{kept[0]}' for itself")
    return "/".join(parts)


def has_gpu() -> bool:
    """Whether torch can use a GPU. Most machines have no driver, and are spared the import."""
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")):
        return False
    import torch

    return torch.cuda.is_available()


def _explain(problem: Any) -> str:
    name, value = problem["loc"][0], problem["input"]
    value = re.sub(r"//.*@", "//...@", value) if isinstance(value, str) else value  # a password in an address
    if words := choices(name):
        return f"{name} cannot be {value!r}. Did you mean '{nearest(value, words)}'? It takes {', '.join(words)}."
    return f"{name} cannot be {value!r}: {problem['msg'].removeprefix('Value error, ').replace('Input', 'it')}."
