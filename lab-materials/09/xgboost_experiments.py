"""InAccel's XGBoost search, on CPUs and on an FPGA, as a pair of Katib Experiments.

python xgboost_experiments.py write    prints their YAML
python xgboost_experiments.py run      runs both, deletes them, and draws xgboost.png
"""

import argparse

from shrinklab.openshift import katib, kube
from shrinklab.openshift.placement import Placement
from shrinklab.records import JsonObject
from shrinklab.report import plots_results
from shrinklab.workflows.search import Range, Search

BITSTREAM = "https://store.inaccel.com/artifactory/bitstreams/xilinx/aws-vu9p-f1/dynamic-shell/aws/com/inaccel/xgboost/0.1/2exact"
SPACE: dict[str, list[str] | Range] = {"alpha": Range(0.0, 0.05), "eta": Range(0.1, 0.4), "subsample": Range(0.6, 1.0)}
SEARCH = Search(SPACE, "accuracy", "maximize", ("time",), "random", max_trials=10, parallel_trials=1, max_minutes=480)
FPGA = Placement(
    "xilinx/aws-vu9p-f1",
    1,
    labels={"inaccel/fpga": "enabled"},
    annotations={"inaccel/cli": f"bitstream install --mode others {BITSTREAM}"},
)


def experiments() -> dict[str, JsonObject]:
    def one(name: str, placement: Placement, *options: str) -> JsonObject:
        container = {
            "image": "docker.io/inaccel/jupyter:lab",
            "command": ["python3", "XGBoost/parameter-tuning.py"],
            "args": ["--name=SVHN", "--test-size=0.35", "--max-depth=10", *options, *katib.arguments(SEARCH)],
        }
        return katib.experiment(name, SEARCH, container, placement)

    return {"xgb-cpu": one("xgb-cpu", Placement()), "xgb-fpga": one("xgb-fpga", FPGA, "--tree-method=fpga_exact")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "run"])
    parser.add_argument("--namespace", default="")
    arguments = parser.parse_args()
    if arguments.action == "write":
        print(kube.as_yaml(experiments().values()))
    else:
        cluster, trials = kube.Cluster(arguments.namespace), {}
        for name, manifest in experiments().items():  # in turn, so that neither slows the other
            katib.create(cluster, manifest)
            trials[name] = katib.follow(cluster, name, SEARCH)
        plots_results.experiments(trials, SEARCH.objective, SEARCH.direction).savefig("xgboost.png")
        cluster.remove(experiments().values())
