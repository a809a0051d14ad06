"""The first thing that a pod runs: python -c THIS_SOURCE SPEC COMMAND...

It fetches the kit's wheel, checks its SHA-256, and installs it into a new environment. requirements.py does the rest.
This source is copied into every container of a pipeline, so it is short and imports nothing of the kit.
"""

import base64
import hashlib
import json
import os
import re
import site
import ssl
import subprocess
import sys
import tempfile
import urllib.request
import venv
from pathlib import Path

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PIP = ["python", "-m", "pip", "install", "-q", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]


def resource_name(display_name: str) -> str:
    """Turn a display name into an object's name, as the dashboard does: "Minio - models" is `minio-models`."""
    return re.sub("-+", "-", re.sub("[^a-z0-9-]", "", re.sub(r"\s", "-", display_name.strip().lower()))).strip("-")


def secret_names(typed: str) -> list[str]:
    """List the Secrets that a Secret's name or a connection's display name may mean, likeliest first."""
    exact = [typed] if re.fullmatch(r"[a-z0-9][a-z0-9.-]*", typed) else []
    return list(dict.fromkeys([*exact, resource_name(typed), f"aws-connection-{resource_name(typed)}"]))


def connection(typed: str) -> dict[str, str]:
    """Read the S3 connection with the pod's own account. With no name given, it is in the environment already."""
    if not typed:
        return dict(os.environ)
    namespace, token = ((ACCOUNT / name).read_text().strip() for name in ("namespace", "token"))
    host = f"{os.environ['KUBERNETES_SERVICE_HOST']}:{os.environ['KUBERNETES_SERVICE_PORT']}"
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
    opener.addheaders = [("Authorization", f"Bearer {token}")]
    for name in secret_names(typed):
        try:
            data = json.load(opener.open(f"https://{host}/api/v1/namespaces/{namespace}/secrets/{name}", timeout=30))
            return {key: base64.b64decode(value).decode().strip() for key, value in data["data"].items()}
        except urllib.request.HTTPError as error:
            if error.code != 404:
                raise
    sys.exit(f"This project has no Secret or connection '{typed}'. Create it, or correct secret_name.")


def fetch(url: str, key: str, secret_name: str) -> bytes:
    """Read the wheel from `url`, or with none from `key` in the connection's own bucket."""
    if url.startswith("http"):
        return urllib.request.urlopen(url, timeout=120).read()
    import botocore.session

    s3 = connection(secret_name)
    bucket, key = url[5:].split("/", 1) if url else (s3.get("AWS_S3_BUCKET") or "models", key)
    endpoint = s3.get("AWS_S3_ENDPOINT") or None
    client = botocore.session.Session().create_client(
        "s3",
        s3.get("AWS_DEFAULT_REGION") or "us-east-1",
        endpoint_url=f"https://{endpoint}" if endpoint and "://" not in endpoint else endpoint,
        aws_access_key_id=s3["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=s3["AWS_SECRET_ACCESS_KEY"],
    )
    return client.get_object(Bucket=bucket, Key=key)["Body"].read()


def main(spec: dict[str, str], command: list[str]) -> None:
    if "--executor_input" in command:  # a pipeline run's parameters override what was compiled in
        run = json.loads(command[command.index("--executor_input") + 1]).get("inputs", {}).get("parameterValues", {})
        run |= json.loads(run.get("settings", "{}"))
        spec |= {name: run[name] for name in ("wheel_url", "secret_name") if run.get(name, "") not in ("", "auto")}
    home = Path(tempfile.mkdtemp())
    venv.create(home, with_pip=True, symlinks=True)
    os.environ["PATH"] = f"{home}/bin:{os.environ['PATH']}"
    subprocess.run([*PIP, *spec["s3_client"].splitlines()], check=True)
    site.addsitedir(str(next(home.glob("lib/*/site-packages"))))
    try:
        content = fetch(spec["wheel_url"], spec["key"], spec["secret_name"])
    except Exception as error:
        sys.exit(f"Cannot fetch the kit's wheel ({error}). Compile again in your workbench, or set wheel_url.")
    if hashlib.sha256(content).hexdigest() != spec["sha256"]:
        sys.exit("The kit's wheel is not the one that this was compiled with: its SHA-256 differs. Compile again.")
    (wheel := home / Path(spec["key"]).name).write_bytes(content)
    subprocess.run([*PIP, wheel], check=True)
    os.execlp("python", "python", "-m", "shrinklab.openshift.requirements", spec["step"], *command)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2:])
