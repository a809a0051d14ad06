"""torch's threads follow the cores that the process has, and give way to other processes."""

import json
import os
import re
import subprocess
import sys

import kit
import pytest
import torch

from shrinklab.models import loading
from shrinklab.runtime import programs

VARIABLES = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def run(code, **variables):
    env = {name: value for name, value in os.environ.items() if name not in VARIABLES} | variables
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torch uses GNU OpenMP on Linux only")
def test_torchs_openmp_runtime_spins_briefly():
    shown = run("import shrinklab, torch", OMP_DISPLAY_ENV="verbose").stderr
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", shown)) == {"200"}


@pytest.mark.parametrize(("name", "value", "spins"), [("OMP_WAIT_POLICY", "ACTIVE", None), ("GOMP_SPINCOUNT", "7", 7)])
def test_the_users_way_of_waiting_is_kept(name, value, spins):
    assert run("import os, shrinklab; print(os.getenv('GOMP_SPINCOUNT'))", **{name: value}).stdout == f"{spins}\n"


@pytest.mark.parametrize("path", sorted((kit.ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_no_notebook_imports_torch_before_the_kit(path):
    code = "\n".join("".join(c["source"]) for c in json.loads(path.read_bytes())["cells"] if c["cell_type"] == "code")
    imported = re.findall(r"^(?:from|import) (shrinklab|torch|transformers|llmcompressor)", code, re.M)
    assert imported[0] == "shrinklab"


@pytest.mark.parametrize(("variable", "cores", "expected"), [(None, 3, [3]), (None, 128, []), (VARIABLES[2], 3, [])])
def test_loading_a_model_limits_threads_to_the_usable_cores(tiny, monkeypatch, variable, cores, expected):
    folder, calls = tiny(), []
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "64")
    monkeypatch.setattr(programs, "usable_cores", lambda: cores)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    loading.load_model(folder)
    assert calls == expected
