import json
import subprocess
import sys

import kit
import pytest

from shrinklab.config import sources
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.storage.atomic import replacing
from shrinklab.storage.workspace import Workspace


def test_profiles_give_the_documented_defaults():
    workshop, quick = Settings.of(profile="workshop"), Settings.of()
    assert (
        workshop.output_path,
        workshop.calibration.num_calibration_samples,
        workshop.calibration.max_seq_length,
    ) == (
        "granite-int8",
        256,
        2048,
    )
    assert (workshop.evaluation.tasks, workshop.evaluation.eval_limit, workshop.evaluation.num_fewshot) == (
        ["gsm8k"],
        250,
        None,
    )
    assert (quick.lab.profile, quick.output_path) == ("quick", "smollm2-int8")
    assert quick.replace(quantization_type="INT4 ").output_path == "smollm2-int4"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"quantisation_type": "int4"}, "Did you mean 'quantization_type'"),
        ({"quantization_type": "in4"}, "Did you mean 'int4'"),
        ({"profile": "quik"}, "Did you mean 'quick'"),
        ({"group_size": 100}, "32, 64 or 128"),
        ({"max_kl": "nan"}, "max_kl cannot be"),
        ({"eval_limit": True}, "eval_limit cannot be True"),
        ({"overwrite": "maybe"}, "true or false"),
        ({"max_seq_length": 10**6}, "32768"),
        ({"output_path": "rejected"}, "keeps that folder"),
        ({"node_selector": "no equals sign"}, "key=value"),
        ({"pip_index_url": "ftp://example.com"}, "pip_index_url"),
        *(
            ({name: bad}, "letters, digits")
            for name in ("output_path", "s3_prefix")
            for bad in ("../x", "a b", "<b>", "..")
        ),
    ],
)
def test_bad_settings_are_refused_with_a_remedy(given, message):
    with pytest.raises(LabError, match=message):
        Settings.of(**given)


@pytest.mark.parametrize("url", ["https://user:hunter2@example.com/simple", "ftp://example.com/simple?key=hunter2"])
def test_a_password_in_a_refused_address_is_not_repeated(url):
    with pytest.raises(LabError) as refusal:
        Settings.of(pip_index_url=url)
    assert "hunter2" not in str(refusal.value)


def test_parameters_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (tmp_path / "s.yaml").write_text("seed: 1\neval_limit: 1\nport: 1\n")
    monkeypatch.setenv("SHRINKLAB_EVAL_LIMIT", "2")
    monkeypatch.setenv("SHRINKLAB_PORT", "2")
    settings = sources.load({"port": "3"}, tmp_path / "s.yaml")
    assert (settings.calibration.seed, settings.evaluation.eval_limit, settings.serving.port) == (1, 2, 3)


def test_overwrite_is_off_unless_a_source_turns_it_on(tmp_path, monkeypatch):
    (tmp_path / "s.yaml").write_text("overwrite: yes\n")
    assert not sources.load({}).overwrite and sources.load({}, tmp_path / "s.yaml").overwrite
    assert sources.load({"overwrite": True}).overwrite and sources.load({"overwrite": "true"}).overwrite
    monkeypatch.setenv("SHRINKLAB_OVERWRITE", "True")
    assert sources.load({}).overwrite and not sources.load({"overwrite": "false"}).overwrite


def test_a_mistyped_variable_is_refused(monkeypatch):
    monkeypatch.setenv("SHRINKLAB_METOD", "rtn")
    with pytest.raises(LabError, match="SHRINKLAB_METOD sets. Did you mean 'method'"):
        sources.load({})


def test_the_variables_of_a_service_with_a_name_like_ours_are_not_settings(monkeypatch):
    for service in ("SHRINKLAB_LOCUST", "SHRINKLAB"):
        for suffix in ("SERVICE_HOST", "SERVICE_PORT_WEB", "PORT", "PORT_8089_TCP_ADDR"):
            monkeypatch.setenv(f"{service}_{suffix}", "tcp://10.0.0.1:8089")
    monkeypatch.setenv("SHRINKLAB_LOCUST_WORKERS", "2")
    assert sources.load({}).given() == {"locust_workers": 2}


def test_every_bad_setting_is_named_at_once():
    with pytest.raises(LabError, match="method cannot be 'gtpq'.*seed cannot be -1.*port cannot be") as refusal:
        Settings.of(port="any", method="gtpq", seed=-1)
    assert str(refusal.value).count("seed") == 1


@pytest.mark.parametrize(
    "content",
    [
        b"output_path: '010'\ndampening_frac: 0.01\neval_tasks: a,b\n",
        b"\xef\xbb\xbf---\r\n# mine\r\nOutput-Path: 010\r\n\r\ndampening_frac: 1e-2\r\neval_tasks: [a, b]\r\nseed:\r\n",
        '{"output_path": "010", "dampening_frac": ".01", "eval_tasks": "a; b"}'.encode("utf-16"),
    ],
)
def test_settings_files_as_people_write_them(tmp_path, content):
    (tmp_path / "s.yaml").write_bytes(content)
    assert sources.load({}, tmp_path / "s.yaml").given() == {
        "output_path": "010",
        "dampening_frac": 0.01,
        "eval_tasks": "a,b",
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nSeed: 2", "again on line 2"),
        ("seed = 1", "name: value"),
        ("seed: {a: 1}", "nothing nested"),
        ("a: [", "not valid YAML"),
    ],
)
def test_ambiguous_settings_files_are_refused(tmp_path, content, message):
    (tmp_path / "s.yaml").write_text(content)
    with pytest.raises(LabError, match=message):
        sources.load({}, tmp_path / "s.yaml")


def test_the_home_folder_and_other_peoples_folders_are_not_workspaces(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "users" / "home"))
    for path in ("~", "~/..", "/"):
        with pytest.raises(LabError, match="home folder"):
            Workspace(Settings.of(workspace=path).workspace)
    (tmp_path / "project" / "logs").mkdir(parents=True)
    with pytest.raises(LabError, match="its own 'logs'"):
        Workspace(tmp_path / "project")


def test_a_failed_replacement_keeps_the_old_folder(tmp_path):
    with replacing(tmp_path / "model") as fresh:
        (fresh / "old").touch()
    with pytest.raises(RuntimeError), replacing(tmp_path / "model") as fresh:
        (fresh / "new").touch()
        raise RuntimeError
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "old"]


def test_help_loads_no_heavy_library():
    code = "import sys; from shrinklab.cli import parser; parser().format_help(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pydantic", "torch", "boto3", "yaml"} & set(loaded)


def test_json_is_alone_on_standard_output_and_errors_are_one_line(settings):
    result = kit.command("download", "--json", *kit.flags(**settings.given()))
    assert json.loads(result.stdout)["model_type"] == "llama"
    refused = kit.command("quantize", "-p", "metod", "rtn", check=False)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (1, "", 1)
