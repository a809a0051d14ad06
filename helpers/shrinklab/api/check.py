"""`shrinklab.check`."""

from typing import Any

from shrinklab.api.common import begin
from shrinklab.config.settings import Settings
from shrinklab.data.reader import DataReader
from shrinklab.models import config_file, download
from shrinklab.records.check import Readiness
from shrinklab.storage.prefetch_cache import PrefetchCache
from shrinklab.workflows import check_machine, check_memory, preflight


def check(settings: Settings | None = None, /, **keywords: Any) -> Readiness:
    """Check the packages, model, data, disk, memory, GPU and S3 that the main job needs.

    Failures are listed in the result, whose `require_ready()` raises on any that would stop the job.
    """
    settings, workspace = begin(settings, keywords)
    reader, size = DataReader(settings.data, workspace), preflight.ModelSize()

    def find_model() -> str:
        nonlocal size
        size = preflight.model_size(settings.model, workspace, PrefetchCache(settings.data.prefetched, workspace))
        return size.where

    def data() -> str:
        model = download.on_disk(settings.model, workspace)
        return preflight.check_data(reader, settings.calibration, settings.evaluation, settings.recipe, model)

    def memory() -> str:
        work = check_memory.Workload(settings.recipe, settings.calibration, settings.evaluation)
        cache = PrefetchCache(settings.data.prefetched, workspace)
        return check_memory.check_memory(size, work, lambda: config_file.read(settings.model, workspace, cache))

    checks = {
        "Versions": check_machine.check_versions,
        "Model": find_model,
        "Data": data,
        "Disk": lambda: check_machine.check_disk(workspace.root, size),
        "Memory": memory,
        "GPU": lambda: check_machine.check_gpu(settings.lab.profile, settings.recipe.quantization_type),
        "S3": lambda: preflight.check_s3(settings.storage.s3_prefix, workspace),
    }
    with workspace.step("Checking"):
        lines = preflight.run_all(checks)
    return Readiness(profile=settings.lab.profile, ready=not any(line.blocking for line in lines), lines=lines)
