"""The table of quantization schemes. All that the kit knows about a `quantization_type` is in its row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shrinklab.records.evaluation import Limits
from shrinklab.records.model import NumberFormat

CUSTOM = "custom"  # the type of a checkpoint that mixes schemes, or has formats that no row describes
Capability = tuple[int, int]  # a GPU's compute capability: (8, 9) is an L4
Release = tuple[int, int]  # of vLLM: (0, 13)
# How vLLM serves a scheme from each capability onwards, until the next entry. Below the first, it does not.
Support = Mapping[Capability, str]


@dataclass(frozen=True, kw_only=True)
class Feature:
    """Something that a checkpoint needs of vLLM, and the GPUs and releases that have it."""

    name: str
    nvidia: Support  # in the newest vLLM
    nvidia_before: Mapping[Release, Support] = field(default_factory=dict)  # in releases before each of these
    amd: Support

    def nvidia_support(self, vllm: Release | None) -> Support:
        """Return how a release of vLLM, or else the newest, serves this on NVIDIA's GPUs."""
        later = [release for release in self.nvidia_before if vllm and vllm < release]
        return self.nvidia_before[min(later)] if later else self.nvidia

    def served_on(self, capability: Capability, amd: bool = False, vllm: Release | None = None) -> str:
        """Say how a release of vLLM, or else the newest, serves this on a GPU: "yes", "weights only" or "no"."""
        support = self.amd if amd else self.nvidia_support(vllm)
        return next((support[since] for since in sorted(support, reverse=True) if since <= capability), "no")

    def first_release_on(self, capability: Capability) -> Release | None:
        """Return the first vLLM that serves this on an NVIDIA GPU, or None if every release does, or none."""
        if self.served_on(capability, vllm=(0, 0)) != "no":
            return None
        return min((each for each in self.nvidia_before if self.served_on(capability, vllm=each) != "no"), default=None)

    def summary(self) -> str:
        """Say which releases of vLLM serve this, on which of NVIDIA's GPUs."""
        ends: list[Release | None] = [*sorted(self.nvidia_before), None]
        spans = []
        for start, end in zip([None, *ends], ends, strict=False):
            if support := self.nvidia_before[end] if end else self.nvidia:
                releases = [f"from {dotted(start)}" if start else "", f"before {dotted(end)}" if end else ""]
                spans.append(" ".join(filter(None, [" and ".join(filter(None, releases)), _gpus(support)])))
        return f"vLLM serves {self.name} {'; '.join(spans)}."


def dotted(pair: tuple[int, int]) -> str:
    return f"{pair[0]}.{pair[1]}"


def _gpus(support: Support) -> str:
    if (lowest := min(support)) == (0, 0):
        return "on any GPU"
    later = [(dotted(since), how) for since, how in sorted(support.items())[1:]]
    limits = "".join(f", below {at}" if how == "no" else f" (weights only below {at})" for at, how in later)
    return f"on GPUs of capability {dotted(lowest)} or above{limits}"


@dataclass(frozen=True, kw_only=True)
class Scheme(Feature):
    preset: str  # compressed-tensors' name for it
    number_type: str  # "int" or "float"
    bits: int
    activation_bits: int | None = None  # None leaves activations in 16 bits
    strategy: str = "channel"  # what shares a scale: a row, a group within a row, or a square block
    group_sizes: tuple[int, ...] = ()  # the widths that a group or block may have, largest first
    calibrated: bool = False  # whether its activations have stored scales, which need text
    smoothed: bool = False  # whether its activations gain from smoothing
    methods: tuple[str, ...] = ("matched", "gptq", "awq", "rtn")  # the best first
    gptq_observer: str = "minmax"
    limits: Limits  # the verdict's defaults
    colour: str  # in figures

    def weights(self, group_size: int | None = None) -> NumberFormat:
        """Return the format of the weights, by default with the largest group."""
        width, is_block = group_size or max(self.group_sizes, default=0), self.strategy == "block"
        return NumberFormat(
            type=self.number_type,
            num_bits=self.bits,
            strategy=self.strategy,
            group_size=width if "group" in self.strategy else None,
            block_structure=[width, width] if is_block else None,
        )

    def stored_bytes(self, rows: int, columns: int, group_size: int | None, scale_bytes: int) -> int:
        """Return the size of one quantized matrix with its scales."""
        return self.weights(group_size).stored_bytes(rows, columns, scale_bytes)

    def fitting(self, group_sizes: list[int]) -> list[int]:
        """Return this scheme's group sizes that are among those that fit a model, largest first."""
        return [size for size in self.group_sizes if size in group_sizes]


# max_kl lies between the good and the bad checkpoints of three sizes of model. docs/evaluation.md has the measurements.
_EIGHT_BITS = Limits(max_kl=0.08, min_top1_agreement=0.85, max_perplexity_ratio=1.10, max_score_drop=0.05)
_FOUR_BITS = Limits(max_kl=0.22, min_top1_agreement=0.65, max_perplexity_ratio=1.25, max_score_drop=0.10)
_FOUR_BIT_ACTIVATIONS = Limits(max_kl=0.40, min_top1_agreement=0.60, max_perplexity_ratio=1.50, max_score_drop=0.10)
_STOCK = ("gptq", "awq", "rtn")  # `matched` has no grid for these formats
_ROWS = (
    Scheme(
        name="int8",
        preset="W8A8",
        number_type="int",
        bits=8,
        activation_bits=8,
        smoothed=True,
        nvidia={(7, 5): "yes", (10, 0): "no"},
        amd={(0, 0): "yes"},
        limits=_EIGHT_BITS,
        colour="#0072B2",
    ),
    Scheme(
        name="int4",
        preset="W4A16",
        number_type="int",
        bits=4,
        strategy="group",
        group_sizes=(128, 64, 32),
        gptq_observer="mse",
        nvidia={(7, 5): "yes"},
        nvidia_before={(0, 13): {(8, 0): "yes"}},
        amd={(0, 0): "yes"},
        limits=_FOUR_BITS,
        colour="#D55E00",
    ),
    Scheme(
        name="fp8",
        preset="FP8_DYNAMIC",
        number_type="float",
        bits=8,
        activation_bits=8,
        nvidia={(7, 5): "weights only", (8, 9): "yes"},
        nvidia_before={(0, 16): {(8, 0): "weights only", (8, 9): "yes"}},
        amd={(9, 4): "yes", (10, 0): "no", (12, 0): "yes"},
        limits=_EIGHT_BITS,
        colour="#009E73",
    ),
    Scheme(
        name="fp8-block",
        preset="FP8_BLOCK",
        number_type="float",
        bits=8,
        activation_bits=8,
        strategy="block",
        group_sizes=(128,),
        methods=_STOCK,
        nvidia={(7, 5): "weights only", (8, 9): "yes"},
        nvidia_before={(0, 11): {}, (0, 16): {(8, 9): "yes"}},
        amd={(9, 4): "yes", (10, 0): "no", (12, 0): "yes"},
        limits=_EIGHT_BITS,
        colour="#56B4E9",
    ),
    Scheme(
        name="nvfp4",
        preset="NVFP4",
        number_type="float",
        bits=4,
        activation_bits=4,
        strategy="tensor_group",
        group_sizes=(16,),
        calibrated=True,
        methods=_STOCK,
        nvidia={(7, 5): "weights only", (10, 0): "yes"},
        nvidia_before={(0, 10): {}, (0, 16): {(8, 0): "weights only", (10, 0): "yes"}},
        amd={(0, 0): "emulated"},
        limits=_FOUR_BIT_ACTIVATIONS,
        colour="#CC79A7",
    ),
    Scheme(
        name="nvfp4a16",
        preset="NVFP4A16",
        number_type="float",
        bits=4,
        strategy="tensor_group",
        group_sizes=(16,),
        methods=_STOCK,
        nvidia={(7, 5): "yes"},
        nvidia_before={(0, 10): {}, (0, 16): {(8, 0): "yes"}},
        amd={},
        limits=_FOUR_BITS,
        colour="#E69F00",
    ),
    Scheme(
        name="mxfp4",
        preset="MXFP4",
        number_type="float",
        bits=4,
        activation_bits=4,
        strategy="group",
        group_sizes=(32,),
        methods=_STOCK,
        nvidia={(8, 0): "weights only", (10, 0): "yes"},
        nvidia_before={(0, 14): {}, (0, 22): {(8, 0): "weights only"}},
        amd={(0, 0): "emulated", (9, 5): "yes", (10, 0): "emulated"},
        limits=_FOUR_BIT_ACTIVATIONS,
        colour="#882255",
    ),
)
SCHEMES = {scheme.name: scheme for scheme in _ROWS}


def all_group_sizes() -> list[int]:
    """List every group size that some scheme takes, largest first."""
    return sorted({size for scheme in SCHEMES.values() for size in scheme.group_sizes}, reverse=True)
