"""What a task's prompts hold, and that they fit the model's context."""

import json

import pytest
from lm_eval.api.model import LM

from shrinklab import check, evaluate
from shrinklab.errors import LabError
from shrinklab.evaluation import cached_model, prompts, tasks


class Listener(LM):
    """Keeps the prompts that lm-eval sends."""

    def loglikelihood(self, requests):
        self.requests = requests
        return [(0.0, False)] * len(requests)

    def generate_until(self, requests):
        self.requests = requests
        return [""] * len(requests)

    loglikelihood_rolling = None


def asked(spec):
    tasks.score(lm := Listener(), tasks.load(spec))
    return [(request.doc, request.args[0]) for request in lm.requests]


def data(tmp_path, task, **splits):
    (folder := tmp_path / "data" / task).mkdir(parents=True)
    for split, rows in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder.parent)


def sums(numbers, answer="#### 0", words=""):
    return [{"question": f"{words}What is 2 + {number}?", "answer": answer} for number in numbers]


@pytest.mark.parametrize("shots", [40, 59])
def test_no_prompt_of_the_quiz_holds_its_own_answer(shots):
    for doc, prompt in asked(tasks.TaskSpec("shrinklab_quiz", 6, shots)):
        assert prompt.count(doc["question"]) == 1 and prompt.count("Question:") == shots + 1


def test_a_question_that_the_train_split_also_has_is_no_example_for_itself(tmp_path):
    folder = data(tmp_path, "gsm8k", test=sums(range(4)), train=sums(range(6), "Another solution. #### 0"))
    for doc, prompt in asked(tasks.TaskSpec("gsm8k", 4, None, folder)):
        assert prompt.count(doc["question"]) == 1 and prompt.count("Question:") == 6


def test_a_question_that_lies_in_its_choices_is_no_example_for_itself(tmp_path):
    rows = [{"sentence": f"Box {n} is _ here.", "option1": "a", "option2": "b", "answer": "1"} for n in range(5)]
    folder = data(tmp_path, "winogrande", validation=rows[:3], train=[row | {"id": 1} for row in rows])
    for doc, prompt in asked(tasks.TaskSpec("winogrande", 3, 4, folder)):
        assert prompt.count(doc["sentence"][:5]) == 1 and prompt.count("Box") == 5


def test_other_examples_are_the_ones_that_lm_eval_draws(tmp_path, monkeypatch):
    spec = tasks.TaskSpec("gsm8k", 4, None, data(tmp_path, "gsm8k", test=sums(range(4)), train=sums(range(10, 40))))
    ours = asked(spec)
    monkeypatch.setattr(prompts._OtherQuestions, "install", lambda self: None)
    assert ours == asked(spec)


@pytest.mark.parametrize("shots", [60, 64])
def test_too_many_examples_get_a_plain_message(shots):
    with pytest.raises(LabError, match=f"num_fewshot is {shots}.*only 59 examples.*Set num_fewshot to 59"):
        tasks.load(tasks.TaskSpec("shrinklab_quiz", 6, shots))


@pytest.mark.parametrize("cause", ["examples", "answer"])
def test_a_task_longer_than_the_context_is_refused_before_a_model_is_loaded(evaluated, tmp_path, monkeypatch, cause):
    monkeypatch.delattr(cached_model, "load")
    if cause == "examples":
        settings, remedy = evaluated.replace(num_fewshot=59, eval_limit=2), "Lower num_fewshot"
    else:  # the question fits, but not with the 256 tokens of its answer
        folder = data(tmp_path, "gsm8k", test=sums([1], words="the " * 900))
        settings, remedy = evaluated.replace(eval_tasks="gsm8k", num_fewshot=0, data_dir=folder), "Choose eval_tasks"
    with pytest.raises(LabError, match=f"the model's context is 1,024.*{remedy}"):
        evaluate(settings)


def test_the_environment_check_finds_a_task_that_is_too_long(evaluated, s3):
    (line,) = [line for line in check(evaluated, num_fewshot=59, eval_limit=2).lines if line.check == "Data"]
    assert line.blocking and "Lower num_fewshot" in line.detail
