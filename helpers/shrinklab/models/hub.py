"""The Hugging Face Hub, with a one-line reason for each way that it can refuse."""

import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

from shrinklab import compat
from shrinklab.errors import LabError, first_line
from shrinklab.runtime import digests, progress

ELSEWHERE = "Set model_id to a folder or an s3:// copy, or use `shrinklab prefetch`."


@contextmanager
def explained(model_id: str) -> Iterator[None]:
    """Turn the Hub client's errors into causes and remedies."""
    try:
        yield
    except errors.GatedRepoError:
        raise LabError(f"{model_id} is gated: accept its terms on the Hub, and set HF_TOKEN to your token.") from None
    except errors.RevisionNotFoundError:
        raise LabError(f"{model_id} has no such revision. Correct model_revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise LabError(f"{model_id} is not a folder or a Hub model. Check model_id; set HF_TOKEN if private.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status == 429:
            raise LabError(f"The Hub is limiting this address (HTTP 429). {ELSEWHERE}") from None
        raise LabError(f"The Hub refuses {model_id} (HTTP {status}). Check model_id, and HF_TOKEN if gated.") from None
    except Exception as error:
        if isinstance(error, LabError) or getattr(error, "errno", None):
            raise
        raise LabError(f"Cannot reach the Hub ({first_line(error)}). {ELSEWHERE}") from error


def listing(model_id: str, revision: str) -> tuple[str, list[str]]:
    """Return the commit that a revision names, and the names of its files."""
    with explained(model_id):
        info = HfApi().model_info(model_id, revision=revision, timeout=30)
    return str(info.sha), [file.rfilename for file in info.siblings or ()]


def describe(model_id: str, commit: str, names: Iterable[str]) -> dict[str, Any]:
    """Fetch each file's `size` and `etag`. A gated model lists its files to anyone, but refuses this request."""
    with explained(model_id), ThreadPoolExecutor(8) as pool:
        jobs = {name: pool.submit(get_hf_file_metadata, hf_hub_url(model_id, name, revision=commit)) for name in names}
        return {name: job.result() for name, job in jobs.items()}


def has_begun(folder: Path, commit: str) -> bool:
    return (folder / f".{commit}").exists()


def own_files(folder: Path) -> list[Path]:
    """List the weights and partial files that an unfinished `fetch` of any commit has left in a folder."""
    begun = list(folder.glob(f".{'[0-9a-f]' * 40}"))
    return [path for work in begun for path in (*work.iterdir(), *folder.glob("*.safetensors"))]


def fetch(model_id: str, commit: str, names: list[str], folder: Path) -> None:
    """Download these files into a folder. It resumes where an earlier call stopped, even inside a file."""
    work = folder / f".{commit}"
    work.mkdir(parents=True, exist_ok=True)
    wanted = {name: work / name.replace("/", "--") for name in names if not (folder / name).exists()}
    files = describe(model_id, commit, wanted)

    def fetch_one(name: str) -> None:
        partial, file = wanted[name], files[name]
        if isinstance(cached := try_to_load_from_cache(model_id, name, revision=commit), str):
            shutil.copyfile(cached, partial)
        with partial.open("ab") as output:
            compat.resume_download(hf_hub_url(model_id, name, revision=commit), output, file.size)
        if len(file.etag) == 64 and file.etag != digests.sha256(partial):  # a large file's ETag is its SHA-256
            partial.unlink()
            raise LabError(f"{name} of {model_id} arrived damaged. Run again to fetch it anew.")
        (folder / name).parent.mkdir(exist_ok=True)
        partial.rename(folder / name)

    def arrived(name: str) -> int:
        try:
            return wanted[name].stat().st_size
        except FileNotFoundError:
            return files[name].size * (folder / name).exists()

    counter = progress.current()
    counter.expect(sum(files[name].size for name in wanted) / 1e6, "MB")
    with explained(model_id), ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(fetch_one, name) for name in wanted]
        while wait(jobs, timeout=1).not_done:
            counter.done = sum(map(arrived, wanted)) / 1e6
        for job in jobs:
            job.result()
