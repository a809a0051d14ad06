"""What a run will really do: the recipe settings, with every `auto` worked out for one model."""

from dataclasses import asdict, dataclass

from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record

# Blocks of the form: norm, q/k/v, attention, o; norm, gate/up, down. Smoothing and `matched` rely on it.
LLAMA_LIKE = ("llama", "granite", "mistral", "qwen2", "qwen3")
MATCHED_DAMPENING = 0.05
CALIBRATION = ("calibration_data", "calibration_split", "num_calibration_samples", "max_seq_length", "seed")


@dataclass(frozen=True)
class Plan:
    """A value of None means that the setting has no effect on this type and method."""

    quantization_type: str
    method: str
    effort: str | None
    group_size: int | None
    dampening_frac: float | None
    observer: str
    smoothing_strength: float | None
    note: str = ""

    @property
    def needs_text(self) -> bool:
        return self.method != "rtn" or bool(self.smoothing_strength) or self.observer == "imatrix_mse"

    def record(self) -> Record:
        return asdict(self)


def make_plan(settings: Settings, base: Record) -> Plan:
    scheme, method, note = settings.quantization_type, settings.method, ""
    strength = settings.smoothing_strength if scheme == "int8" and method != "awq" else None
    if base["dtype"] not in ("BF16", "F16", "F32"):
        raise LabError(f"{base['model_id']} stores {base['dtype']} weights. Choose a model in 16 or 32 bit floats.")
    if base["model_type"] not in LLAMA_LIKE:
        if method == "awq" or strength:
            raise LabError(
                f"AWQ and smoothing need a Llama, Granite, Mistral or Qwen layout, and this is {base['model_type']}. "
                "Use method gptq or rtn, with smoothing_strength unset."
            )
        if method in ("matched", "gptq"):
            method, note = "gptq", f"The {base['model_type']} layout gets stock GPTQ, with no smoothing."
    elif scheme == "int8" and method == "gptq" and strength is None:
        strength = 0.7
    observers = {"matched": "imatrix_mse", "gptq": "mse" if scheme == "int4" else "minmax"}
    dampening = {"matched": MATCHED_DAMPENING, "gptq": 0.1}.get(method)
    return Plan(
        quantization_type=scheme,
        method=method,
        effort=settings.effort if method == "matched" else None,
        group_size=_group_size(settings.group_size, base["group_sizes"]) if scheme == "int4" else None,
        dampening_frac=dampening and (settings.dampening_frac or dampening),
        observer=settings.observer or observers.get(method, "minmax"),
        smoothing_strength=strength,
        note=note,
    )


def _group_size(asked: int | None, fitting: list[int]) -> int:
    if not fitting:
        raise LabError("No int4 group size (128, 64, 32) divides every layer of this model. Use int8 or fp8.")
    if asked and asked not in fitting:
        raise LabError(f"group_size {asked} does not divide every layer of this model. These do: {fitting}.")
    return asked or fitting[0]
