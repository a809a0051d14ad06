"""The kit deletes only what it wrote, and follows no link."""

import json
import shutil

import kit
import pytest
import servers

from shrinklab import prepare_quantization, quantize, upload
from shrinklab.classroom.reset import reset
from shrinklab.errors import LabError
from shrinklab.runtime import digests
from shrinklab.runtime import kit as own
from shrinklab.storage.atomic import recover, replacing
from shrinklab.storage.workspace import Workspace


@pytest.fixture(autouse=True)
def no_checkout(tmp_path, monkeypatch):
    """A reset puts notebooks back, so it must never see the real checkout."""
    monkeypatch.setattr(own, "ROOT", tmp_path)


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return [folder / name for name in names]


def intact(paths):
    return all(path.read_text() == "mine" for path in paths)


def test_reset_leaves_the_users_files_and_copies_and_says_why(evaluated):
    root = evaluated.workspace
    copies = [shutil.copytree(root / part / "tiny-int8", root / part / "my-backup") for part in ("models", "records")]
    before = [digests.of_folder(copy) for copy in copies]
    mine = plant(
        root,
        *("logs/training.log", "cache/embeddings.npy", "reports/my-backup.html", "runs/mine.gguf"),
        *("runs/03_quantize.ipynb", "runs/exp/done.json", "runs/pipeline/notes.txt", "records/exp/evaluate.json"),
        *("records/tiny-int8/tune/notes.txt", "records/tiny-int8/load-test/notes.txt", "records/exp2/winner.yaml"),
        *("models/tiny-int8/README.md", "models/tiny-int8/.git/HEAD", "models/tiny-int8/config.json"),
    )
    (listed,), (removed,) = (reset(evaluated, None, really, files_only=True) for really in (False, True))
    assert listed == removed and not removed.problems and intact(mine)
    assert [digests.of_folder(copy) for copy in copies] == before
    assert not (root / "models/tiny-int8/model.safetensors").exists() and not list(
        root.glob("records/tiny-int8/*.json")
    )
    assert [path.name for path in (root / "cache").iterdir()] == ["embeddings.npy"]
    reasons = dict(line.split(": ", 1) for line in removed.left)
    assert all(any(path.is_relative_to(place) for place in reasons) for path in mine + copies)
    assert "changed since" in reasons[str(mine[-1])] and "a copy" in reasons[str(copies[0])]


@pytest.mark.parametrize(
    "name", ["models/tiny-int8", "models", "logs", "cache", "records", "records/tiny-int8", "logs/libraries.log"]
)
def test_reset_follows_no_link(evaluated, tmp_path, name):
    link, outside = evaluated.workspace / name, tmp_path / "outside"
    outside.mkdir()
    link.symlink_to(shutil.move(link, outside))
    before = digests.of_folder(outside)
    (row,) = reset(evaluated, None, really=True, files_only=True)
    assert not row.problems and link.is_symlink() and digests.of_folder(outside) == before != {}
    assert any(line.startswith(f"{link}: a link") for line in row.left)


def test_reset_leaves_whole_another_checkpoint_that_was_put_under_a_recorded_name(evaluated):
    folder = Workspace(evaluated.workspace).model("tiny-int8")
    kit.edit_json(folder / "shrinklab.json", versions={})
    before = digests.of_folder(folder)
    reset(evaluated, None, really=True, files_only=True)
    assert digests.of_folder(folder) == before


def test_reset_removes_executed_lessons_but_not_copies_of_them(settings):
    run = Workspace(settings.workspace).folder("runs") / "03_quantize.ipynb"
    run.write_text(json.dumps({"metadata": {"papermill": {"output_path": str(run)}}}))
    copy = shutil.copy(run, Workspace(settings.workspace).folder("runs", "keep") / run.name)
    assert reset(settings, None, really=True, files_only=True)[0].items == [str(run)] and copy.exists()


@pytest.mark.slow
def test_the_command_lists_what_it_leaves_in_the_bucket(evaluated, s3):
    upload(evaluated)
    for key in ("tiny-int8/notes.txt", "data/a", "data/b"):
        servers.put(s3, key)
    shown = kit.command("reset", *kit.flags(**evaluated.given())).stdout.partition("you: leaves")[2]
    assert f"{s3.bucket}/data/: no manifest" in shown and "tiny-int8/notes.txt: no manifest" in shown
    assert "base models stay" in shown and "safetensors" not in shown


@pytest.mark.slow
def test_quantizing_again_keeps_hidden_files_the_users_card_and_edits(evaluated):
    folder = Workspace(evaluated.workspace).model("tiny-int8")
    mine = plant(folder, ".git/objects/ab/cd", ".gitattributes", "README.md")
    plant(folder, "generation_config.json")
    for observer in ("minmax", "mse"):
        assert quantize(evaluated, method="rtn", observer=observer).plan.observer == observer and intact(mine)
    (kept,) = (path for path in (evaluated.workspace / "backups").rglob("*") if path.is_file())
    assert kept.name == "generation_config.json" and intact([kept])
    reset(evaluated, None, really=True, files_only=True)
    assert quantize(evaluated, method="rtn", output_path="tiny-int8").path == folder and intact(mine)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_nothing_is_quantized_over_a_link(evaluated, tmp_path, name):
    link = Workspace(evaluated.workspace).model("tiny-int8") / name
    link.symlink_to(shutil.move(link, tmp_path / "outside"))
    with pytest.raises(LabError, match="is a link|is not the kit's"):
        prepare_quantization(evaluated, method="rtn")


def test_hidden_files_survive_a_replacement_that_was_killed_after_the_swap(tmp_path):
    plant(tmp_path / ".model.shrinklab-old", ".git/HEAD", "templates/.notes", "weights")
    plant(tmp_path / "model", "new")
    recover(tmp_path / "model")
    assert intact([tmp_path / "model" / name for name in (".git/HEAD", "templates/.notes")])
    assert [path.name for path in tmp_path.iterdir()] == ["model"] and not (tmp_path / "model" / "weights").exists()


def test_a_link_that_the_last_release_left_beside_a_model_blocks_nothing(tmp_path):
    outside = plant(tmp_path / "outside", "weights", ".git/HEAD")
    plant(tmp_path / "model", "old")
    (tmp_path / ".model.shrinklab-old").symlink_to(tmp_path / "outside")
    with replacing(tmp_path / "model") as fresh:
        plant(fresh, "new")
    assert intact([*outside, tmp_path / "model" / "new"])


def test_a_discarded_folder_leaves_a_backup_only_of_what_the_user_put_there(tmp_path):
    workspace = Workspace(tmp_path / "w")
    for name, added in (("plain", []), ("touched", ["notes/a.txt"])):
        folder = workspace.folder("base", name)
        plant(folder, *added)
        workspace.discard(folder, plant(folder, "config.json", "templates/a.jinja"))
    assert not list(workspace.root.glob("base/*"))
    assert [path.name for path in workspace.root.glob("backups/**/*.*")] == ["a.txt"]
