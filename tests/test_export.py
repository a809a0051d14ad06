"""GGUF export: what it writes is the checkpoint, in llama.cpp too, and what it cannot express is refused."""

import json
import resource
import shutil
from types import SimpleNamespace

import gguf
import kit
import numpy as np
import pytest
import tokenizers
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from safetensors.torch import load_file, save_file
from tokenizers import Regex, normalizers, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from shrinklab.data import texts
from shrinklab.errors import LabError
from shrinklab.exporting import gguf_tokenizer
from shrinklab.exporting.stage import export
from shrinklab.models import loading
from shrinklab.runtime.kit import BUNDLED
from shrinklab.serving.stage import serve
from shrinklab.storage.workspace import Workspace

TEXT = "In 18745 the RiverBank, they'd said,  ran dry.\n\n\tÉté/über 日本語: a week or two!"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("qwen2", use_sliding_window=False), tmp_path / "model")


@pytest.fixture
def llama(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "llama")


def exported(folder):
    return export(SimpleNamespace(path=folder), folder.parent / "m.gguf", Workspace(folder.parent / "w"))


def served(folder):
    return serve(SimpleNamespace(path=folder, digest=folder.name), "m", 0, Workspace(folder.parent / "w"))


def scheme(preset, targets="Linear", **weights):
    made = preset_name_to_scheme(preset, [targets]).model_dump()
    return made | {"weights": made["weights"] | weights}


def quantized(folder, *schemes, ignore=()):
    """Quantize by llmcompressor alone, so that no record says what the files hold."""
    model, groups = AutoModelForCausalLM.from_pretrained(folder), {f"group_{i}": s for i, s in enumerate(schemes)}
    recipe = QuantizationModifier(config_groups=groups, ignore=["lm_head", *ignore])
    oneshot(model=model, processor=loading.load_tokenizer(folder), recipe=recipe, pipeline="datafree")
    model.save_pretrained(folder)
    return folder


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("schemes", "ignore", "types"),
    [
        (
            [scheme("W4A16", "re:.*_attn.*proj", group_size=32), scheme("W8A16", "re:.*mlp.*proj", group_size=64)],
            [],
            "Q4_0 and Q8_0",
        ),
        ([scheme("W4A16", group_size=64)], ["re:.*down_proj"], "Q4_0 and F16"),
        ([scheme("W4A16", group_size=32, num_bits=3)], [], "Q4_0"),
        ([scheme("W4A16", group_size=16)], [], "F16"),
        ([scheme("W8A8", strategy="tensor")], [], "Q8_0"),
        ([scheme("FP8_BLOCK", block_structure=[16, 32])], [], "F16"),
        ([scheme("MXFP4A16")], [], "MXFP4"),
    ],
)
def test_any_symmetric_recipe_keeps_its_weights(folder, schemes, ignore, types):
    assert exported(quantized(folder, *schemes, ignore=ignore)).weights == types
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(folder.parent / "m.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    for name, weight in loading.load_model(folder).named_parameters():
        if name.endswith("proj.weight"):
            tensor = found[names.get_name(name, (".weight",))]
            ours, rounded = gguf.dequantize(tensor.data, tensor.tensor_type), tensor.tensor_type.name == "F16"
            np.testing.assert_allclose(ours, weight.float(), rtol=rounded * 2**-11, atol=rounded * 2**-25)


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [(scheme("W4A16", group_size=32, symmetric=False), "zero points"), (scheme("NVFP4A16"), "NVFP4")],
)
def test_a_recipe_that_gguf_cannot_express_is_refused(folder, recipe, cause):
    with pytest.raises(LabError, match=f"GGUF cannot express .*{cause}"):
        exported(quantized(folder, recipe))
    assert not list(folder.parent.glob("*.gguf"))


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("config", "tensors", "cause"),
    [
        ({}, {f"{UP}.weight_g_idx": torch.zeros(64)}, "activation order"),
        ({}, {f"{UP}.rotation.weight": torch.eye(64)}, f"no place for {UP}.rotation.weight"),
        ({"quantization_config": {"transform_config": {"config_groups": {}}}}, {}, "transforms"),
        ({}, {f"{UP}.weight": None}, f"lack {UP}.weight"),
        ({}, {f"{UP}.weight": torch.full((192, 64), torch.nan)}, "NaN"),
        ({"tie_word_embeddings": False}, {}, "lack lm_head.weight"),
        ({"intermediate_size": 128}, {}, r"gate_proj.weight has the shape \[192, 64\], where config.json"),
        ({"num_hidden_layers": 1}, {}, "no place for model.layers.1"),
        ({"vocab_size": 600}, {}, "tokenizer has 640 tokens"),
        ({"hidden_act": "gelu"}, {}, "not gelu"),
        ({"model_type": "qwen3", "attention_bias": True}, {}, "attention_bias"),
        ({"model_type": "mixtral"}, {}, "not mixtral"),
    ],
)
def test_files_that_disagree_or_hold_more_are_refused(llama, config, tensors, cause):
    kit.edit_json(llama / "config.json", **config)
    edit_tensors(llama, tensors)
    with pytest.raises(LabError, match=cause):
        exported(llama)


def test_tensors_that_llama_cpp_does_not_read_are_named(llama, capsys):
    edit_tensors(llama, {"mtp.fc.weight": torch.eye(4), "model.layers.0.self_attn.k_scale": torch.ones(1)})
    exported(llama)
    assert "does not read them: each k_scale, mtp.fc.weight." in capsys.readouterr().err


def test_weights_beyond_float16_are_kept_in_float32(llama):
    edit_tensors(llama, {f"{UP}.weight": torch.full((192, 64), 2.0**17, dtype=torch.bfloat16)})
    assert exported(llama).weights == "F16 and F32"


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_full_disk_is_named_and_the_earlier_file_stays(llama, monkeypatch, foreseen):
    before, limits = exported(llama).path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    if foreseen:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100_000))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(LabError, match="Cannot write .*m.gguf: .* Free some space"):
            exported(llama)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in llama.parent.glob("*.gguf")] == [before]


def test_every_end_token_ends_a_reply(llama):
    ends = [300, 301, 302, 303, 304]
    kit.edit_json(llama / "generation_config.json", eos_token_id=ends)
    with served(llama) as server:
        asks = [{"prompt": "Hi", "max_tokens": 3, "logit_bias": [[token, 100]]} for token in (1, *ends, 305)]
        assert [server.complete(ask)["choices"][0]["finish_reason"] for ask in asks] == ["stop"] * 6 + ["length"]


@pytest.mark.parametrize(
    ("generation", "cause"),
    [
        ({"eos_token_id": list(range(1, 8))}, "this model has 7"),
        ({"eos_token_id": [1, 5000]}, "token 5000, which the model lacks"),
        ({"stop_strings": ["User:"]}, "at the text 'User:'"),
    ],
)
def test_an_ending_that_gguf_cannot_hold_is_refused(llama, generation, cause):
    kit.edit_json(llama / "generation_config.json", **generation)
    with pytest.raises(LabError, match=cause):
        exported(llama)


def give_tokenizer(folder, *steps, normalizer=None, wrap="<s> $A", **options):
    """Train a tokenizer on whole lines, so that a wrong way of cutting text into words gives other tokens."""
    spaced = options.get("byte_fallback")
    raw = tokenizers.Tokenizer(tokenizers.models.BPE(**options))
    raw.pre_tokenizer = steps[-1] if spaced else pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    special = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256) if spaced)]
    alphabet = [] if spaced else pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=760, special_tokens=special, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    rows = map(texts.as_text, texts.read_rows(str(BUNDLED / "calibration.jsonl"), ""))
    raw.train_from_iterator([*rows, *[TEXT.replace("日本語", "")] * 40], trainer)
    description = json.loads(raw.to_str())
    description["added_tokens"] = description["added_tokens"][:2]
    if spaced:  # as in Llama 2, where ids do not give the order of merges
        description["model"]["vocab"] = {
            k: v if v < 400 else 1159 - v for k, v in description["model"]["vocab"].items()
        }
    raw = tokenizers.Tokenizer.from_str(json.dumps(description))
    raw.pre_tokenizer, raw.normalizer = pre_tokenizers.Sequence(list(steps)), normalizer
    raw.post_processor = tokenizers.processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 0), ("</s>", 1)])
    PreTrainedTokenizerFast(tokenizer_object=raw, bos_token="<s>", eos_token="</s>").save_pretrained(folder)


def byte_level(*rules):
    known = {"digits": pre_tokenizers.Digits(individual_digits=True)}
    steps = [known.get(rule) or pre_tokenizers.Split(Regex(rule), "isolated") for rule in rules if rule != "words"]
    return [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="words" in rules)]


TOKENIZERS = {
    **{
        name: (byte_level(*rules), {"ignore_merges": whole})
        for (rules, whole), name in gguf_tokenizer.SPLITTING.items()
    },
    "with EOS": (byte_level("words"), {"wrap": "$A </s>"}),
    **{
        f"sentencepiece {prefix}": (
            [pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)],
            {"byte_fallback": True},
        )
        for prefix in ("always", "never")
    },
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_llama_cpp_gives_the_tokenizers_own_tokens(llama, kind):
    steps, options = TOKENIZERS[kind]
    give_tokenizer(llama, *steps, **options)
    text = f"{TEXT}</s>{texts.as_text(texts.read_rows(str(BUNDLED / 'heldout.jsonl'), '')[0])}"
    with served(llama) as server:
        ids = server.request("/tokenize", {"content": text, "add_special": True}).json()["tokens"]
    assert ids == loading.load_tokenizer(llama)(text).input_ids


@pytest.mark.parametrize(
    ("steps", "options", "cause"),
    [
        (byte_level("words"), {"normalizer": normalizers.Lowercase()}, "normalizes text by Lowercase"),
        ([pre_tokenizers.ByteLevel(add_prefix_space=True)], {}, "puts a space before"),
        (byte_level(r"\p{L}+|\p{N}{1,3}|."), {}, "a rule that the export does not know"),
        (byte_level("words"), {"wrap": "<s> <s> $A"}, "other than its BOS and EOS"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_follow_is_refused(llama, steps, options, cause):
    give_tokenizer(llama, *steps, **options)
    with pytest.raises(LabError, match=cause):
        exported(llama)


def test_every_chat_template_is_carried_over(llama):
    tokenizer = loading.load_tokenizer(llama)
    tokenizer.chat_template = {"default": kit.TEMPLATE, "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(llama)
    fields = gguf.GGUFReader(exported(llama).path).fields
    assert [fields[f"tokenizer.chat_template{end}"].contents() for end in ("", ".tool_use")] == [
        kit.TEMPLATE,
        "{{ tools }}",
    ]


@pytest.mark.parametrize(
    ("layout", "changes", "recipe"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}, scheme("MXFP4A16")),
        ("granite", {"attention_bias": True, "mlp_bias": True}, scheme("W8A16", group_size=32)),
    ],
)
def test_llama_cpp_agrees_with_transformers_on_biases_and_other_formats(tmp_path, layout, changes, recipe):
    folder = quantized(kit.make_model(tmp_path / "model", layout, **changes), recipe)
    ids = loading.load_tokenizer(folder)(TEXT).input_ids
    with served(folder) as server:
        answer = server.request(
            "/completion", {"prompt": ids, "n_predict": 1, "n_probs": 20, "logit_bias": [[ids[1], 100]]}
        )
        top = answer.json()["completion_probabilities"][0]["top_logprobs"]
    logits = loading.load_model(folder).float()(torch.tensor([ids])).logits[0, -1]
    expected = logits.log_softmax(-1)[[each["id"] for each in top]]
    torch.testing.assert_close(torch.tensor([each["logprob"] for each in top]), expected, atol=0.1, rtol=0)
