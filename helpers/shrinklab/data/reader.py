"""Finding text wherever a setting says that it is: bundled, on disk, in S3, in the prefetch cache or on the Hub."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from shrinklab.config.job import BUNDLED_TEXT, CalibrationConfig, DataConfig, EvaluationConfig
from shrinklab.data import texts
from shrinklab.data.tokens import CalibrationText, HeldoutText
from shrinklab.errors import LabError
from shrinklab.records.model import Calibration
from shrinklab.runtime.digests import fingerprint
from shrinklab.runtime.kit import BUNDLED
from shrinklab.storage import folders, minio
from shrinklab.storage.atomic import read_json, write_json, write_text
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.storage.workspace import Workspace


class DataReader:
    """Reads rows of text. Whatever is in S3, in the prefetch cache or on the Hub is copied into the workspace, once."""

    def __init__(self, config: DataConfig, workspace: Workspace) -> None:
        self._config, self._workspace = config, workspace

    @cached_property
    def data_dir(self) -> str:
        """The local folder of data sets: the one that was set, or else the prefetch cache's. Blank if there is none."""
        cache = PrefetchCache(self._config.prefetched, self._workspace)
        if not self._config.data_dir and (manifest := cache.manifest("data")):
            return self._copy_once(manifest.digests, lambda copy: cache.get("data", manifest, copy))
        return self.local(self._config.data_dir)

    def rows(self, source: str, split: str, enough: int = texts.MAX_ROWS) -> list[texts.Row]:
        source = self.local(source)
        if texts.on_disk(source, self.data_dir):
            return texts.read_rows(source, split, self.data_dir, enough)
        copy = self._workspace.folder("cache") / f"{fingerprint(source, split)}.jsonl"
        if copy.exists():
            return texts.read_rows(str(copy), split, enough=enough)
        rows = texts.read_rows(source, split, enough=enough)
        if enough == texts.MAX_ROWS:  # a glance at the first rows is not a copy
            write_text(copy, texts.as_json_lines(rows))
        return rows

    def calibration(self, config: CalibrationConfig, enough: int = texts.MAX_ROWS) -> CalibrationText:
        rows = self._own_or_bundled(config.calibration_data, config.calibration_split, "calibration.jsonl", enough)
        return CalibrationText(config, rows)

    def keep_copy(self, text: CalibrationText, digest: str) -> None:
        """Keep a calibration text under the digest of the tokens drawn from it. Its source may change or go."""
        copy = self._workspace.folder("cache") / f"{fingerprint(text.rows)}.jsonl"
        if not copy.exists():
            write_text(copy, texts.as_json_lines(text.rows))
        for pointer in (self._pointer(digest), self._pointer(digest, text.config.model_dump())):
            write_json(pointer, copy.name)

    def gave_same_tokens(self, config: CalibrationConfig, record: Calibration | None) -> bool:
        """Tell whether these settings have given a checkpoint's very tokens, as any seed does that draws every row."""
        return record is not None and self._pointer(record.digest, config.model_dump()).exists()

    def calibrated_on(self, record: Calibration | None) -> CalibrationText | None:
        """Return a checkpoint's calibration text: the copy, or else its source as it is now. None if there is none."""
        if record is None:
            return None
        config, pointer = CalibrationConfig.of(dict(record)), self._pointer(record.digest)
        if pointer.exists() and (copy := pointer.with_name(read_json(pointer))).exists():
            return CalibrationText(config, texts.read_rows(str(copy), ""))
        try:
            return self.calibration(config)
        except LabError:
            return None

    def _pointer(self, *key: object) -> Path:
        return self._workspace.folder("cache") / f"{fingerprint('calibration', *key)}.json"

    def heldout(self, config: EvaluationConfig) -> HeldoutText:
        rows = self._own_or_bundled(config.heldout_data, "test", "heldout.jsonl", texts.MAX_ROWS)
        return HeldoutText(config.heldout_data, config.num_heldout_samples, rows)

    def prompts(self, source: str) -> list[texts.Row]:
        """Read a load test's prompts. The bundled ones are all the bundled text, and the quiz's questions."""
        if source != BUNDLED_TEXT:
            return self.rows(source, "train")
        rows = [row for name in ("calibration", "heldout") for row in texts.read_rows(f"{BUNDLED / name}.jsonl", "")]
        return rows + [{"text": row["question"]} for row in texts.read_table(BUNDLED / "quiz.jsonl")]

    def _own_or_bundled(self, source: str, split: str, bundled_file: str, enough: int) -> list[texts.Row]:
        if source == BUNDLED_TEXT:
            return texts.read_rows(str(BUNDLED / bundled_file), split, enough=enough)
        return self.rows(source, split, enough)

    def local(self, location: str) -> str:
        """Return the path of a copy of an s3:// file or folder, and any other location as it is."""
        if not location.startswith("s3://"):
            return location
        with minio.connect_to(location, self._workspace) as (s3, folder):
            listed, file = s3.objects(folder), ""
            if not listed:
                folder, _, file = folder.rpartition("/")
                listed = {name: item for name, item in s3.objects(folder).items() if name == file}
            if not listed:
                raise LabError(f"There is nothing at {location}. Correct the address, or upload the data first.")
            identity = (location, {name: item["ETag"] for name, item in listed.items()})
            return str(Path(self._copy_once(identity, lambda copy: folders.get(s3, folder, list(listed), copy)), file))

    def _copy_once(self, identity: object, fetch: Callable[[Path], None]) -> str:
        copy = self._workspace.folder("cache", fingerprint(identity))
        with self._workspace.lock(f".data-{copy.name}", wait=True):
            if not (copy / ".whole").exists():
                fetch(copy)
                (copy / ".whole").touch()
        return str(copy)
