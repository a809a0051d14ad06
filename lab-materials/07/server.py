"""A KServe model server for question answering: python server.py --model_id ID [--int8] [--host ADDRESS]"""

import argparse
import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import kserve
from answering import Answer, Answerer
from kserve import model_server
from kserve.errors import InvalidInput

MAX_BODY_BYTES = 2_000_000
MAX_QUESTIONS = 256
MAX_CHARACTERS = 2_000_000  # of passage, counted once for each of its questions


class QuestionAnswering(kserve.Model):
    def __init__(self, name: str, model_id: str, int8: bool) -> None:
        super().__init__(name)
        self.model_id, self.int8 = model_id, int8
        self.thread = ThreadPoolExecutor(1)  # so that health checks are answered while the model works

    def load(self) -> bool:
        self.answerer = Answerer(self.model_id, self.int8)
        self.ready = True
        return self.ready

    async def predict(self, payload: Any, headers: Any = None, response_headers: Any = None) -> Any:
        if isinstance(payload, kserve.InferRequest):
            return v2_response(self.name, payload, await self.answer(v2_pairs(payload)))
        pairs = v1_pairs(payload)
        return {"predictions": by_question(pairs, await self.answer(pairs))}

    async def answer(self, pairs: list[tuple[str, str]]) -> list[Answer]:
        if not all(isinstance(text, str) and text.strip() for pair in pairs for text in pair):
            raise InvalidInput("Each text and each question must be a string that is not empty.")
        if not 0 < len(pairs) <= MAX_QUESTIONS or sum(len(passage) for _, passage in pairs) > MAX_CHARACTERS:
            raise InvalidInput(f"Send 1 to {MAX_QUESTIONS} questions, on at most {MAX_CHARACTERS:,} characters in all.")
        try:
            return await asyncio.wrap_future(self.thread.submit(self.answerer.answer, pairs))
        except ValueError as error:
            raise InvalidInput(str(error)) from None


def v1_pairs(payload: Any) -> list[tuple[str, str]]:
    instances = payload.get("instances") if isinstance(payload, dict) else None
    if not isinstance(instances, list):
        raise InvalidInput('Send JSON of the form {"instances": [{"text": "...", "questions": ["..."]}]}.')
    for number, instance in enumerate(instances, 1):
        if (
            not isinstance(instance, dict)
            or not isinstance(instance.get("questions"), list)
            or not instance["questions"]
        ):
            raise InvalidInput(f'Instance {number} needs "text", and "questions" as a list that is not empty.')
    return [(question, instance.get("text")) for instance in instances for question in instance["questions"]]


def by_question(pairs: list[tuple[str, str]], answers: list[Answer]) -> dict[str, str]:
    """A question that comes again is keyed "Who? (2)", so that no answer is lost."""
    keyed: dict[str, str] = {}
    for (question, _), answer in zip(pairs, answers, strict=True):
        key, count = question, 1
        while key in keyed:
            key = f"{question} ({(count := count + 1)})"
        keyed[key] = answer.text
    return keyed


def v2_pairs(request: Any) -> list[tuple[str, str]]:
    given = {tensor.name: tensor.data or [] for tensor in request.inputs}
    questions, passages = given.get("questions", []), given.get("text", [])
    if not questions or len(passages) not in (1, len(questions)):
        raise InvalidInput('Send the BYTES inputs "questions" and "text", with one text or one for each question.')
    return list(zip(questions, passages * (len(questions) // len(passages)), strict=True))


def v2_response(name: str, request: Any, answers: list[Answer]) -> Any:
    outputs = [
        kserve.InferOutput("answers", [len(answers)], "BYTES", [answer.text for answer in answers]),
        kserve.InferOutput("scores", [len(answers)], "FP32", [answer.score for answer in answers]),
    ]
    return kserve.InferResponse(request.id or "0", name, outputs)


@model_server.app.middleware("http")
async def limit_size(request: Any, call_next: Any) -> Any:
    """Refuse a large body before reading it."""
    if request.method == "POST" and not 0 < int(request.headers.get("content-length", 0)) <= MAX_BODY_BYTES:
        reason = f"Send a body of 1 to {MAX_BODY_BYTES:,} bytes, with its Content-Length."
        return model_server.ORJSONResponse({"error": reason}, 413 if "content-length" in request.headers else 411)
    return await call_next(request)


def main() -> None:
    parser = argparse.ArgumentParser(parents=[model_server.parser])
    parser.add_argument("--model_id", default=os.environ.get("MODEL_ID"), required="MODEL_ID" not in os.environ)
    parser.add_argument("--int8", action="store_true")
    parser.add_argument("--host", default="127.0.0.1")
    arguments = parser.parse_args()

    class BoundServer(model_server.RESTServer):  # KServe's own listens on every address
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            self.config.host = arguments.host

    model_server.RESTServer = BoundServer
    model = QuestionAnswering(arguments.model_name, arguments.model_id, arguments.int8)
    model.load()
    kserve.ModelServer(enable_grpc=False, workers=1).start([model])


if __name__ == "__main__":
    main()
