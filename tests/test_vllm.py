"""Serving and evaluating with vLLM on a GPU workbench. The program, its lock and nvidia-smi are scripted."""

import fcntl
import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import machines
import pytest
import scripted_vllm
import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from shrinklab import evaluate, serve
from shrinklab.errors import LabError
from shrinklab.evaluation import cached_model, task_results, with_vllm
from shrinklab.models import loading
from shrinklab.report import tables
from shrinklab.runtime import device, environments, locks, programs, progress
from shrinklab.serving import vllm_program
from shrinklab.workflows import check_machine, preflight

SCRIPT = Path(scripted_vllm.__file__).read_text()


@pytest.fixture
def notes(monkeypatch, tmp_path):
    """notes("start") lists the scripted vLLM's events of that kind."""
    (file := tmp_path / "notes").touch()
    monkeypatch.setenv("SCRIPTED_VLLM", str(file))
    return lambda kind: [each for each in map(json.loads, file.read_text().splitlines()) if each["event"] == kind]


@pytest.fixture
def workbench(monkeypatch, tmp_path, notes):
    """A machine with an L4 and no vLLM. Only the choice of engine sees a GPU: torch computes on the CPU."""
    machines.nvidia_smi(monkeypatch, tmp_path / "bin")
    monkeypatch.setattr(device, "has_gpu", lambda: False)
    monkeypatch.setattr(vllm_program, "has_gpu", lambda: True)
    monkeypatch.setattr(task_results, "has_gpu", lambda: True)
    builds = [replace(build, vllm_lock=tmp_path / f"cuda{build.cuda}.txt") for build in locks.BUILDS]
    monkeypatch.setattr(locks, "BUILDS", builds)
    with machines.package_index(monkeypatch, tmp_path / "index") as index:
        for build, version in zip(builds, ("0.36.0+scripted", "0.19.1+scripted"), strict=True):
            files = {"scripted_vllm.py": SCRIPT, "kernels.bin": bytes(3_000_000)}
            machines.wheel(index, "vllm", version, files, "vllm = scripted_vllm:main")
            build.vllm_lock.write_text(f"vllm=={version}\n")
        yield index


@pytest.fixture
def own_vllm(monkeypatch, tmp_path, notes):
    machines.put_on_path(monkeypatch, tmp_path / "bin", "vllm", f"#!{sys.executable}\n{SCRIPT}")


@pytest.fixture
def with_sums(evaluated, tmp_path):
    """Settings with a multiple-choice task and a generated-answer one."""
    (folder := tmp_path / "data" / "gsm8k").mkdir(parents=True)
    rows = [{"question": f"What is 2 + {n}?", "answer": f"#### {2 + n}"} for n in (2, 3)]
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return evaluated.replace(data_dir=folder.parent, eval_tasks="shrinklab_quiz,gsm8k", eval_limit=2, num_fewshot=0)


def gpu_is_free():
    with open(os.environ["SCRIPTED_VLLM"] + ".gpu", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


@pytest.mark.slow
def test_a_gpu_workbench_installs_vllm_once_and_serves_with_it(evaluated, workbench, notes, capsys, monkeypatch):
    bars = []
    monkeypatch.setattr(progress.Progress, "advance", lambda shown, amount=1: bars.append((shown.line(), amount)))
    with serve(evaluated, port=0) as server:
        assert server.engine == "vLLM" and not gpu_is_free()
    assert "Installing vLLM" in capsys.readouterr().err and gpu_is_free()
    assert f"[{'-' * environments.BAR_WIDTH}]: 0 of 3 MB" in bars[0][0] and round(bars[0][1]) == 3
    shutil.rmtree(workbench / "vllm")
    serve(evaluated, port=0, role="base").stop()
    assert "Installing" not in capsys.readouterr().err and len(notes("trial")) == 2
    wanted = {"max_model_len": 1024, "gpu_memory_utilization": 0.9, "dtype": None, "usage_stats": False}
    assert all(wanted.items() <= start.items() for start in notes("start"))


def test_a_serve_cell_that_is_run_again_takes_the_gpu_from_the_first_server(evaluated, own_vllm):
    first = serve(evaluated, port=0)
    with serve(evaluated, port=0):
        assert first.process.poll() is not None and not gpu_is_free()
    assert gpu_is_free()


def test_the_release_follows_the_driver(workbench, monkeypatch, tmp_path):
    assert vllm_program.version() == (0, 36)
    machines.nvidia_smi(monkeypatch, tmp_path / "bin", "550.127.08")
    assert vllm_program.version() == (0, 19)


@pytest.mark.parametrize("machine", ["pod", "no driver", "own vllm"])
def test_vllm_is_not_installed_everywhere(workbench, monkeypatch, tmp_path, request, machine):
    if machine == "pod":
        monkeypatch.setenv("LAB_IN_POD", "1")
    elif machine == "no driver":
        machines.nvidia_smi(monkeypatch, tmp_path / "bin", None)
    else:
        request.getfixturevalue("own_vllm")
    assert vllm_program.lock() is None and not vllm_program.bytes_to_install()
    assert bool(vllm_program.why_absent()) == (machine != "own vllm")


def test_the_check_counts_vllms_disk(workbench, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=12e9))
    assert "vLLM will take" in check_machine.check_disk(tmp_path, preflight.ModelSize())
    with pytest.raises(preflight.Advice, match="vLLM will take .* of the 1.5 GB left .* XDG_CACHE_HOME"):
        check_machine.check_disk(tmp_path, preflight.ModelSize(bytes=int(5e9)))


def test_vllm_gets_the_memory_that_is_free_on_its_card(evaluated, own_vllm, notes, monkeypatch, tmp_path):
    released = []
    monkeypatch.setattr(device, "release_memory", lambda: released.append(notes("start")))
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{programs.free_port()}")
    machines.nvidia_smi(monkeypatch, tmp_path / "bin", cards=[machines.T4 | {"memory.free": "9200"}, machines.T4])
    serve(evaluated, port=0).stop()
    (start,) = notes("start")
    assert (start["dtype"], start["gpu_memory_utilization"], start["tensor_parallel_size"]) == ("float16", 0.5, None)
    assert released == [[]]
    machines.nvidia_smi(monkeypatch, tmp_path / "bin", cards=[machines.T4 | {"memory.free": "900"}])
    with pytest.raises(LabError, match="Tesla T4, which has 0.9 GB free. Stop other servers"):
        serve(evaluated, port=0)


def test_a_card_that_cannot_serve_the_scheme_is_refused_before_the_install(evaluated, workbench, monkeypatch, tmp_path):
    machines.nvidia_smi(monkeypatch, tmp_path / "bin", cards=[machines.L4 | {"compute_cap": "12.0"}])
    with pytest.raises(LabError, match="cannot serve int8 .* CUDA_VISIBLE_DEVICES"):
        serve(evaluated, port=0)
    assert vllm_program.bytes_to_install()


def test_a_server_has_ended_with_all_its_processes_when_it_is_stopped(notes, tmp_path):
    holder = "import fcntl, os, signal; signal.signal(15, signal.SIG_IGN); ballast = b'x' * 2**29; "
    holder += "fcntl.flock(os.open(os.environ['SCRIPTED_VLLM'] + '.gpu', os.O_CREAT), fcntl.LOCK_EX); signal.pause()"
    with programs.running(["sh", "-c", '"$0" -c "$1" & wait', sys.executable, holder], tmp_path / "log") as process:
        programs.wait_until(lambda: not gpu_is_free(), process, tmp_path / "log")
    assert gpu_is_free()


@pytest.mark.slow
def test_vllm_generates_both_models_answers_before_either_is_loaded(with_sums, workbench, notes, monkeypatch):
    at_each_load, load = [], cached_model.load

    def watched(*args, **kwargs):
        at_each_load.append((len(notes("task")), gpu_is_free()))
        return load(*args, **kwargs)

    monkeypatch.setattr(cached_model, "load", watched)
    record = evaluate(with_sums)
    assert record.task_engines == {"shrinklab_quiz": "transformers", "gsm8k": "vllm"} and not record.engine_fallback
    assert {(score.base, score.quantized) for score in record.scores if score.task == "gsm8k"} == {(0.5, 0.5)}
    assert at_each_load == [(4, True)] * 2 and len({start["model"] for start in notes("start")}) == 2
    assert "on transformers and vllm" in repr(tables.scores(record))
    assert evaluate(with_sums).scores == record.scores and len(notes("start")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("install", "Cannot install vLLM"),
        ("pod", "pods do not install it"),
        ("start:quantized", "first raised ValueError: no kernel for this layer"),
        ("trial:quantized", "did not answer a trial prompt"),
        ("task:base", "no kernel image is available"),  # after the other model has been scored
    ],
)
def test_transformers_scores_both_models_if_vllm_fails_on_either(
    with_sums, workbench, monkeypatch, capsys, request, fault, reason
):
    if fault == "install":
        shutil.rmtree(workbench / "vllm")
    elif fault == "pod":
        monkeypatch.setenv("LAB_IN_POD", "1")
    else:
        request.getfixturevalue("own_vllm")
        monkeypatch.setenv("SCRIPTED_VLLM_FAULT", fault)
    record = evaluate(with_sums, eval_tasks="gsm8k", eval_limit=1)
    assert (record.engine, record.task_engines) == ("transformers", {"gsm8k": "transformers"}) and gpu_is_free()
    assert {(score.base, score.quantized) for score in record.scores} == {(0, 0)}  # the scripted answer is right
    shown = tables.scores(record)
    assert all(
        reason in text for text in (record.engine_fallback, capsys.readouterr().err, repr(shown), shown.as_html())
    )


def test_answers_through_a_server_are_lm_evals_own(tiny):
    model, tokenizer = loading.load_model(tiny()), loading.load_tokenizer(tiny())

    def complete(body):
        assert len(body["stop"]) <= 4 and body["temperature"] == 0
        sent.append(body["prompt"])
        output = model.generate(torch.tensor([body["prompt"]]), max_new_tokens=body["max_tokens"], do_sample=False)
        return {"choices": [{"text": tokenizer.decode(output[0, len(body["prompt"]) :], skip_special_tokens=True)}]}

    sent, asking = [], {"until": ["\n\n", "Q:", "##", "--", "e"], "max_gen_toks": 12}
    prompts = ("Why?", "<s>What is the capital?", "The river ran dry. " * 3)
    requests = [Instance("generate_until", {}, (prompt, asking), 0) for prompt in prompts]
    server = SimpleNamespace(model="m", complete=complete, stop=lambda: None)
    ours = with_vllm.ServedLM(lambda _: server, tokenizer, 64).generate_until(requests)
    assert any(ours) and ours == HFLM(model, tokenizer=tokenizer, max_length=64).generate_until(requests)
    assert sorted(tokens.count(tokenizer.bos_token_id) for tokens in sent) == [1, 1, 1]


def test_the_server_is_restarted_only_for_questions_that_need_a_longer_context(tiny):
    events = []

    def start(context):
        events.append(context)
        return SimpleNamespace(model="m", complete=lambda _: {"choices": [{"text": ""}]}, stop=lambda: events.append(0))

    with with_vllm.ServedLM(start, loading.load_tokenizer(tiny()), 8192) as lm:
        for length in (10, 20, 5000, 30):
            lm.generate_until([Instance("generate_until", {}, ("", {"max_gen_toks": length}), 0)])
    assert events == [4096, 0, 5001, 0]
