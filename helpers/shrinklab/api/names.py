"""Finding a model's name, when no `output_path` is given, from the records of the models that are stored."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from shrinklab.config.job import CalibrationConfig, ModelConfig, location_of
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.records.model import ModelIdentity, Origin, Plan, Quantization
from shrinklab.storage.workspace import Workspace


@dataclass(frozen=True)
class Wanted:
    """The base and variant that the settings ask for. The base's digest is known once its files are on disk."""

    model: ModelConfig
    digest: str | None
    variant: str

    @classmethod
    def of(cls, settings: Settings) -> "Wanted":
        """Work out what is wanted, without a download. A folder's files are read if they are new or have changed."""
        from shrinklab.models import download

        source, workspace = None, Workspace(settings.workspace)
        with suppress(LabError):  # the stage that needs the base says what is wrong with it
            own = Path(settings.model.model_id).expanduser().is_dir()
            source = (download.download if own else download.on_disk)(settings.model, workspace)
        return cls(settings.model, source.digest if source else None, settings.recipe.variant)

    def has_base(self, base: ModelIdentity) -> bool:
        """Compare bases by content, or by address while the content is unknown."""
        if self.digest:
            return base.digest == self.digest
        revision = self.model.model_revision
        pinned = revision == "main" or (base.revision or "").startswith(revision)
        return pinned and location_of(base.model_id) == location_of(self.model.model_id)

    def matches(self, base: ModelIdentity | None, plan: Plan | None) -> bool:
        return bool(base and plan and plan.variant == self.variant and self.has_base(base))

    @property
    def default_names(self) -> list[str]:
        """The usual name, and the one for when other weights from the same address have taken that."""
        spare = [f"{self.model.base_name}-{self.digest[:6]}"] if self.digest else []
        return [f"{base}-{self.variant}" for base in (self.model.base_name, *spare)]

    @property
    def format_1_name(self) -> str:
        return f"{self.model.short_name}-{self.variant}"

    def is_default(self, name: str) -> bool:
        return name in (*self.default_names, self.format_1_name)


def named(settings: Settings) -> Settings:
    """Return the settings with the name of the workspace's model of this base and variant, unless one was given.

    Of several, it takes one that fits the other settings, then one with a default name, then the newest.
    """
    if "output_path" in settings.given_names or not any(settings.workspace.glob("records/*/quantize.json")):
        return settings
    wanted, workspace = Wanted.of(settings), Workspace(settings.workspace)
    stored = dict(_stored(workspace))

    def rank(name: str) -> tuple[bool, bool, bool, int]:
        age = workspace.record_path(name, Quantization.stage).stat().st_mtime_ns
        return workspace.model(name).exists(), not disagreements(settings, stored[name]), wanted.is_default(name), age

    found = [name for name, record in stored.items() if wanted.matches(record.base, record.plan)]
    unused = [name for name in wanted.default_names if name not in stored]
    return settings.with_name(max(found, key=rank) if found else (unused or wanted.default_names)[0])


def _stored(workspace: Workspace) -> Iterator[tuple[str, Origin]]:
    """Yield the name and origin of each checkpoint that has a record. A damaged one is reported when it is used."""
    from shrinklab.quantization.checkpoint import provenance

    for path in sorted(workspace.root.glob(f"records/*/{Quantization.stage}.json")):
        with suppress(LabError):
            if (record := workspace.require(path.parent.name, Quantization)).output_path == path.parent.name:
                yield record.output_path, provenance(workspace.model(record.output_path)) or record


def disagreements(settings: Settings, origin: Origin) -> dict[str, object]:
    """Return what a checkpoint was made with, for each recipe or calibration setting that was given otherwise.

    Calibration settings that differ but have given the same tokens agree, as they do when `quantize` reuses work.
    """
    made_with = {**dict(origin.plan), **dict(origin.calibration or {})}
    for name in ("recipe", "ignore", "kv_cache"):  # compared as parts of the variant
        del made_with[name]
    if origin.plan.note:  # the method was changed to suit the model
        del made_with["method"]
    if settings.recipe.recipe or origin.plan.recipe:  # it stands in place of the others
        made_with = dict(origin.calibration or {})
    given = {name: value for name, value in settings.given().items() if made_with.get(name) is not None}
    differing = {name: made_with[name] for name, value in given.items() if not _same(made_with[name], value)}
    if sampling := differing.keys() & CalibrationConfig.model_fields.keys():
        from shrinklab.data.reader import DataReader

        reader = DataReader(settings.data, Workspace(settings.workspace))
        if reader.gave_same_tokens(settings.calibration, origin.calibration):
            return {name: value for name, value in differing.items() if name not in sampling}
    return differing


def _same(old: object, new: object) -> bool:
    return location_of(old) == location_of(new) if isinstance(old, str) and isinstance(new, str) else old == new


def published(settings: Settings) -> Settings:
    """Return the settings with the name of the bucket's model of this base and variant, unless one was given."""
    from shrinklab.storage import stored_models
    from shrinklab.storage.connection import Connection

    if "output_path" in settings.given_names or (s3 := Connection.from_variables()) is None:
        return settings
    wanted, name = Wanted.of(settings), settings.output_path
    with s3.explained():
        stored = stored_models.find_all(s3, settings.storage.s3_prefix)
    if found := [each for each, manifest in stored.items() if wanted.matches(manifest.base, manifest.plan)]:
        return settings.with_name(max(found, key=lambda n: (n == name, stored[n].complete, wanted.is_default(n))))
    if name in stored:
        raise LabError(
            f"The bucket has no {wanted.variant} of {settings.model.model_id}, and its '{name}' is another model. "
            f"Quantize, evaluate and upload this one, or set output_path to {name} to use that."
        )
    return settings
