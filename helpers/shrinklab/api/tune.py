"""`shrinklab.tune`."""

from typing import Any

from shrinklab.api.common import begin, report_progress, require_readable_by_pods
from shrinklab.api.download import download
from shrinklab.config.settings import Settings
from shrinklab.openshift import katib, kube
from shrinklab.openshift.placement import Placement
from shrinklab.records import JsonObject
from shrinklab.records.tuning import Trial, Tuning
from shrinklab.workflows.search import Search, recipe_search

TRIAL_GROUPS = ("model", "recipe", "calibration", "evaluation", "data", "placement")


def tune(settings: Settings | None = None, /, **keywords: Any) -> Tuning:
    """Search for the recipe with the least KL divergence, and write the winner as a settings file.

    Katib runs the trials if the cluster has it, and Optuna otherwise. An interrupted search carries on when run again.
    """
    settings, workspace = begin(settings, keywords)
    search, chosen = search_for(settings), settings.tuning.search_runner
    use_katib = chosen == "katib" if chosen else kube.offers_kind(settings.cluster.namespace, "experiments")

    def on_katib(name: str) -> list[Trial]:
        require_readable_by_pods(settings)
        Placement.of(settings.placement).require_able_to_quantize()
        return katib.run(kube.Cluster(settings.cluster.namespace), experiment_for(settings, search, name), search)

    with workspace.lock(".tune"):
        with workspace.step("Preparing the search"):
            from shrinklab.api.trials import trial_runner
            from shrinklab.workflows import tune as workflow

            runner = trial_runner(settings, workspace)
        record = workflow.tune(runner, search, settings.output_path, workspace, on_katib if use_katib else None)
    report_progress(settings, record.stage)
    return record


def search_for(settings: Settings) -> Search:
    """Return the search that `tune` would run."""
    rows = settings.calibration.num_calibration_samples
    return recipe_search(download(settings), settings.recipe, rows, settings.tuning)


def experiment_for(settings: Settings, search: Search, name: str) -> JsonObject:
    """Return the search as a Katib Experiment."""
    values, placement = (
        settings.values(*TRIAL_GROUPS) | {"profile": settings.lab.profile},
        Placement.of(settings.placement),
    )
    container = katib.recipe_container(search, values, settings.cluster, settings.storage, bool(placement.count))
    return katib.experiment(name, search, container, placement)
