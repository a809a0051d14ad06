"""The table of quantization schemes. All that the kit knows about a `quantization_type` is in its row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from shrinklab.records.evaluation import Limits

Capability = tuple[int, int]  # a GPU's compute capability: (8, 9) is an L4
Release = tuple[int, int]  # of vLLM: (0, 13)
# How vLLM serves a scheme from each capability onwards, until the next entry. Below the first, it does not.
Support = Mapping[Capability, str]


@dataclass(frozen=True, kw_only=True)
class Scheme:
    name: str
    preset: str  # compressed-tensors' name for it
    number_type: str  # "int" or "float"
    bits: int
    activation_bits: int | None = None  # None leaves activations in 16 bits
    group_sizes: tuple[int, ...] = ()  # weights to a scale, largest first; none means one scale for each row
    smoothed: bool = False  # whether its activations gain from smoothing
    gptq_observer: str = "minmax"
    nvidia: Support  # in the newest vLLM
    nvidia_before: Mapping[Release, Support] = field(default_factory=dict)  # in releases before each of these
    amd: Support
    gguf_type: str | None = None  # None if it cannot be exported
    limits: Limits  # the verdict's defaults
    colour: str  # in figures

    @property
    def strategy(self) -> str:
        return "group" if self.group_sizes else "channel"

    def stored_bytes(self, rows: int, columns: int, group_size: int | None, scale_bytes: int) -> int:
        """Return the size of one quantized matrix with its scales."""
        scales = rows * columns // group_size if self.group_sizes and group_size else rows
        return rows * columns * self.bits // 8 + scales * scale_bytes

    def fitting(self, group_sizes: list[int]) -> list[int]:
        """Return this scheme's group sizes that are among those that fit a model, largest first."""
        return [size for size in self.group_sizes if size in group_sizes]

    def nvidia_support(self, vllm: Release | None) -> Support:
        """Return how a release of vLLM, or else the newest, serves this scheme on NVIDIA's GPUs."""
        later = [release for release in self.nvidia_before if vllm and vllm < release]
        return self.nvidia_before[min(later)] if later else self.nvidia

    def served_on(self, capability: Capability, amd: bool = False, vllm: Release | None = None) -> str:
        """Say how a release of vLLM, or else the newest, serves this scheme on a GPU: "yes", "weights only" or "no"."""
        support = self.amd if amd else self.nvidia_support(vllm)
        return next((support[since] for since in sorted(support, reverse=True) if since <= capability), "no")

    def first_release_on(self, capability: Capability) -> Release | None:
        """Return the first vLLM that serves this scheme on an NVIDIA GPU, or None if every release does, or none."""
        if self.served_on(capability, vllm=(0, 0)) != "no":
            return None
        return min((each for each in self.nvidia_before if self.served_on(capability, vllm=each) != "no"), default=None)


# Wide enough for a sound checkpoint of a 135M model, which suffers most. docs/benchmarks.md has the measurements.
_EIGHT_BITS = Limits(max_kl=0.08, min_top1_agreement=0.85, max_perplexity_ratio=1.10, max_score_drop=0.05)
_FOUR_BITS = Limits(max_kl=0.40, min_top1_agreement=0.65, max_perplexity_ratio=1.50, max_score_drop=0.10)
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
        gguf_type="Q8_0",
        limits=_EIGHT_BITS,
        colour="#0072B2",
    ),
    Scheme(
        name="int4",
        preset="W4A16",
        number_type="int",
        bits=4,
        group_sizes=(128, 64, 32),
        gptq_observer="mse",
        nvidia={(7, 5): "yes"},
        nvidia_before={(0, 13): {(8, 0): "yes"}},
        amd={(0, 0): "yes"},
        gguf_type="Q4_0",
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
        gguf_type="F16",
        limits=_EIGHT_BITS,
        colour="#009E73",
    ),
)
SCHEMES = {scheme.name: scheme for scheme in _ROWS}


def all_group_sizes() -> list[int]:
    """List every group size that some scheme takes, largest first."""
    return sorted({size for scheme in SCHEMES.values() for size in scheme.group_sizes}, reverse=True)
