"""Changing a stored folder, so that its manifest says `complete` only of one whole set of files."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from botocore.exceptions import ClientError

from shrinklab.errors import LabError
from shrinklab.records import Digests
from shrinklab.records.storage import Manifest, StoredFile, Transfer
from shrinklab.storage import lease, manifests, switch, transfers
from shrinklab.storage.connection import STAMP, Connection, error_code, in_parallel, internal, join
from shrinklab.storage.download_check import LOADED, MANIFEST
from shrinklab.storage.lease import Displaced, Lease

ATTEMPTS = 3
TAKEN_AWAY = ("404", "NoSuchKey", "NoSuchUpload", "InvalidPart")  # what a writer meets once another has cancelled it
T = TypeVar("T")


@dataclass(frozen=True)
class Copy:
    """An object that is to be copied into a folder."""

    key: str
    sha256: str
    bytes: int


class Writer:
    """The holder of a folder's lease, and what the folder held when it took that."""

    def __init__(self, held: Lease) -> None:
        self._lease, self._s3, self.folder = held, held.s3, held.folder
        self.listed = self._s3.objects(self.folder)
        self.stamps = manifests.stamps(self._s3, self.folder, self.listed)
        self.manifest = manifests.read_manifest(self._s3, self.folder) if self.stamps.get(MANIFEST) else None

    def put(self, source: Path, files: Digests, about: Manifest) -> Transfer:
        """Make the folder hold these files of `source`. Changed ones go to a staging folder, and are then copied in."""
        s3, staging, before = self._s3, internal(self.folder, "staging"), self.manifest or Manifest()
        own = {name for name in (*before.files, *before.arriving) if self.stamps.get(name)}
        self._require_no_strays(files, own)
        about, stale = about.replace(folder=self.folder), sorted(own - files.keys())
        changed = {name: digest for name, digest in files.items() if not self._is_intact(name, digest)}
        # Under their SHA-256, so that an interrupted upload keeps the files that it finished.
        staged = s3.objects(staging)
        copies = {name: Copy(join(staging, d), d, (source / name).stat().st_size) for name, d in changed.items()}
        s3.require_room(sum(copy.bytes * (1 if copy.sha256 in staged else 2) for copy in copies.values()))
        sent = transfers.send(s3, {d: source / name for name, d in changed.items() if d not in staged}, staging)

        def finished(listed: dict[str, Any]) -> Manifest:
            entries = {
                name: StoredFile(sha256=digest, bytes=listed[name]["Size"], etag=listed[name]["ETag"])
                for name, digest in files.items()
            }
            return about.replace(complete=True, files=entries)

        if changed or stale or finished(self.listed) != before:
            # The name stays the old model's until the new one is whole.
            meanwhile = before if before.files else about.replace(arriving=before.arriving)
            listed = self.change(copies, stale, meanwhile, finished)
        else:
            listed = self.listed
            switch.cancel_others(self._lease)
        self._clear(staging)
        size = sum(listed[name]["Size"] for name in files)
        return Transfer(url=s3.url(self.folder), bytes=size, bytes_sent=sent, removed=stale)

    def change(
        self,
        copies: dict[str, Copy],
        removals: list[str],
        meanwhile: Manifest,
        finished: Callable[[dict[str, Any]], Manifest],
    ) -> dict[str, Any]:
        """Copy objects in and remove others, and return the folder's new listing.

        The manifest is `meanwhile`, marked incomplete, until that is done. Then `finished` makes one from the listing.
        """
        s3, folder = self._s3, self.folder
        stamped = [(MANIFEST, "manifest")] * 2 + [(name, copy.sha256) for name, copy in copies.items()]
        with switch.sole_writer(self._lease, stamped) as (first, last, *objects):
            if _etags(s3.objects(folder)) != _etags(self.listed):
                raise Displaced
            sources = dict(zip(objects, copies.values(), strict=True))
            in_parallel(lambda each: each.copy(sources[each].key, sources[each].bytes), objects)
            if copies or removals:
                arriving = sorted({*meanwhile.arriving, *copies, *removals})
                first.write(_as_json(meanwhile.replace(complete=False, folder=folder, arriving=arriving)))
                first.commit()
                in_parallel(switch.PendingObject.commit, objects)
                self._remove(removals)
            listed = s3.objects(folder)
            untouched = _etags(self.listed, MANIFEST, *copies, *removals).items() <= _etags(listed).items()
            if not untouched or manifests.stamps(s3, folder, copies) != dict(stamped[2:]):
                raise Displaced
            last.write(_as_json(finished(listed)))
            last.commit()
        return listed

    def _is_intact(self, name: str, digest: str) -> bool:
        recorded = self.manifest and self.manifest.files.get(name)
        return bool(self.stamps.get(name) == digest and recorded and recorded.etag == self.listed[name]["ETag"])

    def _require_no_strays(self, files: Digests, own: set[str]) -> None:
        """Refuse an object of someone else's that is in the way, or that a server would load with the model."""
        for name, stamp in self.stamps.items():
            is_ours = name in own or (stamp is not None and (name == MANIFEST or stamp == files.get(name)))
            if not is_ours and (name in files or name == MANIFEST or LOADED.fullmatch(name)):
                raise LabError(
                    f"{self._s3.url(self.folder)}{name} was not written by shrinklab for this folder, so nothing was "
                    "changed. Choose another output_path or s3_prefix, or move that object away."
                )

    def _remove(self, names: list[str]) -> None:
        """Delete objects. Nobody can cancel that, so a writer that did it too late marks the folder incomplete."""
        if not names:
            return
        s3, folder = self._s3, self.folder
        self._lease.require_held()
        s3.delete([join(folder, name) for name in names])
        manifest = manifests.read_manifest(s3, folder)
        if manifest and manifest.complete and manifest.files.keys() - s3.objects(folder).keys():
            body = _as_json(manifest.replace(complete=False))
            s3.client.put_object(Bucket=s3.bucket, Key=join(folder, MANIFEST), Body=body, Metadata={STAMP: "manifest"})
            raise Displaced

    def _clear(self, staging: str) -> None:
        def is_staged(key: str) -> bool:
            return bool(re.fullmatch(f"{re.escape(staging)}/[0-9a-f]{{64}}", key))

        keys = [item["Key"] for item in self._s3.objects(staging).values() if is_staged(item["Key"])]
        uploads = [each for each in transfers.unfinished_uploads(self._s3, staging) if is_staged(each["Key"])]
        if (keys or uploads) and self._lease.is_held():
            self._s3.delete(keys)
            for upload in uploads:
                self._s3.abort(upload)


def run(s3: Connection, folder: str, work: Callable[[Writer], T]) -> T:
    """Call `work` as the folder's one writer. If another takes over meanwhile, wait for it, and start again."""
    for _ in range(ATTEMPTS):
        with lease.holding(s3, folder) as held:
            try:
                return work(Writer(held))
            except Displaced:
                pass
            except ClientError as error:
                if error_code(error) not in TAKEN_AWAY and held.is_held():
                    raise
    raise LabError(f"Something else keeps writing to {s3.url(folder)}. Wait for it to end, and run this again.")


def _etags(listed: dict[str, Any], *but: str) -> dict[str, str]:
    return {name: item["ETag"] for name, item in listed.items() if name not in but}


def _as_json(manifest: Manifest) -> bytes:
    return manifest.model_dump_json(indent=1).encode()
