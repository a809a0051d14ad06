"""The upload stage: publish a model that has passed, keep any other under rejected/, and follow a new verdict."""

from shrinklab.errors import LabError
from shrinklab.records import Digests, now
from shrinklab.records.model import Checkpoint, SourceModel
from shrinklab.records.storage import Judgement, Manifest, Transfer, Upload
from shrinklab.runtime.progress import say
from shrinklab.storage import folders, stored_models, writer
from shrinklab.storage.connection import Connection
from shrinklab.storage.verdicts import UNDATED
from shrinklab.storage.workspace import Workspace

CONFIG = "config.json"
SET_ASIDE = "config.json.withdrawn"


def upload(
    checkpoint: Checkpoint, judgement: Judgement, s3: Connection, prefix: str, overwrite: bool, workspace: Workspace
) -> Upload:
    """Store the checkpoint below `prefix`. `judgement` is the latest on exactly its files."""
    name, passed = checkpoint.output_path, judgement.verdict.passed
    published, rejected = stored_models.folders_of(prefix, name)
    folder, identity = published if passed else rejected, (checkpoint.base.digest, checkpoint.plan.variant)

    def store(writing: writer.Writer) -> Transfer:
        if not overwrite:
            stored_models.require_free(s3, prefix, name, *identity)
            stored_models.require_same_model(s3, folder, *identity)
        held = writing.manifest
        if held and held.digests == checkpoint.files and (held.judged_at or UNDATED) > (judgement.judged_at or UNDATED):
            raise LabError(f"{name} has just been judged again elsewhere. Upload again, to follow that verdict.")
        transfer = writing.put(checkpoint.path, checkpoint.files, _about(checkpoint, judgement))
        if passed and held and held.files and held.digests != checkpoint.files and not s3.local:
            say(f"This replaces an earlier {name}. If that is deployed, deploy again: its new pods will not start.")
        return transfer

    with workspace.step(f"Uploading {name}") as progress:
        withdrawn = [] if passed else follow(checkpoint, judgement, s3, prefix)
        transfer = writer.run(s3, folder, store)
    return Upload(
        output_path=name,
        created_at=now(),
        **dict(transfer),
        **dict(judgement),
        store=s3.description,
        folder=folder,
        seconds=progress.seconds,
        files=checkpoint.files,
        withdrawn=withdrawn,
    )


def upload_base(source: SourceModel, files: Digests, s3: Connection, folder: str, workspace: Workspace) -> Transfer:
    """Store these files of a base model, for a cluster to serve."""

    def store(writing: writer.Writer) -> Transfer:
        stored_models.require_same_model(s3, folder, source.digest, None)
        return writing.put(source.path, files, Manifest(kind="base", base=source.identity))

    with workspace.step("Uploading the base model"):
        return writer.run(s3, folder, store)


def follow(checkpoint: Checkpoint, judgement: Judgement, s3: Connection, prefix: str) -> list[str]:
    """Give a new verdict to the stored copies of exactly these files, and return the addresses that stand withdrawn.

    Anything but a pass withdraws the published copy, and a pass publishes a withdrawn one again.
    """
    published, rejected = stored_models.folders_of(prefix, checkpoint.output_path)

    def holds_them(held: Manifest | None, folder: str) -> bool:
        is_own = held and held.folder == folder and (held.complete or held.withdrawn)
        return bool(held and is_own and held.digests == checkpoint.files)

    def update(writing: writer.Writer) -> bool:
        if not writing.manifest or not holds_them(writing.manifest, writing.folder):
            return False
        if writing.folder == published and not judgement.verdict.passed:
            _withdraw(writing, writing.manifest.replace(**dict(judgement)))
            return True
        if writing.manifest.withdrawn:
            writing.put(checkpoint.path, checkpoint.files, _about(checkpoint, judgement))
        elif (judged := writing.manifest.replace(**dict(judgement))) != writing.manifest:
            writing.change({}, [], judged, lambda _: judged)
        return False

    holding = [folder for folder in (published, rejected) if holds_them(folders.read_manifest(s3, folder), folder)]
    return [s3.url(folder) for folder in holding if writer.run(s3, folder, update)]


def _withdraw(writing: writer.Writer, manifest: Manifest) -> None:
    """Mark a model withdrawn, and set its config.json aside, since a server reads no manifest. The weights stay."""
    copies = {}
    if (config := writing.listed.get(CONFIG)) and (stamp := writing.stamps[CONFIG]):
        copies[SET_ASIDE] = writer.Copy(config["Key"], stamp, config["Size"])
    withdrawn = manifest.replace(complete=False, withdrawn=True, arriving=sorted({*manifest.arriving, *copies}))
    if copies or withdrawn != writing.manifest:
        writing.change(copies, [CONFIG] if copies else [], withdrawn, lambda _: withdrawn)


def _about(checkpoint: Checkpoint, judgement: Judgement) -> Manifest:
    return Manifest(kind="model", base=checkpoint.base, plan=checkpoint.plan, **dict(judgement))
