"""Lesson 07's server on XQuAD, in both precisions, beside a plain loop that takes one question at a time."""

import json
import re
import string
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from benchmarks import common
from shrinklab.config.settings import Settings
from shrinklab.notebook.serving import qa_model, start_qa
from shrinklab.records import JsonObject


def f1(answer: str, reference: str) -> float:
    """SQuAD's: the overlap of words, without case, punctuation or articles."""
    plain = (text.lower().translate(str.maketrans("", "", string.punctuation)) for text in (answer, reference))
    ours, theirs = (Counter(re.sub(r"\b(a|an|the)\b", " ", text).split()) for text in plain)
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def plain_loop(folder: Path) -> Callable[[str, list[str]], list[str]]:
    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def one(text: str, question: str) -> str:
        inputs = tokenizer(question, text, truncation="only_second", return_tensors="pt")
        output = model(**inputs)
        return tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1])

    return lambda text, questions: [one(text, question) for question in questions]


def measure(name: str, ask: Callable[[str, list[str]], list[str]], paragraphs: list[JsonObject]) -> JsonObject:
    started, scores = time.perf_counter(), []
    for paragraph in paragraphs:
        answers = ask(paragraph["context"], [each["question"] for each in paragraph["qas"]])
        scores += [
            f1(answer, each["answers"][0]["text"]) for answer, each in zip(answers, paragraph["qas"], strict=True)
        ]
    return {
        "how": name,
        "f1": f"{100 * sum(scores) / len(scores):.2f}",
        "per_second": len(scores) / (time.perf_counter() - started),
    }


def main() -> None:
    options = common.parser(__doc__).parse_args()
    settings = Settings.of(profile="quick", workspace=options.out)
    articles = json.loads((options.data / "xquad" / "xquad.en.json").read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    rows = [measure("plain loop, float32", plain_loop(qa_model(settings)), paragraphs)]
    for int8 in (False, True):
        with start_qa(settings, int8) as server:

            def ask(text: str, questions: list[str]) -> list[str]:
                body = {"instances": [{"text": text, "questions": questions}]}
                return list(server.request("/v1/models/qa:predict", body).json()["predictions"].values())

            rows.append(measure(f"server, {'int8' if int8 else 'float32'}", ask, paragraphs))
    common.publish(
        "XQuAD",
        [row | {"ratio": row["per_second"] / rows[0]["per_second"]} for row in rows],
        options.out / "answering.json",
    )


if __name__ == "__main__":
    main()
