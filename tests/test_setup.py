"""`make setup`, the choice of lock, and the check of a machine that has a GPU."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from types import SimpleNamespace

import kit
import machines
import pytest
import uv

from shrinklab.errors import LabError
from shrinklab.runtime import device, locks, nvidia, uv_settings
from shrinklab.workflows import check_machine, preflight

EVERY_LOCK = [lock for build in locks.BUILDS for lock in (build.kit_lock, build.vllm_lock)]


@pytest.mark.parametrize(
    ("driver", "lock"),
    [
        (None, "requirements.txt"),
        ("595.45.04", "requirements.txt"),
        ("580.65.06", "requirements.txt"),
        ("579.99", "requirements-cuda12.txt"),
        ("525.60.13", "requirements-cuda12.txt"),
    ],
)
def test_the_lock_follows_the_driver(monkeypatch, tmp_path, driver, lock):
    machines.nvidia_smi(monkeypatch, tmp_path, driver)
    assert locks.for_this_machine() == kit.ROOT / lock and locks.for_this_machine() in locks.ALL


def test_choosing_needs_only_the_standard_library(monkeypatch, tmp_path):
    machines.nvidia_smi(monkeypatch, tmp_path, "550.127.08")
    code = "from shrinklab.runtime import locks; print(locks.for_this_machine().name)"
    bare = subprocess.check_output([sys.executable, "-E", "-S", "-c", code], cwd=kit.ROOT / "helpers", text=True)
    assert bare == "requirements-cuda12.txt\n"


@pytest.mark.parametrize("build", locks.BUILDS, ids=lambda build: build.cuda)
def test_each_lock_holds_one_cuda(build):
    for lock in (build.kit_lock, build.vllm_lock):
        assert [name for name in locks.pins(lock) if "nvidia-cudnn-cu" in name] == [f"nvidia-cudnn-cu{build.cuda}"]
        assert not re.search("://|^-", lock.read_text(), re.MULTILINE)


def test_the_kits_locks_differ_only_in_torch_and_the_wheel_has_every_lock():
    new, old = (locks.pins(lock).items() for lock in locks.ALL)
    assert all(re.match("torch$|triton$|nvidia-|cuda-", name) for name, _ in new ^ old)
    project = tomllib.loads((kit.ROOT / "pyproject.toml").read_text())
    shipped = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]
    assert all(shipped[lock.name] == f"shrinklab/kit/{lock.name}" for lock in EVERY_LOCK)


def test_uv_gets_pips_indexes_and_certificates(monkeypatch, tmp_path):
    machines.without_package_settings(monkeypatch)
    (tmp_path / "pip.conf").write_text(
        "[global]\nindex-url = https://a.invalid/\ncert = /ca.pem\nfind-links =\n  /one\n  /two\n"
        "[install]\nindex-url = https://b.invalid/?x=1\n"
    )
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.setenv("PIP_CERT", "/other.pem")
    options, variables = uv_settings.from_pip()
    assert options == ["--cert", "/other.pem"]
    assert (variables["UV_DEFAULT_INDEX"], variables["UV_FIND_LINKS"]) == ("https://b.invalid/?x=1", "/one,/two")
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://c.invalid/")
    assert "UV_DEFAULT_INDEX" not in uv_settings.from_pip()[1]


@pytest.fixture
def clone(monkeypatch, tmp_path):
    """The kit's set-up code with two tiny locks, whose packages share a file as NVIDIA's do."""
    root = tmp_path / "clone"
    for folder in ("helpers", "tools"):
        shutil.copytree(kit.ROOT / folder, root / folder)
    shutil.copy(kit.ROOT / "Makefile", root)
    with machines.package_index(monkeypatch, tmp_path / "index") as index:
        real_uv = f"import os, sys\ndef main(): os.execv({uv.find_uv_bin()!r}, sys.argv)"
        machines.wheel(index, "uv", "1", {"run_uv.py": real_uv}, "uv = run_uv:main")
        machines.wheel(index, "ipykernel", "1", {"ipykernel.py": "print('kernel registered')"})
        for build in locks.BUILDS:
            machines.wheel(index, f"libraries-cu{build.cuda}", "1", {"libraries.py": f"print({build.cuda})"})
            (root / build.kit_lock.name).write_text(f"ipykernel==1\nlibraries-cu{build.cuda}==1\nuv==1\n")
        built = machines.wheel(index, "shrinklab", "1", {})
        (root / "backend.py").write_text(
            f"import shutil\ndef build_editable(to, *_): shutil.copy({str(built)!r}, to); return {built.name!r}"
        )
        (root / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="backend"\nbackend-path=["."]')
        yield root


def make_setup(root):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "PYTHONPATH"))}
    command = ["make", "setup", f"PYTHON={sys.executable}"]
    return subprocess.run(command, cwd=root, env=variables, capture_output=True, text=True)


@pytest.mark.slow
def test_setup_installs_for_the_driver_and_again_when_that_changes(clone, monkeypatch, tmp_path):
    for driver, cuda in (("550.127.08", 12), ("580.95.05", 13)):
        machines.nvidia_smi(monkeypatch, tmp_path / "bin", driver)
        result = make_setup(clone)
        assert result.returncode == 0 and "kernel registered" in result.stdout, result.stderr
        assert subprocess.check_output([clone / ".venv/bin/python", "-m", "libraries"], text=True) == f"{cuda}\n"
        assert make_setup(clone).stdout == ""
    listed = subprocess.check_output([clone / ".venv/bin/pip", "list"], text=True)
    assert "libraries-cu13" in listed and "libraries-cu12" not in listed and "shrinklab" in listed

    (clone / "requirements.txt").write_text("libraries-cu13==2\nuv==1\n")
    failed = make_setup(clone)
    assert failed.returncode and "PIP_INDEX_URL" in failed.stderr and not (clone / ".venv/.ready").exists()


def test_an_old_driver_gets_a_plain_message_before_anything_is_installed(clone, monkeypatch, tmp_path):
    machines.nvidia_smi(monkeypatch, tmp_path / "bin", "470.256.02")
    result = make_setup(clone)
    assert result.returncode and result.stderr.startswith("This machine's NVIDIA driver is 470")
    assert "525 or later" in result.stderr and not (clone / ".venv").exists()


def test_a_gpu_that_torch_cannot_use_fails_the_check(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "has_gpu", lambda: False)
    machines.nvidia_smi(monkeypatch, tmp_path, "550.127.08")
    (line,) = preflight.run_all({"GPU": lambda: check_machine.check_gpu("quick", "int8")})
    assert line.blocking and re.search("NVIDIA L4, driver 550.*requirements-cuda12.txt.*make setup", line.detail)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert check_machine.check_gpu("quick", "int8").startswith("none")


@pytest.mark.parametrize(("visible", "names"), [("1", "T"), ("GPU-1a,0", "TN"), ("-1", ""), ("MIG-5f", "N")])
def test_only_visible_cards_count(monkeypatch, tmp_path, visible, names):
    machines.nvidia_smi(monkeypatch, tmp_path, cards=[machines.L4, machines.T4])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert "".join(card.name[0] for card in nvidia.cards()) == names


@pytest.fixture
def t4(monkeypatch, tmp_path):
    """A T4 as torch describes it, on a machine with Python's headers and no programs."""
    monkeypatch.setattr(device, "has_gpu", lambda: True)
    monkeypatch.setattr(device, "gpu", lambda: SimpleNamespace(name="Tesla T4", capability=(7, 5), is_amd=False))
    monkeypatch.setattr(sysconfig, "get_path", lambda _: tmp_path)
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)


def test_a_gpu_needs_a_compiler_and_pythons_headers(t4, monkeypatch, tmp_path):
    with pytest.raises(LabError, match="Triton.*no gcc or clang"):
        check_machine.check_gpu("workshop", "int8")
    machines.put_on_path(monkeypatch, tmp_path, "gcc", "")
    (tmp_path / "Python.h").unlink()
    with pytest.raises(LabError, match="Triton.*Python.h"):
        check_machine.check_gpu("workshop", "int8")


def test_the_check_names_the_vllm_that_a_card_needs(t4, monkeypatch, tmp_path):
    machines.put_on_path(monkeypatch, tmp_path, "clang", "")
    line = check_machine.check_gpu("workshop", "int4")
    assert "int8: yes, int4: yes (from vLLM 0.13), fp8: weights only (from vLLM 0.16)" in line
