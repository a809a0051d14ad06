"""Every notebook under papermill, each on a fresh kernel, with the real model and a real MinIO."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from types import SimpleNamespace

import kit
import nbformat
import pytest

from shrinklab import evaluate, quantize
from shrinklab.config.settings import Settings
from shrinklab.notebook import runner
from shrinklab.openshift import wheel
from shrinklab.report import page
from shrinklab.runtime.kit import NOTEBOOKS
from shrinklab.storage import folders, minio
from shrinklab.storage.workspace import Workspace

pytestmark = pytest.mark.slow
TOKEN = "t0ken-for-the-endpoint"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """One rehearsal, as a class would have it: from a prefetch cache, with the Hub off and an empty cache."""
    root = tmp_path_factory.mktemp("lab")
    (root / "prefetched").mkdir()
    short = {"num_calibration_samples": 16, "max_seq_length": 128, "num_heldout_samples": 8, "eval_tasks": "none"}
    kit.command(
        "prefetch", *kit.flags(workspace=root / "instructor", prefetched=root / "prefetched", method="rtn", **short)
    )
    given = {
        "workspace": root / "workspace",
        "prefetched": root / "prefetched",
        "max_trials": 2,
        "load_seconds": 2,
        "rates": 1,
    }
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root / "empty"), "ENDPOINT_TOKEN": TOKEN}
    result = kit.command("run", "all", *kit.flags(**given), env=offline, cwd=root)
    workspace = Workspace(root / "workspace")

    def shown(number):
        (path,) = (workspace.root / "runs").glob(f"{number}_*.ipynb")
        outputs = [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", ())]
        assert not [output.text for output in outputs if output.get("name") == "stderr"]
        return "\n".join(output.get("text") or output.data.get("text/plain", "") for output in outputs)

    def record(stage, name="smollm2-int8"):
        return page.current_records(name, workspace)[stage]

    return SimpleNamespace(
        root=root, workspace=workspace, result=result, shown=shown, record=record, settings=Settings.of(**given)
    )


@pytest.mark.parametrize(
    ("number", "signs"),
    [
        ("00", ["wrote, read and deleted", "was prefetched", "Ready for 01"]),
        ("01", ["134,515,008", "predicted as int4      113 MB"]),
        ("02", ["of the weights are the same", "Quantizing 8 blocks by matched: done"]),
        ("03", ["MatchedModifier", "163 MB"]),
        ("04", ["Verdict on smollm2-int8: pass", "change, 95% interval", "Why is the sea salty?"]),
        ("05", ["smollm2-int8/model.safetensors", "complete: True"]),
        ("06", ["kind: InferenceService", "assistant", "Q8_0", "Stopped."]),
        ("07", ["1890", "HTTP 400", "memory: 4Gi"]),
        ("08", ["Under load, on llama.cpp", "Results: s3://models/results/"]),
        ("09", ["on unseen text: KL", "kl"]),
        ("10", ["killed", "its retry gave the same bytes"]),
        ("11", ["granite-int8-pipeline", "quantization_pipeline.yaml"]),
    ],
)
def test_each_notebook_shows_its_result_and_no_library_noise(lab, number, signs):
    shown = lab.shown(number)
    assert [sign for sign in signs if sign not in shown] == []
    assert not [noise for noise in ("Warning", "it/s]", "| INFO") if noise in shown]


def test_the_model_is_smaller_close_and_stored(lab):
    made, judged = lab.record("quantize"), lab.record("evaluate")
    assert made.bytes < 0.62 * made.base_bytes and judged.closeness.kl < 0.015
    assert judged.scores[0].base > 0.5 and judged.scores[0].questions == 60
    with minio.connect(lab.workspace) as s3:
        assert {
            name: entry.sha256 for name, entry in folders.require_complete(s3, "smollm2-int8").files.items()
        } == made.files


def test_the_later_lessons_leave_their_results(lab):
    levels = lab.record("load-test").levels
    assert [(level.role, level.errors, level.mean_output_tokens) for level in levels] == [
        (r, 0, 48) for r in ("base", "quantized") for _ in range(3)
    ]
    assert sum(trial.state == "complete" for trial in lab.record("tune", "smollm2-int4").trials) == 2
    assert (lab.workspace.root / "quantization_pipeline.yaml").read_text().count(wheel.build().sha256) == 5


def test_the_run_ends_with_a_summary_and_a_report(lab):
    assert all(
        sign in lab.result.stdout
        for sign in ("269 MB", "163 MB", "smollm2-int8: pass", "s3://models/smollm2-int8/", "Report:")
    )
    assert (
        "blocks" in lab.result.stderr
        and (lab.workspace.root / "reports" / "smollm2-int8.html").read_text().count("<img") == 3
    )
    assert len(json.loads((lab.workspace.root / "runs" / "seconds.json").read_text())) == 12


def test_no_secret_reaches_any_output(lab):
    keys = [*json.loads((lab.workspace.root / "minio" / "keys.json").read_text()), TOKEN]
    paths = [
        path
        for path in lab.workspace.root.rglob("*")
        if path.suffix in (".ipynb", ".html", ".log", ".yaml", ".json", ".jsonl")
    ]
    texts = [
        lab.result.stdout,
        lab.result.stderr,
        *(p.read_text() for p in paths if p.is_file() and p.name != "keys.json" and ".minio.sys" not in p.parts),
    ]
    assert len(texts) > 40 and not [key for key in keys if any(key in text for text in texts)]


@pytest.mark.parametrize("scheme", ["int4", "fp8"])
def test_the_other_types_pass_too(lab, scheme):
    settings = lab.settings.replace(quantization_type=scheme, eval_tasks="none")
    quantize(settings)
    assert evaluate(settings).verdict.passed


def test_a_damaged_model_fails_the_run_and_is_kept_under_rejected(lab, tmp_path):
    root = shutil.copytree(
        lab.workspace.root, tmp_path / "w", ignore=shutil.ignore_patterns("minio", "trials", "*.gguf", "first-*")
    )
    kit.damage(root / "models" / "smollm2-int8", "layers.5.mlp.down_proj.weight_scale")
    result = kit.command("run", "04", "05", "11", *kit.flags(workspace=root, eval_tasks="none"), check=False)
    assert result.returncode == 1 and "rejected/smollm2-int8/" in result.stderr and "11_pipeline" not in result.stderr
    with minio.connect(Workspace(root)) as s3:
        assert folders.require_complete(s3, "rejected/smollm2-int8") and not s3.objects("smollm2-int8")


def test_plain_papermill_refuses_a_mistyped_parameter_and_names_a_missing_input(tmp_path):
    def papermill(name, *parameters):
        command = [
            sys.executable,
            "-m",
            "papermill",
            NOTEBOOKS / name,
            tmp_path / "out.ipynb",
            "-p",
            "workspace",
            tmp_path / "w",
            *parameters,
        ]
        return subprocess.run(command, capture_output=True, text=True)

    assert (
        "Did you mean 'quantization_type'" in papermill("03_quantize.ipynb", "-p", "quantisation_type", "int4").stderr
    )
    missing = papermill("05_upload.ipynb")
    assert missing.returncode == 1 and "Run notebook 03_quantize" in missing.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_kit_does_the_main_job_outside_the_checkout(settings, tmp_path, source):
    """Its dependencies are this environment's, by a path file. The kit itself is built and installed for real."""
    clone = tmp_path / "clone"
    listed = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=kit.ROOT, text=True
    ).splitlines()
    for name in (name for name in listed if (kit.ROOT / name).exists()):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(kit.ROOT / name, clone / name)
    for words in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm kit"):
        subprocess.run(["git", *words.split()], cwd=clone, check=True)
    pip, target = [sys.executable, "-m", "pip", "-q"], f"git+file://{clone}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, clone], check=True)
        (target,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", symlinks=True)
    subprocess.run([*pip, "--python", tmp_path / "env" / "bin" / "python", "install", "--no-deps", target], check=True)
    shutil.rmtree(clone)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    command = [tmp_path / "env" / "bin" / "shrinklab", "run", *kit.flags(**settings.given())]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""})
    assert result.returncode == 0 and f"s3://models/{settings.output_path}/" in result.stdout, result.stderr
    assert sorted(path.name[:2] for path in settings.workspace.glob("runs/*.ipynb")) == list(runner.MAIN_JOB)


def test_the_benchmark_runs_at_a_tiny_size(tiny, tmp_path):
    from benchmarks import quantizing

    options = f"--model {tiny()} --out {tmp_path} --text bundled --rows 16 --length 128 --questions 4"
    quantizing.main([*options.split(), "--only", "int4-matched", "int4-fast-stock"])
    _, ours, stock = json.loads((tmp_path / "quantizing.json").read_text())
    assert ours["kl_near_ratio"] < 1 and ours["mb"] < stock["mb"] and ours["peak_gb"] > 0
