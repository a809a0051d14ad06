"""Held-out text and task questions are told from the calibration text by their content."""

import csv
import json
import random
import shutil
import tracemalloc

import kit
import pytest

from shrinklab import check, evaluate, quantize, tune
from shrinklab.config.job import CalibrationConfig
from shrinklab.data import overlap, texts
from shrinklab.data.tokens import CalibrationText, HeldoutText
from shrinklab.errors import LabError
from shrinklab.report import tables
from shrinklab.runtime.kit import BUNDLED

CONFIG = CalibrationConfig(calibration_data="mine", num_calibration_samples=32, max_seq_length=512)
WORDS = sorted(set((BUNDLED / "calibration.jsonl").read_text().split()) - {"\\n"})


def prose(seed, count=20, length=120):
    generator, words = random.Random(seed), [word for word in WORDS if word.isalpha()]
    return [" ".join(generator.choices(words, k=length)) + "." for _ in range(count)]


def rows(lines, **more):
    return [{"text": line, **more} for line in lines]


def chats(lines, system=""):
    opening = [{"role": "system", "content": system}] * bool(system)
    return [{"messages": [*opening, {"role": "user", "content": line}]} for line in lines]


def chunks(lines, size, step=None):
    words = " ".join(lines).split()
    return [" ".join(words[start : start + size]) for start in range(0, len(words), step or size)]


def held_out(heldout, calibration, samples=32):
    return overlap.without_seen(HeldoutText("other", samples, heldout), CalibrationText(CONFIG, calibration))


def write(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text(texts.as_json_lines(rows(lines)))
    return path


MINE, OTHER, (PROMPT,) = prose(0), prose(1), prose(2, 1, 300)
CHINESE = ["".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x5600), k=90))) for seed in range(9)]
OVERLAPPING = {
    "shuffled": (rows(MINE[::-1]), rows(MINE)),
    "a part": (rows(MINE[:5] + OTHER), rows(MINE)),
    "half of each row": (rows(f"{a[:400]} {b[:400]}" for a, b in zip(MINE, OTHER, strict=True)), rows(MINE)),
    "longer rows": (rows(MINE, paragraph=True), rows(MINE)),
    "very short rows": (rows(chunks(MINE, 5)), rows(MINE)),
    "joined from very short rows": (rows(MINE), rows(chunks(MINE, 5))),
    "sliding windows": (rows(MINE), rows(chunks(MINE, 100, 10))),
    "repeated": (rows(MINE * 3), rows(MINE * 5)),
    "other case and spacing": (rows(line.upper().replace(" ", ",\n") for line in MINE), rows(MINE)),
    "as chats": (chats(MINE, PROMPT), rows(MINE)),
    "under a long prompt": (rows(f"{PROMPT} {line}" for line in MINE), rows(f"{line} {PROMPT}" for line in MINE)),
    "no spaces": (rows(line[7:] + "好" for line in CHINESE), rows(CHINESE)),
}
SHORT, OTHER_SHORT = prose(3, length=9), prose(4, length=9)
APART = {
    "other text": (rows(OTHER), rows(MINE)),
    "one system prompt": (chats(OTHER_SHORT[:1], PROMPT), chats(SHORT[:1], PROMPT)),
    "a prompt in the text": (rows(f"{PROMPT} {line}" for line in OTHER_SHORT), rows(f"{PROMPT} {q}" for q in SHORT)),
    "several prompts": tuple(
        rows(f"{MINE[index % 5]} {line}" for index, line in enumerate(lines)) for lines in (OTHER_SHORT, SHORT)
    ),
}


@pytest.mark.parametrize("case", OVERLAPPING)
def test_overlapping_text_is_refused_in_any_form(case):
    with pytest.raises(LabError, match="heldout_data other is not held out.*calibration text, mine"):
        held_out(*OVERLAPPING[case])


@pytest.mark.parametrize("case", APART)
def test_shared_boilerplate_is_no_overlap(case):
    assert held_out(*APART[case]).left_out == 0


def test_a_passage_of_nothing_but_a_shared_footer_is_left_out():
    letters = rows((part for line in MINE for part in (line, PROMPT)), paragraph=True)
    assert held_out(rows([*(f"{line} {PROMPT}" for line in OTHER[:3]), PROMPT]), letters).left_out == 1


@kit.needs_shared
def test_parts_of_public_data_sets_are_accepted():
    def problems(name):
        table = texts.read_table(kit.SHARED / "gsm8k" / f"{name}.jsonl")
        return rows(f"{row['question']}\n{row['answer']}" for row in table)

    assert held_out(problems("test"), problems("train-first-500"), 320).left_out == 0
    for name in ("wikitext-2-raw/wiki.test.raw", "oasst1/conversations.jsonl"):
        whole = texts.read_rows(str(kit.SHARED / name), "")
        assert held_out(whole[len(whole) // 2 :], whole[: len(whole) // 2]).left_out <= 1


def test_memory_does_not_grow_with_the_calibration_text():
    def peak(count):
        calibration = rows(prose(5, count))
        tracemalloc.start()
        held_out(rows(OTHER), calibration)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(500) < 1.2 * peak(50)


@pytest.fixture
def own(settings, tmp_path):
    return settings.replace(calibration_data=write(tmp_path / "my.jsonl", MINE), eval_tasks="none")


@pytest.mark.parametrize("spelling", ["my.jsonl", "./my.jsonl", "copy.csv"])
def test_the_calibration_text_is_refused_before_any_quantizing(own, tmp_path, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    with open("copy.csv", "w") as file:
        csv.writer(file).writerows([["text"], *([line] for line in MINE)])
    own = own.replace(heldout_data=spelling)
    for stage in (quantize, tune):
        with pytest.raises(LabError, match="is not held out"):
            stage(own, search_runner="optuna")
    assert not list(own.workspace.glob("models/*int8"))


def test_the_environment_check_refuses_it_too(own, s3):
    (line,) = [line for line in check(own, heldout_data=own.calibration.calibration_data).lines if line.check == "Data"]
    assert line.blocking and "is not held out" in line.detail


@pytest.mark.slow
def test_evaluate_compares_with_what_the_checkpoint_was_calibrated_on(own, settings, tmp_path):
    name = quantize(own).output_path
    later = settings.replace(output_path=name, eval_tasks="none")  # these settings do not name the calibration text
    moved = shutil.move(tmp_path / "my.jsonl", tmp_path / "moved.jsonl")
    with pytest.raises(LabError, match="moved.jsonl is not held out.*my.jsonl"):
        evaluate(later, heldout_data=moved)
    record = evaluate(later, heldout_data=write(tmp_path / "my.jsonl", OTHER))
    assert record.data.heldout_data == str(tmp_path / "my.jsonl") and "my.jsonl" in repr(tables.verdict(record))

    shutil.rmtree(own.workspace / "cache")
    with pytest.raises(LabError, match="is not held out"):
        evaluate(later, heldout_data=moved, calibration_data=shutil.copy(moved, tmp_path / "my.jsonl"))
    (tmp_path / "my.jsonl").unlink()
    assert "were not compared" in repr(tables.verdict(evaluate(later)))


def test_a_folders_splits_are_accepted_without_their_duplicates(own, tmp_path):
    write(tmp_path / "set" / "train.jsonl", MINE)
    folder = write(tmp_path / "set" / "test.jsonl", OTHER[:11] + MINE[:1]).parent
    own = own.replace(calibration_data=folder, heldout_data=folder, num_heldout_samples=12)
    quantize(own)
    record = evaluate(own)
    assert (len(record.closeness.kl_by_row), record.data.rows_left_out) == (11, 1)
    assert "without 1 that the calibration text also has" in repr(tables.verdict(record))


def test_a_task_that_was_calibrated_on_is_refused(own, tmp_path):
    quiz = map(json.loads, (BUNDLED / "quiz.jsonl").read_text().splitlines())
    write(tmp_path / "my.jsonl", MINE + [f"{row['question']} {row['choices'][row['answer']]}" for row in quiz])
    quantize(own)
    with pytest.raises(LabError, match="shrinklab_quiz is not held out: 12 of its 12 questions"):
        evaluate(own, eval_tasks="shrinklab_quiz")
