"""A source model that a later stage would fail on is refused at the start, and a sound one is not."""

import json
import shutil

import kit
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from shrinklab import download, quantize
from shrinklab.errors import LabError
from shrinklab.models import loading, model_folder, soundness
from shrinklab.models.download import paths
from shrinklab.storage.workspace import Workspace

EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def copy(tiny, tmp_path):
    return lambda *kind, **changes: shutil.copytree(tiny(*kind, **changes), tmp_path / "copy")


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(("dtype", "value"), [("bfloat16", "nan"), ("float16", "inf"), ("float32", "-inf")])
def test_a_weight_that_is_not_finite_is_named(settings, copy, dtype, value):
    folder = copy(dtype=dtype)
    edit_tensors(folder, lambda tensors: tensors[UP][-1, -1].fill_(torch.finfo(tensors[UP].dtype).min))
    download(settings, model_id=folder)
    edit_tensors(folder, lambda tensors: tensors[UP][-1, -1].fill_(float(value)))
    with pytest.raises(LabError, match=f"{UP} in .*model.safetensors holds NaN or infinite"):
        quantize(settings, model_id=folder, method="rtn")


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"num_hidden_layers": 1}, "num_hidden_layers 1, but the weights have 2 blocks"),
        ("config.json", {"num_hidden_layers": 3}, "num_hidden_layers 3, but the weights have 2 blocks"),
        ("config.json", {"vocab_size": 800}, r"vocab_size 800, but model.embed_tokens.weight has the shape \[768, 64"),
        ("config.json", {"intermediate_size": 128}, "intermediate_size 128, but .*down_proj"),
        ("config.json", {"num_key_value_heads": 4}, "num_key_value_heads 4 and head_dim 16, but .*k_proj"),
        ("config.json", {"pad_token_id": 768}, "/config.json has pad_token_id 768"),
        ("generation_config.json", {"eos_token_id": [1, 9000]}, "generation_config.json has eos_token_id 9000"),
    ],
)
def test_a_setting_that_the_weights_contradict_is_named_by_the_download(settings, copy, file, change, message):
    kit.edit_json((folder := copy()) / file, **change)
    with pytest.raises(LabError, match=message):
        download(settings, model_id=folder)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("phi3", {"num_hidden_layers": 1}, r"stores model.layers.1\..*no place for it"),
        ("phi3", {"intermediate_size": 128}, r"down_proj.weight the shape \[64, 128\], but it is stored as \[64, 192"),
        ("qwen2", {"model_type": "llama"}, r"stores model.layers.0.self_attn.k_proj.bias"),
        ("llama", {"tie_word_embeddings": False}, "lacks 1 tensors .* lm_head.weight"),
        ("llama", {"model_type": "homemade"}, "cannot use .*config.json"),
        ("qwen2", {"layer_types": ["full_attention"]}, "cannot use .*config.json .*layer_types"),
    ],
)
def test_any_other_disagreement_is_named_before_calibration(settings, copy, kind, change, message):
    kit.edit_json((folder := copy(kind)) / "config.json", **change)
    with pytest.raises(LabError, match=message):
        quantize(settings, model_id=folder, method="rtn")


def test_a_tokenizer_larger_than_the_embedding_is_refused_unless_by_a_placeholder(settings, copy):
    tokenizer = AutoTokenizer.from_pretrained(folder := copy(vocab_size=640))
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    download(settings, model_id=folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    with pytest.raises(LabError, match="tokenizer.json is larger .*'<pad>' has the id 641, and .* 640 rows"):
        download(settings, model_id=folder)


def test_an_index_that_the_shards_contradict_is_named(settings, copy):
    index = (folder := copy(shard="100KB")) / model_folder.INDEX
    places = json.loads(index.read_text())["weight_map"]
    kit.edit_json(index, weight_map=places | {UP: places[EMBEDDING], "model.lost.weight": places[UP]})
    with pytest.raises(LabError, match=f"index.json puts {UP} in {places[EMBEDDING]}, which lacks it"):
        download(settings, model_id=folder)
    shutil.copyfile(folder / places[UP], folder / "again.safetensors")
    kit.edit_json(index, weight_map=places | {UP: "again.safetensors"})
    with pytest.raises(LabError, match="in 2 shards"):
        download(settings, model_id=folder)


def test_an_expert_that_lacks_a_tensor_is_named(settings, copy):
    name = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    edit_tensors(folder := copy("mixtral"), lambda tensors: tensors.pop(name))
    with pytest.raises(LabError, match=f"no {name}"):
        download(settings, model_id=folder)


def test_a_tied_model_with_a_different_head_is_refused(settings, copy):
    edit_tensors(folder := copy(), lambda tensors: tensors.update({"lm_head.weight": tensors[EMBEDDING].flip(0)}))
    for stage in (lambda: download(settings, model_id=folder), lambda: loading.load_model(folder)):
        with pytest.raises(LabError, match="different lm_head.weight is stored.*tie_word_embeddings to false"):
            stage()


@pytest.mark.parametrize("tied", [True, False])
def test_a_copy_of_the_head_old_buffers_and_a_padded_vocabulary_are_sound(settings, copy, tied):
    def add(tensors):
        tensors["lm_head.weight"] = tensors[EMBEDDING].clone()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
        tensors["model.layers.0.self_attn.masked_bias"] = torch.tensor(-torch.inf)

    edit_tensors(folder := copy(), add)
    kit.edit_json(folder / "config.json", pad_token_id=-1, tie_word_embeddings=tied)
    record = quantize(settings, model_id=folder, method="rtn")
    assert record.bytes == pytest.approx(record.predicted_bytes, rel=0.005)
    assert loading.unread_tensors(loading.load_model(folder)) == []


def test_a_tensor_that_the_model_does_not_read_is_known_and_counted_whole(settings, copy):
    before = download(settings)
    extra = {name: torch.ones(64, 64).bfloat16() for name in ("mtp.fc.weight", "mtp.layers.0.mlp.up_proj.weight")}
    edit_tensors(folder := copy(), lambda tensors: tensors.update(extra))
    assert loading.unread_tensors(loading.load_model(folder)) == sorted(extra)
    assert download(settings, model_id=folder).predicted_bytes["int8"] == before.predicted_bytes["int8"] + 4 * 64 * 64


def test_the_checks_run_once_for_each_download_and_also_for_one_that_a_release_made(settings, monkeypatch):
    calls = []
    monkeypatch.setattr(soundness, "require_sound", calls.append)
    assert download(settings) == download(settings) and len(calls) == 1
    kit.edit_json(paths(settings.model, Workspace(settings.workspace))[1], checked=False)
    assert download(settings) == download(settings) and len(calls) == 2
