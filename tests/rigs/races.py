"""Races of two uploads to one name, each in a process of its own. Usage: FOLDER COUNT SEED, with AWS_* set.

Prints what each race left, as JSON, and fails if a mixture is ever marked complete.
"""

import hashlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
from dataclasses import replace
from pathlib import Path

from shrinklab.errors import LabError
from shrinklab.records.evaluation import Limits, Verdict
from shrinklab.records.model import Checkpoint, ModelIdentity, Plan
from shrinklab.records.storage import Judgement
from shrinklab.runtime import digests
from shrinklab.storage import folders, lease, upload
from shrinklab.storage.connection import Connection
from shrinklab.storage.workspace import Workspace

RELEASES = {"2025.01": "minio-server=2025.01", "2024.02": "minio-server=2024.02"}
LIMITS = Limits(max_kl=1, min_top1_agreement=0, max_perplexity_ratio=2, max_score_drop=1)
PASS = Judgement(verdict=Verdict(outcome="pass", limits=LIMITS, tasks=[], checks=[]))
FATES = (None, signal.SIGKILL, signal.SIGSTOP)  # of the first writer, at a random request
REFUSED = 3


def model(folder, shards=2, base="one", size=20_000):
    """A checkpoint of small random files. Its shards have the names of any other with as many."""
    folder.mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", *(f"model-{n}-of-{shards}.safetensors" for n in range(shards))):
        (folder / name).write_bytes(os.urandom(size))
    unset = dict.fromkeys(("effort", "group_size", "dampening_frac", "observer", "smoothing_strength"))
    return Checkpoint(
        base=ModelIdentity(model_id=base, revision=None, digest=base, architecture="Llama"),
        plan=Plan(quantization_type="int8", method="rtn", **unset),
        calibration=None,
        versions={},
        output_path="model",
        path=folder,
        bytes=0,
        files=digests.of_folder(folder),
    )


def send(s3, checkpoint, prefix="", overwrite=False):
    return upload.upload(checkpoint, PASS, s3, prefix, overwrite, Workspace(checkpoint.path.parent / "workspace"))


def marked_complete(s3, folder):
    """The digests of the bytes in a folder whose manifest says `complete`, else None. The manifest must list them."""
    read = {
        name: s3.client.get_object(Bucket=s3.bucket, Key=item["Key"])["Body"].read()
        for name, item in s3.objects(folder).items()
    }
    manifest = json.loads(read.pop(folders.MANIFEST, "{}"))
    if not manifest.get("complete"):
        return None
    found = {name: hashlib.sha256(body).hexdigest() for name, body in read.items()}
    assert found == {name: entry["sha256"] for name, entry in manifest["files"].items()}, f"{folder} is a mixture"
    return found


def _write(s3, checkpoint, prefix, overwrite, start, fate=None, request=0):
    s3, count = replace(s3), itertools.count(1)  # with a client of its own

    def meet_fate(**_):
        if fate and next(count) == request:
            os.kill(os.getpid(), fate)

    s3.client.meta.events.register("before-send.s3.*", meet_fate)
    start.wait()
    try:
        send(s3, checkpoint, prefix, overwrite)
    except LabError as error:
        assert "is taken" in str(error), error
        sys.exit(REFUSED)


def race(s3, folder, fate, chance):
    prefix, context, overwrite = folder.name, multiprocessing.get_context("fork"), chance.random() < 0.3
    old, first = (model(folder / name, chance.randint(1, 3)) for name in ("old", "first"))
    second = model(folder / "second", chance.randint(1, 3), base=chance.choice(["one", "one", "two"]))
    if chance.random() < 0.5:
        send(s3, old, prefix)
    start = context.Barrier(2)
    writers = [
        context.Process(target=_write, args=(s3, first, prefix, overwrite, start, fate, chance.randint(3, 45))),
        context.Process(target=_write, args=(s3, second, prefix, overwrite, start)),
    ]
    for process in writers:
        process.start()
    writers[1].join(30)
    stalled, held_up = False, writers[1].is_alive()  # MinIO keeps an object locked during a half-sent request
    if fate == signal.SIGSTOP and writers[0].is_alive():
        stalled = os.waitid(os.P_PID, writers[0].pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT).si_code == os.CLD_STOPPED
        if not held_up:
            marked_complete(s3, f"{prefix}/model")
        os.kill(writers[0].pid, signal.SIGCONT)
    assert stalled or not held_up, "a writer was blocked by one that had ended"
    for process in writers:
        process.join(60)
    codes = [process.exitcode for process in writers]
    assert codes[0] in (0, REFUSED, -signal.SIGKILL) and codes[1] in (0, REFUSED), codes
    found = marked_complete(s3, f"{prefix}/model")
    assert found in (None, old.files, first.files, second.files)
    assert found or 0 not in codes, "an upload succeeded, and left no model"
    assert overwrite or first.base == second.base or codes != [0, 0], "one base replaced another"
    happened = "killed" if codes[0] < 0 else "stalled" if stalled else "undisturbed"
    return f"{happened}, {'one whole model' if found else 'none marked complete'}{', held up' * held_up}"


if __name__ == "__main__":
    lease.SECONDS = 1
    root, chance, s3 = Path(sys.argv[1]), random.Random(sys.argv[3]), Connection.from_variables()
    print(json.dumps([race(s3, root / f"race-{n}", FATES[n % 3], chance) for n in range(int(sys.argv[2]))]))
