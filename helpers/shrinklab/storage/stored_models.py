"""The models that a bucket holds, and the rule that a name there belongs to one of them."""

import json
from contextlib import suppress

from shrinklab.errors import LabError
from shrinklab.records.model import Origin
from shrinklab.records.storage import Manifest
from shrinklab.runtime.digests import fingerprint
from shrinklab.storage import folders
from shrinklab.storage.connection import INTERNAL, Connection, in_parallel, join

REJECTED = "rejected"
PROVENANCE = "shrinklab.json"


def folders_of(prefix: str, name: str) -> tuple[str, str]:
    """Return the folder of a model that has passed, and that of one that has not."""
    return join(prefix, name), join(prefix, REJECTED, name)


def read(s3: Connection, folder: str) -> Manifest | None:
    """Read the manifest of a folder that holds a model, or once did. A first upload that never finished gives None."""
    manifest = folders.read_manifest(s3, folder)
    if not manifest or not manifest.files:
        return None
    if manifest.kind == "model" and not manifest.base:  # format 1 names the base only in the model's own files
        with suppress(s3.client.exceptions.NoSuchKey, ValueError):
            body = s3.client.get_object(Bucket=s3.bucket, Key=join(folder, PROVENANCE))["Body"].read()
            return manifest.replace(base=Origin.parse(json.loads(body), f"{s3.url(folder)}{PROVENANCE}").base)
    return manifest


def find_all(s3: Connection, prefix: str) -> dict[str, Manifest]:
    """List the quantized models below a prefix by name, each with its `base` and `plan`.

    A published model hides a rejected one of its name. Copies that the user made are left out.
    """

    def own(folder: str) -> Manifest | None:
        with suppress(LabError):  # a damaged manifest is reported by whatever uses that model
            manifest = read(s3, folder)
            if manifest and manifest.kind == "model" and manifest.folder == folder and manifest.base and manifest.plan:
                return manifest
        return None

    parents = (join(prefix, REJECTED), prefix)
    places = [join(parent, name) for parent in parents for name in s3.subfolders(parent) if name != INTERNAL]
    return {folder.rpartition("/")[2]: found for folder, found in in_parallel(own, places).items() if found}


def require_free(s3: Connection, prefix: str, name: str, base_digest: str, variant: str) -> None:
    """Refuse a name that the bucket has given to anything but this base and variant."""
    for folder in folders_of(prefix, name):
        if require_same_model(s3, folder, base_digest, variant):
            return


def require_same_model(s3: Connection, folder: str, base_digest: str, variant: str | None) -> Manifest | None:
    """Refuse a folder that holds another model, and return its manifest. The variant of a base model is None."""
    if not (held := read(s3, folder)):
        return None
    its_digest = held.base.digest if held.base else fingerprint(held.digests)
    its_variant, its_base = held.plan and held.plan.variant, held.base.model_id if held.base else "a base model"
    if held.folder != folder:
        what = f"a copy of {held.folder}, which shrinklab did not make"
    elif (its_digest, its_variant) != (base_digest, variant):
        what = f"{its_base} as {its_variant}" if its_variant else f"{its_base}, unquantized"
        what += " (another base)" if its_digest != base_digest else ""
    else:
        return held
    setting = "output_path or s3_prefix" if variant else "s3_prefix"
    raise LabError(f"{s3.url(folder)} is taken: it holds {what}. Choose another {setting}.")
