"""`shrinklab.download`."""

from typing import Any

from shrinklab.api.common import begin, report_progress
from shrinklab.config.settings import Settings
from shrinklab.models import download as stage
from shrinklab.records.model import SourceModel
from shrinklab.storage.prefetch_cache import PrefetchCache


def download(settings: Settings | None = None, /, **keywords: Any) -> SourceModel:
    """Fetch the base model that `model_id` names, unless it is already on disk, and describe it."""
    settings, workspace = begin(settings, keywords)
    before = stage.on_disk(settings.model, workspace)
    source = stage.download(settings.model, workspace, PrefetchCache(settings.data.prefetched, workspace))
    if source != before:
        report_progress(settings, "download")
    return source
