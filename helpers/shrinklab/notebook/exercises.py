"""The check for each lesson's exercise. It gives hints and never raises, so no later cell depends on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from IPython.display import display

from shrinklab.config.settings import Settings


@dataclass(frozen=True)
class Case:
    arguments: tuple[Any, ...]
    expected: Any
    hint: str


def _timing(start: float, first: float, end: float, tokens: int, error: str | None = None) -> dict[str, Any]:
    return {"start_s": start, "first_token_s": first, "end_s": end, "output_tokens": tokens, "error": error}


_GPU_TAINT = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
CASES = {
    "01": [
        Case((1, 64, 64), 34, "64 weights take 32 bytes, and their one scale takes 2."),
        Case((4, 256, 64), 544, "Each row has columns / group_size scales."),
    ],
    "02": [
        Case(
            ([0.0, 1.0, 2.0, 3.0], 2), [0.0, 1.0, 2.0, 3.0], "Two bits give 4 levels, so the step is (max - min) / 3."
        ),
        Case(
            ([10.0, 10.9, 12.2, 13.0], 2), [10.0, 11.0, 12.0, 13.0], "Subtract the minimum first, and add it back last."
        ),
        Case(([5.0, 5.0], 4), [5.0, 5.0], "When all values are equal the step is zero: return them as they are."),
    ],
    "03": [
        Case(([576, 1536],), 64, "A size must divide every width. 576 is not a multiple of 128."),
        Case(([2048, 8192],), 128, "Try the largest size first."),
        Case(([100],), None, "Return None when nothing fits."),
    ],
    "04": [
        Case(([0.5, 0.5], [0.5, 0.5]), 0.0, "Equal distributions diverge by zero."),
        Case(([0.9, 0.1], [0.5, 0.5]), 0.3680642, "Weight each log(p / q) by p, the base model's probability."),
        Case(([1.0, 0.0], [0.5, 0.5]), math.log(2), "A token with p = 0 adds nothing: skip it."),
    ],
    "05": [
        Case(({"a": "1"}, {}), (["a"], []), "A file that the bucket lacks is sent."),
        Case(({"a": "1", "b": "2"}, {"a": "1", "b": "9"}), (["b"], []), "Compare digests, not only names."),
        Case(({"a": "1"}, {"a": "1", "old": "3"}), ([], ["old"]), "A shard that only the bucket has is stale."),
    ],
    "06": [
        Case(([{"choices": [{"delta": {"content": "Hi"}}]}] * 2,), "HiHi", "Join each choices[0]['delta']['content']."),
        Case(([{"choices": [{"delta": {"role": "assistant"}}]}],), "", "A delta may have no content."),
        Case(([{"choices": [], "usage": {}}],), "", "The last event has usage, and no choices."),
    ],
    "07": [
        Case(([0, 5, 0], [0, 0, 4], 3), (1, 2), "Maximise start[i] + end[j]."),
        Case(([0, 1, 5], [4, 0, 1], 3), (2, 2), "An answer cannot end before it starts."),
        Case(([5, 0, 0], [0, 1, 4], 2), (0, 1), "An answer has at most `longest` tokens."),
    ],
    "08": [
        Case(([_timing(0, 0.1, 1, 10)] * 4, 2, 0.5), 2.0, "Count the good requests, and divide by the seconds."),
        Case(([_timing(5, 5.1, 6, 10), _timing(5, 6, 7, 10)], 1, 0.5), 1.0, "The wait is first_token_s - start_s."),
        Case(([_timing(0, 0.1, 0.1, 1, "cut short")], 1, 0.5), 0.0, "A fast error is not good."),
    ],
    "09": [
        Case(([(1, 5), (2, 3), (3, 4)],), [(1, 5), (2, 3)], "Drop a point if another is no worse in both."),
        Case(([(1, 5), (1, 4)],), [(1, 4)], "At equal size, only the lower divergence stays."),
    ],
    "10": [
        Case(({"key": "nvidia.com/gpu", "operator": "Exists"}, _GPU_TAINT), True, "`Exists` accepts any value."),
        Case(({"key": "spot", "operator": "Exists"}, _GPU_TAINT), False, "The keys must be equal."),
        Case(
            ({"key": "nvidia.com/gpu", "operator": "Equal", "value": "a"}, _GPU_TAINT),
            False,
            "`Equal` compares values.",
        ),
        Case(
            ({"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoExecute"}, _GPU_TAINT),
            False,
            "An effect, if given, must match.",
        ),
    ],
}


def check(lesson: str, answer: Callable[..., Any]) -> bool:
    try:
        hint = _pipeline_hint(answer) if lesson == "11" else _first_hint(CASES[lesson], answer)
    except NotImplementedError:
        hint = "Replace `raise NotImplementedError` with your code, and run the cell again."
    except Exception as error:
        hint = f"Your code raised {type(error).__name__}: {error}"
    message = f"Not yet. {hint}\nA solution is in lab-materials/{lesson}/solution.py." if hint else "Correct."
    display({"text/plain": message}, raw=True)
    return not hint


def _first_hint(cases: list[Case], answer: Callable[..., Any]) -> str:
    for case in cases:
        call = f"{answer.__name__}({', '.join(map(repr, case.arguments))})"
        try:
            got = answer(*case.arguments)
        except (ArithmeticError, LookupError, ValueError) as error:
            return f"{call} raised {type(error).__name__}. {case.hint}"
        if not _close(got, case.expected):
            return f"{call} gave {got!r}, not {case.expected!r}. {case.hint}"
    return ""


def _close(got: Any, expected: Any) -> bool:
    if isinstance(expected, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(expected) and all(map(_close, got, expected))
    if isinstance(expected, float):
        return isinstance(got, int | float) and math.isclose(got, expected, abs_tol=1e-6)
    return bool(got == expected)


def _pipeline_hint(build: Callable[[Settings], Any]) -> str:
    spec = build(Settings.of(profile="workshop")).pipeline_spec
    if "team" not in spec.root.input_definitions.parameters:
        return "The pipeline has no parameter `team`. Pass extra={'team': ...} to definition.build."
    tasks = {name: task for component in spec.components.values() for name, task in component.dag.tasks.items()}
    if "announce" not in tasks:
        return "The pipeline has no step `announce`. Call the component inside your wiring."
    sources = tasks["announce"].inputs.parameters.values()
    if not any(source.task_output_parameter.producer_task == "upload" for source in sources):
        return "Give `announce` the upload step's `.output`, which also makes it wait for the upload."
    if not any(source.component_input_parameter == "team" for source in sources):
        return "Give `announce` the parameter, as `run.team`."
    return (
        ""
        if not tasks["announce"].caching_options.enable_cache
        else "Turn its caching off, or it will announce only once."
    )
