"""The settings for serving a model and for putting a server under load."""

import re
from typing import Literal

from pydantic import ValidationInfo, field_validator

from shrinklab.config.base import CommaList, Config, Location, Seeded, setting
from shrinklab.config.job import BUNDLED_TEXT


class ServingConfig(Config):
    port: int = setting("The loopback port for `serve`; 0 picks a free one.", 8000, ge=0, le=65535)
    min_replicas: int = setting("The fewest pods that the InferenceService may scale to.", 1, ge=0, le=100)
    max_replicas: int = setting("The most pods that the InferenceService may scale to.", 1, ge=1, le=100)
    deployment_mode: Literal["RawDeployment", "Serverless"] = setting("KServe's deployment mode.", "RawDeployment")
    serving_image: str = setting("A vLLM image. Auto: the one in the cluster's template.", "")
    qa_model_id: Location = setting("The question-answering model of lesson 07.")


class EndpointConfig(Config):
    endpoint: str = setting("The URL of a server to load-test. Auto: the kit's own.", "", pattern="^https?://[^@?#]+$")
    endpoint_api: Literal["openai", "tgi", "triton"] = setting("The API that the server speaks.", "openai")
    endpoint_model: str = setting("The server's name for the model. Auto: the first that it lists.", "")


class LoadConfig(Seeded):
    prompts_data: Location = setting(
        "The prompts: `bundled`, a ShareGPT file, or any form that `calibration_data` takes.", BUNDLED_TEXT
    )
    num_prompts: int = setting("The most prompts to draw.", 500, ge=1, le=50_000)
    min_prompt_tokens: int = setting("Prompts with fewer tokens are left out.", 8, ge=1)
    max_prompt_tokens: int = setting("Prompts with more tokens are left out.", ge=1, le=32768)
    output_tokens: int = setting("The length of every answer, in tokens.", ge=2, le=8192)
    users: CommaList = setting("Numbers of concurrent users to test, with commas. Each user waits for their answer.")
    rates: CommaList = setting(
        "Arrival rates to test, in requests a second, with commas, or `none`. Auto: raised until the server saturates.",
        "",
    )
    load_seconds: float = setting("Seconds measured at each level of load. A slow server gets more.", gt=0, le=3600)
    warmup_seconds: float = setting("Seconds of load before the measurement starts.", ge=0, le=600)
    max_ttft_ms: float = setting("The longest time to the first token that counts towards goodput.", 1000, gt=0)
    max_tpot_ms: float = setting("The longest time per output token that counts towards goodput.", 50, gt=0)
    cost_per_hour: float = setting("What the server costs for an hour, in your currency.", 1, ge=0)
    locust_workers: int = setting("How many Locust workers send requests; with 0, the master does.", 0, ge=0, le=64)

    @field_validator("users", "rates")
    @classmethod
    def _levels(cls, text: str, info: ValidationInfo) -> str:
        whole = info.field_name == "users"
        if text != "none" or whole:
            number = r"\d+" if whole else r"\d*\.?\d+"
            if not all(re.fullmatch(number, item) and 0 < float(item) <= 2000 for item in text.split(",")):
                raise ValueError("give numbers above 0 and up to 2000, with commas between them")
        return text
