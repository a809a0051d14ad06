"""A model under evaluation. Each result is cached by the model's content, and it is loaded only if one is missing."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from shrinklab.evaluation import closeness, integers, served
from shrinklab.models import loading
from shrinklab.records.evaluation import Closeness
from shrinklab.runtime import arithmetic, device, kit
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.progress import done
from shrinklab.storage.atomic import read_json, write_json, writing
from shrinklab.storage.workspace import Workspace

QUESTIONS = ("Why is the sea salty?", "What is 17 + 25? Explain briefly.", "Write one sentence about a robot gardener.")
ANSWER_TOKENS = 32


def load(folder: Path) -> Any:
    """Load a model onto the device, rounding as a server does, in the form that evaluates fastest there."""
    if integers.suits(folder):
        return integers.load_model(folder)
    return served.complete(loading.load_for_inference(folder), folder)


class CachedModel:
    """Use it in a `with` block, at the end of which the model is unloaded. `computed` names what was not cached."""

    def __init__(self, label: str, folder: Path, digest: str, tokenizer: Any, workspace: Workspace) -> None:
        self.label, self.folder, self.tokenizer, self.workspace = label, folder, tokenizer, workspace
        self._identity = fingerprint(digest, device.current().type, kit.versions("transformers", "compressed-tensors"))
        self.computed: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.unload()

    @cached_property
    def model(self) -> Any:
        return load(self.folder)

    def unload(self) -> None:
        if vars(self).pop("model", None) is not None:
            device.release_memory()

    def cache_path(self, suffix: str, *key: Any) -> Path:
        return self.workspace.folder("cache") / f"{fingerprint(self._identity, *key)}.{suffix}"

    def _cached(self, what: str, path: Path, write: Callable[[Path], object]) -> Path:
        if path.exists():
            done(f"{self.label}, {what}: reused")
        else:
            with self.workspace.step(f"{self.label}, {what}"), writing(path) as partial, arithmetic.fast_linears():
                write(partial)
            self.computed.append(what)
        return path

    def cached_json(self, what: str, path: Path, compute: Callable[[], Any]) -> Any:
        return read_json(self._cached(what, path, lambda partial: write_json(partial, compute())))

    def reference(self, rows: list[list[int]]) -> Path:
        """Store this model's outputs on the rows, for another model's `closeness`."""
        path = self.cache_path("safetensors", rows)
        return self._cached("held-out text", path, lambda partial: closeness.save_reference(self.model, rows, partial))

    def closeness(self, rows: list[list[int]], reference: Path) -> Closeness:
        def measure() -> Any:
            return closeness.measure(self.model, rows, reference).model_dump()

        return Closeness(**self.cached_json("held-out text", self.cache_path("json", reference.name), measure))

    def answers(self) -> list[str]:
        """Return the start of the model's greedy answer to each of QUESTIONS."""
        return self.cached_json("sample answers", self.cache_path("json", QUESTIONS, ANSWER_TOKENS), self._answer)

    def _answer(self) -> list[str]:
        prompts = [loading.as_prompt(self.tokenizer, question) for question in QUESTIONS]
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        batch = self.tokenizer(
            prompts, return_tensors="pt", padding=True, padding_side="left", add_special_tokens=False
        )
        inputs = {name: batch[name].to(self.model.device) for name in ("input_ids", "attention_mask")}
        output = self.model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        return self.tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
