"""Search for the best recipe, confirm it on text that the search never saw, and write it as a settings file."""

from statistics import fmean, stdev

import yaml

from shrinklab.cluster import api
from shrinklab.core import tokens
from shrinklab.core.errors import LabError
from shrinklab.core.placement import Placement
from shrinklab.core.progress import hushed, say, step
from shrinklab.core.settings import Settings, names_in
from shrinklab.core.workspace import Record, Workspace, fingerprint, write_text
from shrinklab.stages.download import download
from shrinklab.storage.data import require_remote
from shrinklab.storage.whereabouts import announce
from shrinklab.tuning import preview, with_katib
from shrinklab.tuning.search import Search, default_point, finished, recipe_search


def tune(settings: Settings) -> Record:
    workspace, name, base = Workspace(settings.workspace), settings.output_path, download(settings)
    search = recipe_search(settings, base)
    default, runner = (
        default_point(search, settings, base),
        settings.search_runner or ("katib" if api.offers_kind(settings.namespace, "experiments") else "optuna"),
    )
    with workspace.lock(".tune"):
        with step("Preparing the search", workspace):
            from shrinklab.tuning import with_optuna
            from shrinklab.tuning.trial import Bench

            bench = Bench(settings)
        fixed = settings.model_dump(include={"quantization_type", "effort", *names_in("calibration"), "seed"})
        identity = fingerprint(
            base["digest"], search.space, fixed, bench.search_rows, tokens.calibration_text(bench.settings)
        )

        def after_each(trials: list[Record]) -> None:
            last = trials[-1]
            outcome = (
                f"kl {last['metrics']['kl']:.4f}" if last["metrics"] else last["error"] or "its preview was hopeless"
            )
            say(f"Trial {last['name']}, {last['parameters']['method']}: {last['state']}, {outcome}")
            bench.keep_only(default, *(trial["parameters"] for trial in _ranked(trials)[:1]))

        if runner == "katib":
            trials = _on_katib(settings, search, f"tune-{identity[:12]}")
        else:
            glimpse = Bench(settings.replace(model_id=preview.shortened(settings, 2), prefetched=None))
            study = workspace.folder("records", name, "tune") / f"{identity}.db"
            half = {"num_calibration_samples": max(1, settings.num_calibration_samples // 2)}
            measures = hushed(lambda point: glimpse.measure(point | half)), hushed(bench.measure)
            trials = with_optuna.run(search, study, default, *measures, after_each, settings.seed)
        if not finished(trials):
            errors = [trial["error"] for trial in trials if trial["error"]]
            raise LabError(
                f"None of the {len(trials)} trials finished. {errors[0] if errors else 'Raise max_tune_minutes.'}"
            )
        winner = _ranked(trials)[0]["parameters"]
        with step("Confirming the winner", workspace):
            best, usual = (hushed(bench.measure)(point, unseen=True) for point in (winner, default))
        bench.keep_only()

    chosen = {key: value for key, value in settings.replace(**winner).given().items() if key in winner}
    file = workspace.record_path(name, "tune").with_name("winner.yaml")
    write_text(file, yaml.safe_dump({"model_id": settings.model_id, **fixed, **chosen}))
    record = {
        "output_path": name,
        "quantization_type": settings.quantization_type,
        "runner": runner,
        "trials": trials,
        "winner": chosen,
        "unseen_kl": {"winner": best["kl"], "default": usual["kl"]},
        "finding": _finding(best, usual),
        "settings_file": str(file),
    }
    announce(settings, "tune")
    return workspace.save(name, "tune", record)


def _ranked(trials: list[Record]) -> list[Record]:
    return sorted(finished(trials), key=lambda trial: trial["metrics"]["kl"])


def _finding(winner: Record, default: Record) -> str:
    """The winner is the luckiest of many, so it must beat the default again, row by row, by more than chance."""
    from scipy.stats import t

    gains = [old - new for old, new in zip(default["kl_by_row"], winner["kl_by_row"], strict=True)]
    figures = f"on unseen text: KL {winner['kl']:.4f} against {default['kl']:.4f}"
    if len(gains) > 1 and fmean(gains) > t.ppf(0.975, len(gains) - 1) * stdev(gains) / len(gains) ** 0.5:
        return f"Better than the default {figures}."
    return f"No better than the default {figures}."


def experiment(settings: Settings, search: Search, name: str) -> Record:
    return with_katib.experiment(name, search, with_katib.recipe_container(settings, search), Placement.of(settings))


def _on_katib(settings: Settings, search: Search, name: str) -> list[Record]:
    require_remote(settings)
    Placement.of(settings).require_quantizing()
    cluster, manifest = api.Cluster(settings.namespace), experiment(settings, search, name)
    with_katib.create(cluster, manifest)
    trials = with_katib.follow(cluster, name, search)
    cluster.remove([manifest])
    return trials
