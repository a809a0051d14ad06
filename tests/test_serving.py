import os
import signal
import socket
import subprocess
import sys
import threading
import time

import gguf
import kit
import numpy as np
import openai
import psutil
import pytest
import schemas
import servers
import torch
from compressed_tensors.quantization import disable_quantization

from shrinklab import deploy, export, quantize, serve, undeploy, upload
from shrinklab.api.deploy import stored_folder
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.models import loading
from shrinklab.openshift import kserve, locust_pods
from shrinklab.runtime import programs
from shrinklab.storage import folders

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
READY = {"conditions": [{"type": "Ready", "status": "True"}], "address": {"url": "https://tiny.example.svc:8443"}}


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


def test_manifests_pass_a_strict_field_check():
    settings = Settings.of(profile="workshop", spot="prefer", node_selector="a=b", max_replicas=3)
    manifests = kserve.manifests("m", "team/m", "secret", settings.serving, settings.placement)
    for manifest in (
        *manifests,
        *kserve.custom_manifests("qa", "image", settings.serving, int8=True),
        *locust_pods.manifests(2),
    ):
        schemas.check_manifest(manifest)
    predictor = manifests[-1]["spec"]["predictor"]
    assert predictor["model"]["storage"] == {"key": "secret", "path": "team/m/"} and predictor["maxReplicas"] == 3
    assert predictor["model"]["resources"]["limits"]["nvidia.com/gpu"] == "1" and "affinity" in predictor
    predictor["maxReplica"] = 1
    with pytest.raises(AssertionError, match="no field maxReplica"):
        schemas.check_manifest(manifests[-1])


@pytest.fixture
def deployable(evaluated, s3, cluster, monkeypatch):
    monkeypatch.setattr(kserve, "POLL_SECONDS", 0.05)
    servers.plant(cluster, "Secret", "minio-models", stringData=s3.variables())
    return evaluated.replace(namespace=cluster.namespace, accelerator_count=1)


def test_create_wait_shift_and_delete(deployable, cluster, s3):
    settings = deployable.replace(deployment_mode="Serverless")
    upload(settings)
    servers.plant(cluster, "Namespace", "redhat-ods-applications")
    template = [kserve.runtime("theirs", "example.com/their-vllm")]
    servers.plant(cluster.within("redhat-ods-applications"), "Template", "vllm-cuda-runtime-template", objects=template)

    def controller():
        while not cluster.get("inferenceservices", "tiny-int8"):
            time.sleep(0.02)
        servers.set_status(cluster, "inferenceservices", "tiny-int8", READY)
        servers.send(
            cluster,
            "PATCH",
            f"/api/v1/namespaces/{cluster.namespace}/secrets/tiny-int8-token",
            {"stringData": {"token": "t0ken"}},
        )

    threading.Thread(target=controller, daemon=True).start()
    server = deploy(settings, timeout=60)
    assert (server.url, server.token) == (READY["address"]["url"], "t0ken") and "t0ken" not in repr(server)
    assert deploy(settings, timeout=60).url == server.url
    assert cluster.get("servingruntimes", "tiny-int8")["spec"]["containers"][0]["image"] == "example.com/their-vllm"
    predictor = kserve.shift_traffic(cluster, "tiny-int8", stored_folder(settings, "base"), 10)["spec"]["predictor"]
    assert (predictor["canaryTrafficPercent"], predictor["model"]["storage"]["path"]) == (10, "tiny-base/")
    servers.plant(cluster, "InferenceService", "tiny-base")
    assert len(undeploy(settings)) == 6 and [
        each["metadata"]["name"] for each in cluster.find("inferenceservices")
    ] == ["tiny-base"]
    assert undeploy(settings) == []
    with pytest.raises(LabError, match="shrinklab did not make it"):
        deploy(settings, role="base")


def test_a_stuck_service_is_explained(deployable, cluster):
    upload(deployable)
    servers.plant(
        cluster,
        "Pod",
        "p",
        {"serving.kserve.io/inferenceservice": "tiny-int8"},
        spec=servers.POD,
        status=servers.UNSCHEDULABLE,
    )
    with pytest.raises(LabError, match="Insufficient nvidia.com/gpu.*stop a workbench"):
        deploy(deployable, timeout=0)
    with pytest.raises(LabError, match="only in Serverless"):
        kserve.shift_traffic(cluster, "tiny-int8", "other", 10)


def test_an_incomplete_upload_is_not_served(deployable, cluster, s3):
    upload(deployable)
    for lost, message in (("model.safetensors", "is missing"), (folders.MANIFEST, "no complete upload")):
        s3.delete([f"tiny-int8/{lost}"])
        with pytest.raises(LabError, match=message):
            deploy(deployable)
    assert not cluster.find("inferenceservices")
