"""The readers in a cluster's older vLLM must understand each kind of checkpoint as the kit's own libraries do."""

import itertools
import json
import os
import subprocess
import sysconfig
from pathlib import Path

import kit
import pytest
from readers import read
from transformers import AutoTokenizer

from shrinklab import quantize
from shrinklab.config.schemes import SCHEMES
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.models.families import FAMILIES
from shrinklab.runtime import environments, locks
from shrinklab.runtime.kit import MATERIALS
from shrinklab.serving import vllm_options

pytestmark = pytest.mark.slow

LOCKS = sorted(Path(read.__file__).parent.glob("vllm-*.txt"))
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 5e6}  # transformers 4 assumes 10,000 where it finds none
SCALED = {"rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e6},
    "sliding_attention": PLAIN_ROPE,
}


def as_transformers_4_saves(*without):
    """Return a function that rewrites a model's folder in the form of most of the Hub's, less some keys."""

    def rewrite(folder):
        config = json.loads((folder / "config.json").read_text())
        rope = config.pop("rope_parameters")
        config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in without}))
        tokenizer = folder / "tokenizer_config.json"
        tokenizer.write_text(tokenizer.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))

    return rewrite


def with_a_special_token(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    tokenizer.save_pretrained(folder)


def case(family="llama", scheme="int8", method="rtn", rewrite=None, **changes):
    return family, {"quantization_type": scheme, "method": method}, rewrite, {"rope_parameters": PLAIN_ROPE, **changes}


DENSE = [name for name, family in FAMILIES.items() if family.is_dense_llama]
RECIPES = itertools.product(("int8", "int4", "fp8"), ("matched", "gptq", "awq", "rtn"))
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "num_hidden_layers": 1}
# Each of these is served only from some release on, or may be.
NEWER = {
    **{name: {"quantization_type": name} for name, row in SCHEMES.items() if "matched" not in row.methods},
    **{path.stem: {"recipe": path} for path in sorted((MATERIALS / "03").glob("*.yaml"))},
    "kv-cache": {"kv_cache": "fp8", "method": "rtn"},
}
CASES = {
    f"{scheme}-{method}-{family}": case(family, scheme, method, as_transformers_4_saves())
    for (scheme, method), family in zip(RECIPES, itertools.cycle(DENSE))
} | {
    "no-tie": case(rewrite=as_transformers_4_saves("tie_word_embeddings"), tie_word_embeddings=False),
    "no-dtype": case(rewrite=as_transformers_4_saves("torch_dtype"), rope_parameters=LLAMA3_ROPE),
    **{f"transformers-5-{family}": case(family) for family in [*DENSE, "gemma2"]},
    "transformers-5-llama3-rope": case(rope_parameters=LLAMA3_ROPE),
    "transformers-5-yarn": case("qwen2", rope_parameters={"rope_type": "yarn", **SCALED}),
    "transformers-5-gemma3": case("gemma3_text", rope_parameters=GEMMA3_ROPE, num_hidden_layers=6, layer_types=None),
    "transformers-5-special-token": case(rewrite=with_a_special_token),
    **{name: ("llama", recipe, None, {"rope_parameters": PLAIN_ROPE, **WIDE}) for name, recipe in NEWER.items()},
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each case's folder, and what the kit's own libraries understand of it."""
    made, root = {}, tmp_path_factory.mktemp("readers")
    small = {"profile": "quick", "max_seq_length": 64, "num_calibration_samples": 12, "workspace": root / "workspace"}
    for name, (family, recipe, rewrite, changes) in CASES.items():
        source = kit.make_model(root / name, family, **changes)
        if family == "qwen2":  # transformers 5 gives it Qwen's way of splitting words, whatever its files say
            AutoTokenizer.from_pretrained(source).save_pretrained(source)
        if rewrite:
            rewrite(source)
        folder = quantize(Settings.of(**small, **recipe, model_id=source, output_path=name)).path
        ours = read.understood(folder)
        tied = {"tied": False} if "spinquant" in name else {}
        assert ours | {"formats": None} == read.understood(source) | {"dtype": "torch.bfloat16"} | tied, name
        made[name] = folder, ours
    return made


@pytest.fixture(scope="module", params=LOCKS, ids=lambda lock: lock.stem)
def readings(request, checkpoints, tmp_path_factory):
    """A release, and what its readers understand of each case. Their environment borrows torch from this one."""
    folder = environments.install(request.param, request.param.stem, tmp_path_factory.mktemp("uv") / "install.log")
    borrowing = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})"
    program = f"{borrowing}; import runpy; runpy.run_path({read.__file__!r}, run_name='__main__')"
    command = [folder / "bin" / "python", "-c", program, *(path for path, _ in checkpoints.values())]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert result.returncode == 0, result.stderr[-3000:]
    output = json.loads(result.stdout.splitlines()[-1])
    assert output["versions"].items() <= locks.pins(request.param).items()
    release = tuple(map(int, request.param.stem.removeprefix("vllm-").split(".")))
    return release, dict(zip(checkpoints, output["read"], strict=True))


@pytest.mark.parametrize("name", CASES)
def test_an_older_vllm_reads_the_checkpoint_as_the_kit_does_or_the_kit_names_a_later_one(checkpoints, readings, name):
    (release, understood), (folder, ours) = readings, checkpoints[name]
    try:
        vllm_options.require_servable("custom", None, release, json.loads((folder / "config.json").read_text()))
    except LabError as error:
        assert name in NEWER and "or later" in str(error)
    else:
        assert "refused" not in understood[name], understood[name]["refused"]
        assert understood[name] == ours
