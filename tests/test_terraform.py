import json
import shutil
import subprocess

import pytest

from shrinklab.config.settings import Settings
from shrinklab.openshift import nodes
from shrinklab.openshift.placement import Placement
from shrinklab.runtime import kit, programs

pytestmark = pytest.mark.slow


def tofu_test(stage, tmp_path):
    prefix = programs.install("opentofu", *(f"terraform-provider-{name}" for name in ("google", "kubernetes", "helm")))
    folder = shutil.copytree(kit.MATERIALS, tmp_path / "materials") / "gke" / stage
    for words in (
        f"init -backend=false -plugin-dir={prefix}/plugins",
        "fmt -check -recursive",
        "validate",
        "test -json -verbose",
    ):
        result = subprocess.run([prefix / "bin" / "tofu", *words.split()], cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.parametrize("stage", ["2-configuration", "3-inference"])
def test_the_stage_validates_and_plans(stage, tmp_path):
    assert tofu_test(stage, tmp_path)[-1]["test_summary"]["status"] == "pass"


def test_each_pool_is_selected_by_its_own_placement_and_no_other(tmp_path):
    events = tofu_test("1-cluster", tmp_path)
    (plan,) = [
        event["test_plan"]
        for event in events
        if event["type"] == "test_plan" and event["@testrun"] == "every_kind_of_pool"
    ]
    pools = {
        change["index"]: change["change"]["after"] for change in plan["resource_changes"] if change["name"] == "pool"
    }
    planned = []
    for name, pool in pools.items():
        (config,) = pool["node_config"]
        # What GKE adds by itself.
        labels = {f"cloud.google.com/gke-{kind}": "true" for kind in ("spot", "preemptible") if config[kind]}
        labels |= {"cloud.google.com/gke-accelerator": "".join(gpu["type"] for gpu in config["guest_accelerator"])}
        gpus = {"nvidia.com/gpu": "1"} if config["guest_accelerator"] else {}
        taints = [
            {"key": t["key"], "value": t["value"], "effect": "NoSchedule"}
            for t in config["taint"] + [{"key": k, "value": "present"} for k in gpus]
        ]
        planned.append(
            {"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}, "status": {"allocatable": gpus}}
        )
    placements = plan["output_changes"]["placements"]["after"]
    assert len(placements) == 3
    for name, given in placements.items():
        placement = Placement.of(Settings.of(profile="workshop", **given).placement)
        assert [offer.node for offer in nodes.offers(planned) if not nodes.obstacle(placement, offer)] == [name]
