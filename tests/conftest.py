import functools
import os
import shutil
import subprocess
import sys
import uuid
from dataclasses import replace

import kit
import pytest
import servers
from hypothesis import settings as hypothesis_settings
from pipeline_yaml import parse

from shrinklab import evaluate, quantize
from shrinklab.api.names import named
from shrinklab.config.settings import Settings
from shrinklab.openshift import kube
from shrinklab.runtime.kit import MATERIALS
from shrinklab.storage import minio

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis_settings.load_profile("seeded")

# The tests may run in a real workbench, and must not touch its bucket, cluster or GPU.
for name in [name for name in os.environ if name.startswith(("AWS_", "SHRINKLAB_", "KUBERNETES_"))]:
    del os.environ[name]
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.update(
    KUBECONFIG="/nonexistent", CUDA_VISIBLE_DEVICES="", AWS_EC2_METADATA_DISABLED="true", HF_DATASETS_OFFLINE="1"
)

SMALL = {"profile": "quick", "max_seq_length": 128, "eval_limit": 12, "num_heldout_samples": 6}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "kubeconfigs" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("granite") is the folder of a small random model. Tests that change one copy it first."""
    return functools.cache(
        lambda kind="llama", **changes: kit.make_model(tmp_path_factory.mktemp(kind) / "tiny", kind, **changes)
    )


@pytest.fixture
def settings(tmp_path, tiny):
    return Settings.of(**SMALL, workspace=tmp_path / "workspace", model_id=tiny())


@pytest.fixture(scope="session")
def _evaluated(tmp_path_factory, tiny):
    settings = Settings.of(**SMALL, workspace=tmp_path_factory.mktemp("evaluated") / "workspace", model_id=tiny())
    quantize(settings, output_path="tiny-int8")
    evaluate(settings)
    return settings


@pytest.fixture
def evaluated(_evaluated, settings):
    """Settings whose own workspace holds a model that has passed, as `tiny-int8`."""
    shutil.copytree(_evaluated.workspace, settings.workspace)
    return named(settings)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    with minio.serve(tmp_path_factory.mktemp("minio")) as connection:
        yield connection


@pytest.fixture
def s3(store, monkeypatch):
    """An empty bucket in a real MinIO, attached as a workbench's connection is."""
    connection = replace(store, bucket=f"b{uuid.uuid4().hex[:12]}")
    connection.client.create_bucket(Bucket=connection.bucket)
    kit.attach(monkeypatch, connection)
    return connection


@pytest.fixture(scope="session")
def kubeconfigs(tmp_path_factory):
    with servers.kubernetes_api(tmp_path_factory.mktemp("kubernetes")) as files:
        yield files


@pytest.fixture
def cluster(kubeconfigs, monkeypatch):
    """A new project on a real kube-apiserver."""
    monkeypatch.setenv("KUBECONFIG", str(kubeconfigs[0]))
    made = kube.Cluster(f"p{uuid.uuid4().hex[:12]}")
    servers.plant(made, "Namespace", made.namespace)
    return made


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compiled")
    subprocess.run([sys.executable, MATERIALS / "11" / "quantization_pipeline.py"], cwd=folder, check=True)
    return parse(folder / "quantization_pipeline.yaml")
