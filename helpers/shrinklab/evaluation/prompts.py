"""The prompts of an lm-eval task: its few-shot examples, and whether they fit the model's context."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from shrinklab.errors import LabError
from shrinklab.records import JsonObject

ANSWER_TOKENS = 256  # lm-eval's default
SEED = 1234  # lm-eval's default, for drawing examples


def prepare(member: Any, num_fewshot: int | None, limit: int) -> int:
    """Build a task's requests, with examples that never hold the question. Returns how many examples each has."""
    own = member.config.num_fewshot
    shots = own or 0 if num_fewshot is None or own == 0 else num_fewshot  # a task's own 0 is binding in lm-eval
    member.set_config("num_fewshot", shots)
    if shots:
        _OtherQuestions(member, shots).install()
    member.set_fewshot_seed(SEED)
    member.build_all_requests(limit=limit)
    return shots


class _OtherQuestions:
    """A sampler that replaces any example of lm-eval's which holds the question being asked.

    lm-eval leaves the question out only if the task names one split for both, and only where the rows are equal.
    """

    def __init__(self, member: Any, shots: int) -> None:
        self._member = member
        self._sampler: Any = getattr(member, "sampler", None)
        self._pool = list(self._sampler.fewshot_docs()) if self._sampler else []
        self._asked: JsonObject = {}
        stems = [member.doc_to_text(doc) for doc in islice(member.task_docs, 8)]
        # Some tasks, such as WinoGrande and BLiMP, have all of a question in its choices.
        self._by_choices = not isinstance(stems[0], str) or (len(stems) > 1 and len(set(stems)) == 1)
        if shots > len(self._pool):
            raise self._too_many(shots, len(self._pool))

    def install(self) -> None:
        build = self._member.fewshot_context

        def fewshot_context(doc: JsonObject, *args: Any, **kwargs: Any) -> Any:
            self._asked = doc
            return build(doc, *args, **kwargs)

        self._member.sampler, self._member.fewshot_context = self, fewshot_context

    def set_rnd(self, seed: int | None) -> None:
        self._sampler.set_rnd(seed)

    def sample(self, n: int, eval_doc: JsonObject | None = None) -> list[JsonObject]:
        question, template = self._question(self._asked), self._member.fewshot_cfg.doc_to_text

        def differs(doc: JsonObject) -> bool:
            return doc != self._asked and self._question(doc, template) != question

        # With eval_doc, lm-eval draws one more than n, and fails if the pool has no more.
        spare = eval_doc is not None and sum(1 for _ in islice((d for d in self._pool if d != eval_doc), n + 1)) > n
        drawn = [doc for doc in self._sampler.sample(n=n, eval_doc=eval_doc if spare else None) if differs(doc)]
        drawn += list(islice((doc for doc in self._pool if doc not in drawn and differs(doc)), n - len(drawn)))
        if len(drawn) < n:
            raise self._too_many(n, len(drawn))
        return drawn

    def _question(self, doc: JsonObject, template: Any = None) -> list[str]:
        member = self._member
        text = member.doc_to_text(doc, template)
        if self._by_choices:
            text = [member.config.doc_to_choice and sorted(member.doc_to_choice(doc)), member.doc_to_target(doc)]
        return str(text).casefold().split()

    def _too_many(self, shots: int, most: int) -> LabError:
        name, asked = self._member.task_name, self._member.task_docs[0]
        most = min(most, sum(doc != asked for doc in self._pool))
        return LabError(
            f"num_fewshot is {shots}, and {name} has only {most} examples besides the question being asked. "
            f"Set num_fewshot to {most} or less."
        )


def questions(member: Any) -> Iterator[str]:
    """Give each question that is asked as the data has it: the longest field of its row that the prompt shows."""
    for request in {request.doc_id: request for request in member.instances}.values():
        shown = [value for value in request.doc.values() if isinstance(value, str) and value in request.args[0]]
        yield max(shown, key=len, default="")


def require_fit(member: Any, tokenizer: Any, context: int) -> None:
    """Refuse a task with a prompt and answer longer than the context. lm-eval would cut off the prompt's start."""
    longest = max((_length(request, tokenizer) for request in member.instances), default=0)
    if longest > context:
        shots = member.config.num_fewshot
        raise LabError(
            f"A question of {member.task_name} takes {longest:,} tokens with its answer"
            f"{f' and {shots} examples' if shots else ''}, and the model's context is {context:,} "
            f"(max_position_embeddings in its config.json). {'Lower num_fewshot, or choose' if shots else 'Choose'} "
            "eval_tasks with shorter questions."
        )


def _length(request: Any, tokenizer: Any) -> int:
    from lm_eval.models.utils import normalize_gen_kwargs

    if request.request_type == "generate_until":
        prompt, arguments = request.args[:2]
        answer = normalize_gen_kwargs(arguments, ANSWER_TOKENS)["max_gen_toks"]
        return len(tokenizer(prompt, verbose=False).input_ids) + answer
    if request.request_type == "loglikelihood":  # the last token is scored, and not read
        return len(tokenizer("".join(map(str, request.args[:2])), verbose=False).input_ids) - 1
    return 0  # a perplexity task is read in windows
