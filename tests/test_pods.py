"""How a pod gets the kit: the wheel, and a step's real command in a bare environment."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import kit
import pod_environment
import pytest
import servers
from pipeline_yaml import parse
from rigs import argo_size
from test_faults import can

from shrinklab.config.settings import Settings
from shrinklab.openshift import bootstrap, wheel
from shrinklab.openshift.pipeline import definition
from shrinklab.storage import folders


@pytest.mark.parametrize("given", [{}, {"image": "example.com/kit"}, {"openshift_ai": "2.19"}])
def test_the_workflow_with_two_retries_is_under_a_quarter_of_argos_limit(tmp_path, given):
    path = definition.compile_to(tmp_path / "p.yaml", Settings.of(**given))
    assert argo_size.workflow_bytes(path, attempts=3) < argo_size.LIMIT / 4
    commands = json.dumps([container.get("command") for container in parse(path).containers.values()])
    assert "{{" not in commands  # which Argo would take for a template


def test_the_wheel_is_the_same_from_a_checkout_and_from_an_installed_kit(tmp_path):
    (tmp_path / "kit.whl").write_bytes(wheel.build().content)
    zipfile.ZipFile(tmp_path / "kit.whl").extractall(tmp_path / "site")
    code = "from shrinklab.openshift import wheel; print(wheel.__file__, wheel.build().sha256)"
    where, digest = kit.python(code, env={"PYTHONPATH": str(tmp_path / "site")}).stdout.split()
    assert where.startswith(str(tmp_path)) and digest == wheel.build().sha256


def test_the_wheel_goes_to_the_bucket_or_else_the_user_is_told_where_to_put_it(s3, tmp_path, monkeypatch):
    setup, key = definition.setup_of(Settings.of(s3_prefix="me")), wheel.build().key("me")
    assert f"s3://{s3.bucket}/{key}" in setup.provide(tmp_path) and list(s3.objects("")) == [key]
    assert not list(tmp_path.glob("*.whl"))
    for name in s3.variables():
        monkeypatch.delenv(name)
    advice = setup.provide(tmp_path)
    assert (
        key in advice
        and "wheel_url" in advice
        and (tmp_path / wheel.build().name).read_bytes() == wheel.build().content
    )


@pytest.mark.slow
@pytest.mark.skipif(
    not can("unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"), reason="cannot become another user"
)
def test_a_steps_real_command_installs_and_runs_as_an_arbitrary_user(evaluated, s3, cluster, kubeconfigs, tmp_path):
    """Python is the bare one that this environment was made from. The account is mounted as a kubelet does it."""
    settings = evaluated.replace(s3_prefix="me")
    container = parse(definition.compile_to(tmp_path / "p.yaml", settings)).containers["upload"]
    servers.plant(cluster, "Secret", "aws-connection-my-models", stringData=s3.variables())
    account = {
        "token": cluster.token,
        "namespace": cluster.namespace,
        "ca.crt": Path(cluster.config.ssl_ca_cert).read_text(),
    }
    for folder, files in (("account", account), ("connection", s3.variables())):
        (tmp_path / folder).mkdir()
        for name, value in files.items():
            (tmp_path / folder / name).write_text(value)
    shutil.copytree(evaluated.workspace, tmp_path / "volume" / "workspace")
    values = {name: value for name, value in settings.given().items() if name != "workspace"} | {
        "secret_name": "My models"
    }
    outputs = {
        "parameters": {"Output": {"outputFile": str(tmp_path / "address")}},
        "outputFile": str(tmp_path / "out.json"),
    }
    executor_input = json.dumps({"inputs": {"parameterValues": {"settings": json.dumps(values)}}, "outputs": outputs})
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(("PIP_", "SSL_")) or "proxy" in name.lower()
    }
    env |= {item["name"]: item["value"] for item in container["env"]}
    env |= {
        "PATH": f"{Path(sys.executable).resolve().parent}:{os.defpath}",
        "HOME": str(tmp_path),
        "TMPDIR": str(tmp_path),
    }
    env |= {"LAB_VOLUME": str(tmp_path / "volume"), "LAB_CONNECTION": str(tmp_path / "connection")}
    env |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": cluster.config.host.rpartition(":")[2]}
    mount = f"mount -t tmpfs none /run && mkdir -p {bootstrap.ACCOUNT.parent} && cp -r account {bootstrap.ACCOUNT}"
    words = [executor_input if word == "{{$}}" else word for word in (*container["command"], *container["args"])]

    def run():
        pod = ["unshare", "-rm", "sh", "-c", f'{mount} && exec unshare --map-user=1000770000 "$@"', "sh", *words]
        return subprocess.run(pod, env=env, cwd=tmp_path, capture_output=True, text=True)

    s3.client.put_object(Bucket=s3.bucket, Key=wheel.build().key("me"), Body=wheel.build().content + b" ")
    refused = run()
    assert refused.returncode == 1 and "SHA-256 differs" in refused.stderr and not s3.objects("me/tiny-int8")
    definition.setup_of(settings).store_wheel()
    result = run()
    assert result.returncode == 0, result.stderr
    assert folders.require_complete(s3, "me/tiny-int8") and s3.secret_key not in result.stdout + result.stderr


def test_the_smoke_checks_pod_needs_only_its_own_pins(tmp_path):
    code = "from shrinklab.openshift.pods.probe import run; run('nvidia.com/gpu', 0)"
    assert b"CPU only" in subprocess.check_output([pod_environment.make(tmp_path, "probe"), "-I", "-c", code])


def test_a_wheel_can_come_from_a_url():
    class Files(servers.Handler):
        def do_GET(self):
            self.reply(wheel.build().content)

    with servers.serving(Files) as url:
        assert bootstrap.fetch(f"{url}/kit.whl", "unused", "unused") == wheel.build().content
