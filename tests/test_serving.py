import os
import signal
import socket
import subprocess
import sys

import gguf
import kit
import numpy as np
import openai
import psutil
import pytest
import torch
from compressed_tensors.quantization import disable_quantization

from shrinklab import export, quantize, serve
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.models import loading
from shrinklab.runtime import programs

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_exported_weights_dequantize_to_the_checkpoints(settings, tiny, tmp_path, scheme):
    settings = settings.replace(model_id=tiny("qwen2"), quantization_type=scheme)
    model = loading.load_model(quantize(settings).path)
    assert export(tmp_path / "m.gguf", settings).weights == f"Q{scheme[-1]}_0"
    exported = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            tensor = exported[names.get_name(name, (".weight",))]
            assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), weight.numpy())


@pytest.mark.parametrize(
    ("layout", "scheme"), [("llama", "int4"), ("granite", "int8"), ("qwen2", "fp8"), ("qwen3", "int4")]
)
def test_the_engine_agrees_with_transformers(settings, tmp_path, layout, scheme):
    changes = {"llama": {"rope_parameters": LLAMA3_ROPE}, "qwen2": {"use_sliding_window": False}}.get(layout, {})
    folder = kit.make_model(tmp_path / "m", layout, **changes)
    settings = settings.replace(model_id=folder, quantization_type=scheme, port=0)
    model, text = (
        loading.load_model(quantize(settings).path),
        "In 1874 the river, they said, ran dry for a week or two.",
    )
    with serve(settings) as server:
        ids = server.request("/tokenize", {"content": text, "add_special": True}).json()["tokens"]
        answer = server.request(
            "/completion", {"prompt": ids, "n_predict": 1, "n_probs": 20, "logit_bias": [[ids[1], 100]]}
        ).json()
    assert ids == loading.load_tokenizer(folder)(text).input_ids
    top = answer["completion_probabilities"][0]["top_logprobs"]
    model.apply(disable_quantization)  # the engine takes the weights, and leaves out the scheme's rounding of inputs
    expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)[[each["id"] for each in top]]
    torch.testing.assert_close(torch.tensor([each["logprob"] for each in top]), expected, atol=0.1, rtol=0)


@pytest.mark.slow
def test_the_openai_client_works(tmp_path):
    settings = Settings.of(workspace=tmp_path / "w", model_id=kit.REAL_MODEL, method="rtn", port=0)
    quantize(settings)
    with serve(settings) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        ask = {"model": "smollm2-int8", "temperature": 0, "max_tokens": 16}
        chat = {**ask, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
        assert [model.id for model in client.models.list()] == ["smollm2-int8"]
        assert "Paris" in client.chat.completions.create(**chat).choices[0].message.content
        assert client.completions.create(prompt="Once upon a", **ask).usage.completion_tokens == 16
        assert list(client.chat.completions.create(**chat, stream=True, stream_options={"include_usage": True}))[
            -1
        ].usage
        assert "Paris" in "".join(server.chat(chat["messages"]))
        assert {
            each.laddr.ip for each in psutil.Process(server.process.pid).connections() if each.status == "LISTEN"
        } == {"127.0.0.1"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_server_outlives_its_owner(evaluated, stop):
    port = programs.free_port()
    serve(evaluated.replace(port=0)).stop()  # so that the child finds its GGUF made
    command = [sys.executable, "-m", "shrinklab", "serve", *kit.flags(**evaluated.replace(port=port).given())]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as owner:
        assert b"Serving" in owner.stdout.readline()
        children = psutil.Process(owner.pid).children()
        with pytest.raises(LabError, match="is in use"):
            serve(evaluated.replace(port=port))
        owner.send_signal(stop)
    psutil.wait_procs(children, timeout=20)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_vllm_is_used_when_it_is_there(evaluated, tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text('#!/bin/sh\necho "$@"\nexit 1\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(LabError, match="serve .*/tiny-int8 --served-model-name tiny-int8 .*--host 127.0.0.1"):
        serve(evaluated.replace(port=0))


def test_llama_cpps_threads_soon_sleep_while_they_wait(evaluated, monkeypatch):
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    serve(evaluated, port=0).stop()
    assert "GOMP_SPINCOUNT = '200'" in (evaluated.workspace / "logs" / "serve-tiny-int8.log").read_text()
