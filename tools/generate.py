"""Write the files that follow from the code: the settings reference, and the manifests that lessons hand out."""

import json
from pathlib import Path

from shrinklab.config.settings import GROUPS, PROFILES, Settings, choices, field_of, names_in
from shrinklab.openshift import kserve_manifests, kube, locust_pods
from shrinklab.runtime import kit

NOTICE = "# Written by `make generate`.\n"
INTRODUCTION = """# Settings

`make generate` writes this page from `helpers/shrinklab/config/`.

A setting has one name everywhere. From weakest to strongest, its value comes from the profile, a YAML file (`-f FILE`),
a variable (`SHRINKLAB_MODEL_ID`), and a parameter (`-p model_id VALUE`, a notebook's first cell, or a keyword in
[Python](python.md)). A blank or `auto` means the default. An unknown name or a bad value is refused before any work,
with the nearest valid one.

In a browser, choices carry on to later lessons through `<workspace>/settings.yaml`. Each lesson lists those in force,
with a Forget button. `None` withdraws the value that this lesson's cell gave, and `"auto"` overrides an earlier
lesson's. A widget's choice holds until the cell changes. `workspace`, `overwrite` and the `endpoint` settings never
carry on. papermill and the commands read that file only if it is given with `-f`.

Secrets are never settings. They come from `AWS_*`, `HF_TOKEN` and `ENDPOINT_TOKEN`.
"""
PANELS = {
    "Locust: users": ["locust_users"],
    "Locust: requests and failures a second": ["rate(locust_requests_total[1m])", "rate(locust_failures_total[1m])"],
    "Locust: latency, 95th percentile (ms)": ["locust_latency_p95_ms"],
    "vLLM: output tokens a second": ["sum by (model_name) (rate(vllm:generation_tokens_total[1m]))"],
    "vLLM: running and waiting": ["vllm:num_requests_running", "vllm:num_requests_waiting"],
    "vLLM: time to first token, 95th percentile (s)": [
        "histogram_quantile(0.95, sum by (le, model_name) (rate(vllm:time_to_first_token_seconds_bucket[1m])))"
    ],
    "vLLM: KV cache in use": ["vllm:kv_cache_usage_perc"],
    "GPU: use (%)": ["DCGM_FI_DEV_GPU_UTIL"],
    "GPU: memory (MiB)": ["DCGM_FI_DEV_FB_USED"],
}


def settings_page() -> str:
    lines = [INTRODUCTION]
    for group in GROUPS:
        lines += [
            f"## {group.capitalize()}\n",
            "| Setting | `workshop` | `quick`, if different | Meaning |",
            "|---|---|---|---|",
        ]
        for name in names_in(group):
            field = field_of(name)
            workshop, quick = ({"profile": key, **values}.get(name, field.default) for key, values in PROFILES.items())
            shown = ["auto" if value is None else f"`{value}`" if value != "" else "" for value in (workshop, quick)]
            bounds = [f"at most {limit.le:,}" for limit in field.metadata if hasattr(limit, "le")]
            allowed = ", ".join([*(f"`{word}`" for word in choices(name)), *bounds])
            meaning = f"{field.description} ({allowed})" if allowed else field.description
            lines.append(f"| `{name}` | {shown[0]} | {shown[1] if quick != workshop else ''} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def dashboard() -> str:
    panels = [
        {
            "id": index + 1,
            "type": "timeseries",
            "title": title,
            "datasource": {"type": "prometheus", "uid": "${source}"},
            "gridPos": {"x": 8 * (index % 3), "y": 8 * (index // 3), "w": 8, "h": 8},
            "targets": [{"refId": "AB"[number], "expr": query} for number, query in enumerate(queries)],
        }
        for index, (title, queries) in enumerate(PANELS.items())
    ]
    source = {"name": "source", "type": "datasource", "query": "prometheus"}
    board = {
        "title": "shrinklab load test",
        "schemaVersion": 39,
        "refresh": "10s",
        "time": {"from": "now-30m", "to": "now"},
    }
    return json.dumps(board | {"templating": {"list": [source]}, "panels": panels}, indent=1) + "\n"


def files() -> dict[Path, str]:
    settings = Settings.of(profile="workshop")
    manifests = {
        "06/inference-service.yaml": kserve_manifests.manifests(
            settings.output_path,
            settings.output_path,
            settings.storage.secret_name,
            settings.serving,
            settings.placement,
        ),
        "07/inference-service.yaml": kserve_manifests.custom_manifests(
            "bert-qa", "example.com/you/bert-qa:1", settings.serving
        ),
        # The ConfigMap would repeat the locustfile, so the README says how to make it from that.
        "08/locust.yaml": [each for each in locust_pods.manifests(workers=2) if each["kind"] != "ConfigMap"],
    }
    return {
        kit.ROOT / "docs" / "settings.md": settings_page(),
        kit.MATERIALS / "08" / "dashboard.json": dashboard(),
        **{kit.MATERIALS / name: NOTICE + kube.as_yaml(objects) for name, objects in manifests.items()},
    }


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text, encoding="utf-8")
