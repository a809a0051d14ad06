"""The model that lm-eval asks through a vLLM server, for tasks whose answers are generated."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from lm_eval.api.model import LM
from lm_eval.models import utils

from shrinklab.errors import LabError
from shrinklab.evaluation.prompts import ANSWER_TOKENS
from shrinklab.records import JsonObject
from shrinklab.runtime import progress
from shrinklab.serving.server import Server
from shrinklab.serving.vllm_options import CONTEXT

REQUESTS_AT_ONCE = 64
SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # one name in lm-eval and in vLLM
SEED = 1234
MOST_STOPS = 4  # vLLM 0.36 refuses more. The answer is cut at the others when it arrives


class ServedLM(LM):
    """Sends vLLM the tokens that lm-eval's transformers model would read, and cuts the answers as that does.

    `start(context)` gives a server with room for that many tokens a request. It is called when the first questions
    show how long they are. Use this in a `with` block, at the end of which the server is stopped.
    """

    def __init__(self, start: Callable[[int], Server], tokenizer: Any, max_length: int) -> None:
        super().__init__()
        self._start, self._tokenizer, self._max_length = start, tokenizer, max_length
        self._server: Server | None = None
        self._context = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def _stop(self) -> None:
        if self._server:
            self._server.stop()
        self._server = None

    def _server_for(self, tokens: int) -> Server:
        """Return a server with room for this many tokens, and some to spare for the next task."""
        if not self._server or tokens > self._context:
            self._stop()
            self._context = min(self._max_length, max(CONTEXT, tokens))
            self._server = self._start(self._context)
        return self._server

    def generate_until(self, requests: list[Any]) -> list[str]:
        bodies = [self._body(*request.args) for request in requests]
        server = self._server_for(max(len(body["prompt"]) + body["max_tokens"] for body in bodies))
        shown = progress.current()
        shown.expect(len(bodies), "questions")

        def answer(body: JsonObject) -> str:
            text = server.complete(body | {"model": server.model, "stop": body["stop"][:MOST_STOPS]})["choices"][0][
                "text"
            ]
            shown.advance()
            return utils.postprocess_generated_text(text, body["stop"], None)

        pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        try:
            return list(pool.map(answer, bodies))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # an error or an interrupt does not wait for the rest

    def _body(self, context: str, arguments: JsonObject) -> JsonObject:
        """Turn one of lm-eval's requests into a request for a completion."""
        arguments = utils.normalize_gen_kwargs(arguments, ANSWER_TOKENS)
        stop = utils.handle_stop_sequences(arguments.pop("until"), eos=self._tokenizer.eos_token)
        length = arguments.pop("max_gen_toks")
        if unknown := sorted(set(arguments) - {*SAMPLING, "do_sample"}):
            raise LabError(f"A task sets {unknown[0]}, which only transformers takes.")
        has_bos = utils.has_bos_prefix(context, self._tokenizer.bos_token)
        tokens = self._tokenizer(context, add_special_tokens=not has_bos).input_ids
        sampling = {name: arguments[name] for name in SAMPLING if name in arguments}
        body = {"prompt": tokens, "max_tokens": length, "stop": [text for text in stop if text], "seed": SEED}
        return {"temperature": 0.0, **sampling, **body}

    def loglikelihood(self, requests: list[Any]) -> Any:
        raise LabError("A task scores given text, which the kit does through transformers.")

    loglikelihood_rolling = loglikelihood
