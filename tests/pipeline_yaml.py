"""Reading a compiled pipeline."""

from types import SimpleNamespace

import yaml

STEPS = ("download", "quantize", "evaluate", "upload")


def parse(path):
    spec, platform = yaml.safe_load_all(path.read_text())
    graphs = [graph for graph in (spec["root"], *spec["components"].values()) if "dag" in graph]
    return SimpleNamespace(
        path=path,
        documents=[spec, platform],
        defaults={
            name: each["defaultValue"]
            for name, each in spec["root"].get("inputDefinitions", {}).get("parameters", {}).items()
        },
        containers={name[5:]: each["container"] for name, each in spec["deploymentSpec"]["executors"].items()},
        pods={
            name[5:]: each for name, each in platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"].items()
        },
        tasks={name: task for graph in graphs for name, task in graph["dag"]["tasks"].items()},
        graphs=graphs,
    )
