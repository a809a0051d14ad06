"""`import shrinklab`, as docs/python.md describes it."""

import inspect
import re
import subprocess
import sys

import kit
import pytest

import shrinklab
from benchmarks import scripted
from shrinklab.records import FORMAT
from shrinklab.records.evaluation import Evaluation
from shrinklab.runtime import programs
from shrinklab.runtime.kit import PACKAGE
from shrinklab.storage.workspace import Workspace

PAGE = (kit.ROOT / "docs" / "python.md").read_text()
FUNCTIONS = [name for name in shrinklab.__all__ if name.islower()]


def test_importing_loads_no_library():
    code = "import sys; before = set(sys.modules); import shrinklab; print(*set(sys.modules) - before)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert [name for name in loaded if name.split(".")[0] not in sys.stdlib_module_names] == ["shrinklab"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_is_documented_typed_and_hidden_by_no_submodule(name):
    function = getattr(shrinklab, name)
    assert inspect.isfunction(function) and function.__doc__ and f"`{name}(" in PAGE
    assert f"import {name} as {name}" in inspect.getsource(shrinklab)  # for type checkers
    assert name not in [path.stem for path in PACKAGE.iterdir()]


def test_keywords_beat_a_settings_object_and_variables_apply_without_one(settings, tiny, monkeypatch):
    assert shrinklab.download(settings, model_id=tiny("qwen2")).model_type == "qwen2"
    monkeypatch.setenv("SHRINKLAB_MODEL_ID", str(tiny("qwen2")))
    assert shrinklab.download(workspace=settings.workspace).model_type == "qwen2"
    assert shrinklab.download(settings).model_type == "llama"
    with pytest.raises(shrinklab.LabError, match="Did you mean 'model_id'"):
        shrinklab.download(modelid="x")
    with pytest.raises(shrinklab.LabError, match="as keywords, such as model_id='owner/name'"):
        shrinklab.download("owner/name")


@pytest.mark.slow
def test_each_function_works_twice_in_one_process(settings, s3, tmp_path):
    """`deploy` and `undeploy` need a cluster, and are called twice in test_deploy.py."""
    port = programs.free_port()
    brief = {"users": 1, "rates": "none", "load_seconds": 0.5, "warmup_seconds": 0, "output_tokens": 2}
    for scheme in ("int8", "int4"):
        given = settings.given() | {"quantization_type": scheme}
        assert shrinklab.check(**given).ready and shrinklab.download(**given).model_type == "llama"
        checkpoint, evaluation = shrinklab.quantize(**given), shrinklab.evaluate(**given)
        assert shrinklab.prepare_quantization(**given).finished() == checkpoint
        assert evaluation.verdict.passed and evaluation.files == checkpoint.files
        assert shrinklab.upload(**given).url.endswith(f"/{checkpoint.output_path}/")
        assert shrinklab.export(str(tmp_path / "m.gguf"), **given).weights == f"Q{scheme[-1]}_0"
        with shrinklab.serve(**given, port=port) as server:
            assert server.request("/v1/models").json()["data"][0]["id"] == checkpoint.output_path
        with scripted.serving() as url:
            assert shrinklab.load_test(**given, **brief, endpoint=url).levels[0].requests
        assert shrinklab.tune(**given, max_trials=1).winner["method"] == "matched"


@pytest.mark.slow
def test_the_examples_in_the_docs_run(settings, s3, tmp_path):
    variables = {f"SHRINKLAB_{name.upper()}": str(value) for name, value in settings.given().items()}
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
    result = kit.python(code, env=variables | {"SHRINKLAB_PORT": "0"}, cwd=tmp_path)
    assert f"s3://{s3.bucket}/{settings.model.base_name}-int4/" in result.stdout and "0.2" in result.stdout


def test_records_say_what_was_measured_on_what_and_when(evaluated):
    first, workspace = shrinklab.evaluate(evaluated), Workspace(evaluated.workspace)
    assert workspace.require("tiny-int8", Evaluation) == first and first.format == FORMAT and first.created_at
    assert (first.base, first.device) == (shrinklab.download(evaluated).identity, "CPU")
    assert (first.verdict.outcome, first.verdict.tasks) == ("pass", ["shrinklab_quiz"])
    other = shrinklab.evaluate(evaluated, num_heldout_samples=4).data
    assert other.heldout_digest != first.data.heldout_digest and other.task_digests == first.data.task_digests


@pytest.mark.parametrize(
    ("change", "message"), [({"format": FORMAT + 1}, "newer shrinklab"), ({"closeness": 1}, r"damaged \(closeness")]
)
def test_a_record_that_cannot_be_read_is_named(evaluated, change, message):
    kit.edit_json(evaluated.workspace / "records" / "tiny-int8" / "evaluate.json", **change)
    with pytest.raises(shrinklab.LabError, match=f"evaluate.json.*{message}"):
        shrinklab.upload(evaluated)
