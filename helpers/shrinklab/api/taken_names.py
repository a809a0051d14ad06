"""The rule that a name belongs to one variant of one base, applied before anything is quantized."""

from contextlib import ExitStack
from dataclasses import replace

from shrinklab.api.names import Wanted
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.quantization.checkpoint import provenance
from shrinklab.records.model import ModelIdentity, Plan
from shrinklab.records.storage import Manifest
from shrinklab.runtime.progress import say
from shrinklab.storage import minio, stored_models
from shrinklab.storage.connection import Connection
from shrinklab.storage.workspace import Workspace


def require_not_taken(settings: Settings) -> None:
    """Refuse a given name that can be seen to hold another model, before the base has been fetched."""
    by_address = "output_path" in settings.given_names and settings.model.model_revision == "main"
    if by_address and (wanted := Wanted.of(settings)).digest is None:
        name_to_write(settings, wanted)


def name_to_write(settings: Settings, wanted: Wanted) -> str:
    """Return the name under which to save the wanted model, and refuse one that the disk or S3 has given to another.

    With no `output_path` it is a default name. A model that the user named is replaced only by a call that names it.
    """
    workspace, prefix = Workspace(settings.workspace), settings.storage.s3_prefix
    s3: Connection | None = None
    in_bucket: dict[str, Manifest] = {}

    def holders(name: str) -> list[tuple[str, ModelIdentity | None, Plan | None]]:
        found = {str(workspace.model(name)): provenance(workspace.model(name))}
        return [
            (place, held.base, held.plan)
            for place, held in {**found, f"'{name}' in S3": in_bucket.get(name)}.items()
            if held
        ]

    def require_free(name: str) -> None:
        for place, base, plan in holders(name):
            if base and plan and not wanted.matches(base, plan):
                raise _taken(place, base, plan, wanted)
        if s3 and wanted.digest:  # it also knows the folders that hold no quantized model
            stored_models.require_free(s3, prefix, name, wanted.digest, wanted.variant)

    with ExitStack() as stack:
        try:
            if connection := stack.enter_context(minio.connect_if_used(workspace)):
                with connection.explained():
                    s3, in_bucket = connection, stored_models.find_all(connection, prefix)
        except LabError as error:  # quantizing needs no bucket
            say(f"The name cannot be checked in S3 now, and will be at upload. {error}")
        names = [settings.output_path]
        if "output_path" not in settings.given_names:
            usual = filter(wanted.is_default, [*names, *wanted.default_names, wanted.format_1_name])
            own = [name for name in usual if any(wanted.matches(base, plan) for _, base, plan in holders(name))]
            names = [*own, *wanted.default_names]
        refusals = []
        for name in names:
            try:
                if not settings.overwrite:
                    require_free(name)
                return name
            except LabError as refusal:
                refusals.append(refusal)
        raise refusals[0]


def name_at_saving(settings: Settings, wanted: Wanted, name: str, plan: Plan) -> str:
    """Return the name for the plan that ran, which a recipe written by hand can make differ from the wanted one."""
    if plan.variant != wanted.variant:
        return name_to_write(settings, replace(wanted, variant=plan.variant))
    folder = Workspace(settings.workspace).model(name)
    if (held := provenance(folder)) and not settings.overwrite and not wanted.matches(held.base, held.plan):
        raise _taken(str(folder), held.base, held.plan, wanted)  # by another run, while this one worked
    return name


def _taken(place: str, base: ModelIdentity, plan: Plan, wanted: Wanted) -> LabError:
    other = "" if wanted.has_base(base) else " (another base)"
    return LabError(
        f"{place} is taken: it holds {base.model_id} as {plan.variant}{other}, and this is "
        f"{wanted.model.model_id} as {wanted.variant}. Choose another output_path, so that both are kept."
    )
