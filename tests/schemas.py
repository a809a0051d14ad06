"""A strict check of manifests against KServe's and Kubernetes' own models."""

import re

import kserve.models
import kubernetes.client


def check(value, kind):
    """Every field must exist on the model, with a value of its type."""
    if match := re.fullmatch(r"list\[(.*)\]|dict[(\[]str, (.*)[)\]]", kind):
        assert isinstance(value, list if match[1] else dict), (kind, value)
        for item in value if match[1] else value.values():
            check(item, match[1] or match[2])
    elif kind in ("str", "int", "bool"):
        assert type(value).__name__ == kind, (kind, value)
    elif kind != "object":
        model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind.removeprefix("K8sIoApiApps"))
        types = {field: model.openapi_types[name] for name, field in model.attribute_map.items()}
        for field, item in value.items():
            assert field in types, f"{kind} has no field {field}"
            check(item, types[field])


def check_manifest(manifest):
    check(manifest, manifest["apiVersion"].split("/")[-1].capitalize() + manifest["kind"])
