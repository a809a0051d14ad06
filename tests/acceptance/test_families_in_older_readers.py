"""The readers in an older vLLM that serves a family must understand its checkpoints as the kit's own libraries do."""

import json

import kit
import pytest
from conftest import SMALL
from family_checks import WITH_A_ROW
from readers import read
from test_readers import readings  # noqa: F401
from transformers import AutoTokenizer

from shrinklab import quantize
from shrinklab.errors import LabError
from shrinklab.models.families import FAMILIES
from shrinklab.serving import vllm_options

pytestmark = pytest.mark.slow
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
CHANGES = {"granitemoehybrid": {"position_embedding_type": "rope"}}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    made, root = {}, tmp_path_factory.mktemp("readers")
    for family in WITH_A_ROW:
        source = kit.make_model(root / family, family, **CHANGES.get(family, {}))
        if family in ("qwen2_vl", "qwen2_5_vl"):  # vLLM 0.8's transformers reads only the top, and would build a 72B
            text = json.loads((source / "config.json").read_text())["text_config"]
            kit.edit_json(source / "config.json", **{name: text[name] for name in SIZES})
        AutoTokenizer.from_pretrained(source).save_pretrained(source)  # some families get their own word splitting
        folder = quantize(**SMALL, workspace=root / "workspace", model_id=source, method="rtn", output_path=family).path
        made[family] = folder, read.understood(folder)
    return made


@pytest.mark.parametrize("family", WITH_A_ROW)
def test_an_older_vllm_reads_the_family_as_the_kit_does_or_the_kit_names_a_later_one(checkpoints, readings, family):  # noqa: F811
    (release, understood), (folder, ours) = readings, checkpoints[family]
    if release < FAMILIES[family].vllm_since:
        with pytest.raises(LabError, match="or later"):
            vllm_options.require_servable("int8", None, release, json.loads((folder / "config.json").read_text()))
    else:
        assert understood[family] == ours
