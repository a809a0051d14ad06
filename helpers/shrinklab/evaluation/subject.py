"""A model under evaluation. Each result is cached by the model's content, and it is loaded only if one is missing."""

import gc
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from shrinklab.core import arithmetic, kit, models
from shrinklab.core.progress import done, step
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record, Workspace, fingerprint, read_json, write_json, writing
from shrinklab.evaluation import closeness, integers, tasks

QUESTIONS = ("Why is the sea salty?", "What is 17 + 25? Explain briefly.", "Write one sentence about a robot gardener.")
ANSWER_TOKENS = 32


def load(folder: Path) -> Any:
    return integers.load_model(folder) if integers.suits(folder) else models.load_model(folder).to(models.device())


class Subject:
    def __init__(self, label: str, folder: Path, digest: str, tokenizer: Any, workspace: Workspace) -> None:
        self.label, self.folder, self.tokenizer, self.workspace = label, folder, tokenizer, workspace
        self._identity = fingerprint(digest, models.device().type, kit.versions("transformers", "compressed-tensors"))
        self.computed: list[str] = []

    @cached_property
    def model(self) -> Any:
        return load(self.folder)

    def unload(self) -> None:
        if vars(self).pop("model", None) is not None:
            gc.collect()
            torch.cuda.empty_cache()
            models.release_memory()

    def _path(self, suffix: str, *key: Any) -> Path:
        return self.workspace.folder("cache") / f"{fingerprint(self._identity, *key)}.{suffix}"

    def _cached(self, what: str, path: Path, write: Callable[[Path], object]) -> Path:
        if path.exists():
            done(f"{self.label}, {what}: reused")
        else:
            with step(f"{self.label}, {what}", self.workspace), writing(path) as partial:
                write(partial)
            self.computed.append(what)
        return path

    def _cached_json(self, what: str, path: Path, compute: Callable[[], Any]) -> Any:
        return read_json(self._cached(what, path, lambda partial: write_json(partial, self._fast(compute))))

    def _fast(self, compute: Callable[[], Any]) -> Any:
        with arithmetic.fast_linears():
            return compute()

    def reference(self, rows: list[list[int]]) -> Path:
        def write(partial: Path) -> None:
            self._fast(lambda: closeness.save_reference(self.model, rows, partial))

        return self._cached("held-out text", self._path("safetensors", rows), write)

    def closeness(self, rows: list[list[int]], reference: Path) -> Record:
        path = self._path("json", reference.name)
        return self._cached_json("held-out text", path, lambda: closeness.measure(self.model, rows, reference))

    def answers(self) -> list[str]:
        return self._cached_json("sample answers", self._path("json", QUESTIONS, ANSWER_TOKENS), self._answer)

    def _answer(self) -> list[str]:
        prompts = [models.as_prompt(self.tokenizer, question) for question in QUESTIONS]
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        batch = self.tokenizer(
            prompts, return_tensors="pt", padding=True, padding_side="left", add_special_tokens=False
        )
        inputs = {name: batch[name].to(self.model.device) for name in ("input_ids", "attention_mask")}
        output = self.model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        return self.tokenizer.batch_decode(output[:, batch.input_ids.shape[1] :], skip_special_tokens=True)

    def scores(self, loaded: dict[str, tasks.Loaded], settings: Settings) -> dict[str, Record]:
        from shrinklab.evaluation import scorer

        paths = {
            name: self._path("json", task.identity, scorer.engine(), kit.versions("lm-eval"))
            for name, task in loaded.items()
        }
        missing = [name for name, path in paths.items() if not path.exists()]
        from_vllm: dict[str, Record] = {}
        if missing and scorer.engine() == "vllm":
            self.unload()
            with step(f"{self.label}, vLLM", self.workspace):
                from_vllm = scorer.score_with_vllm(self.folder, Path(self.tokenizer.name_or_path), missing, settings)

        def score(name: str) -> Record:
            def compute() -> Record:
                return from_vllm.get(name) or tasks.score(
                    scorer.SharedPrefixLM(self.model, self.tokenizer), loaded[name], settings
                )

            return self._cached_json(name, paths[name], compute)

        return {name: score(name) for name in loaded}
