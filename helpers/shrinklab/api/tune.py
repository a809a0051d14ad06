"""`shrinklab.tune`."""

from typing import Any

from shrinklab.api.common import begin, report_progress, require_readable_by_pods
from shrinklab.api.download import download
from shrinklab.config.job import BUNDLED_TEXT
from shrinklab.config.settings import Settings
from shrinklab.data import texts
from shrinklab.openshift import katib, kube, wheel
from shrinklab.openshift.placement import Placement
from shrinklab.openshift.pod_setup import PodSetup
from shrinklab.records import JsonObject
from shrinklab.records.tuning import Trial, Tuning
from shrinklab.runtime.digests import fingerprint
from shrinklab.storage.connection import Connection, join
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
        cluster = kube.Cluster(settings.cluster.namespace)
        katib.require_usable(cluster)
        PodSetup(settings.cluster, settings.storage).store_wheel()
        return katib.run(cluster, experiment_for(_with_text_stored(settings, runner.text.rows), search, name), search)

    with workspace.lock(".tune"):
        with workspace.step("Preparing the search"):
            from shrinklab.api.trials import trial_runner
            from shrinklab.workflows import tune as workflow

            runner = trial_runner(settings, workspace)
        record = workflow.tune(runner, search, settings.output_path, workspace, on_katib if use_katib else None)
    report_progress(settings, record.stage)
    return record


def _with_text_stored(settings: Settings, rows: list[texts.Row]) -> Settings:
    """Put calibration text from the Hub into the bucket, so that the trials do not each fetch it again."""
    source, s3 = settings.calibration.calibration_data, Connection.from_variables()
    if s3 is None or source == BUNDLED_TEXT or source.startswith("s3://"):
        return settings
    key = join(settings.storage.s3_prefix, wheel.FOLDER, fingerprint(rows), "calibration.jsonl")
    with s3.explained():
        s3.client.put_object(Bucket=s3.bucket, Key=key, Body=texts.as_json_lines(rows).encode())
    return settings.replace(calibration_data=f"s3://{s3.bucket}/{key}")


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
    container = katib.recipe_container(
        search, values, PodSetup(settings.cluster, settings.storage), bool(placement.count)
    )
    return katib.experiment(name, search, container, placement)
