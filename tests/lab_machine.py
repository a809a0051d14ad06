"""A state machine of two workspaces and one bucket, in which nothing may be lost or published without a pass.

It knows nothing of the kit's rules for names. It looks at the disk and the bucket before and after each action, and
allows only the changes that the user asked for.
"""

import itertools
import json
import os
import re
import shutil
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from unittest import mock

import kit
import pytest
from botocore.client import BaseClient
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import shrinklab
from shrinklab.classroom.reset import reset
from shrinklab.runtime import digests
from shrinklab.runtime import kit as own
from shrinklab.storage import atomic, folders, lease

COMMON = {"profile": "quick", "method": "rtn", "eval_tasks": "none", "num_heldout_samples": 4, "s3_prefix": "lab"}
PASSING = {"max_kl": 9, "min_top1_agreement": 0, "max_perplexity_ratio": 9}
FAILING = PASSING | {"max_kl": 1e-12}
WORKSPACES = st.sampled_from(["one", "two"])
PICK = st.integers(0, 11)
# After how many writes an action is stopped, and whether by a kill, which lets no clean-up run.
STOP = st.tuples(st.integers(0, 40), st.booleans())
READS = ("Get", "Head", "List")


@dataclass(frozen=True)
class Model:
    identity: tuple[str, str]  # the base's folder, and the type
    weights: str


@contextmanager
def stopping(after, killed):
    """Raise KeyboardInterrupt in place of a rename, a deletion or a write to S3, and after a kill of all later ones."""
    count = itertools.count()

    def guarded(function, is_write=lambda *_: True):
        def call(*arguments, **keywords):
            if is_write(*arguments) and ((number := next(count)) == after or (killed and number > after)):
                raise KeyboardInterrupt
            return function(*arguments, **keywords)

        return call

    to_s3 = guarded(BaseClient._make_api_call, lambda _, operation, *__: not operation.startswith(READS))
    with ExitStack() as stack:
        stack.enter_context(suppress(KeyboardInterrupt))
        stack.enter_context(mock.patch.object(BaseClient, "_make_api_call", to_s3))
        for name in ("rename", "replace", "unlink"):
            stack.enter_context(mock.patch.object(os, name, guarded(getattr(os, name))))
        yield


class Lab(RuleBasedStateMachine):
    def __init__(self, start, root, store, patch, tally):
        super().__init__()
        self.root, self.bases, self.tally = root, [start / run / "final" for run in ("run1", "run2")], tally
        shutil.copytree(start / "workspaces", root)
        self.s3 = replace(store, bucket=f"b{uuid.uuid4().hex[:12]}")
        self.s3.client.create_bucket(Bucket=self.s3.bucket)
        kit.attach(patch, self.s3)
        self.files, self.objects = {}, {}  # the user's own, with their content
        self.clock, self.last_pass, self.last_failure = itertools.count(1), {}, {}
        self.actions = 0  # since the last reset
        self.condemned = set()  # (name, weights) that failed while the bucket held them
        for workspace in ("one", "two"):
            self.last_pass |= {model.weights: 0 for model in self.on_disk(workspace).values()}
        self.upload("one", 0, by_name=False, overwrite=False)

    def teardown(self):
        shutil.rmtree(self.root)

    def on_disk(self, workspace):
        found = {}
        for entry in (self.root / workspace).glob("models/*"):
            name = entry.name.removeprefix(".").removesuffix(".shrinklab-old")
            folder = atomic.current(entry.with_name(name))
            if not name.startswith("my-") and "shrinklab-new" not in name and (folder / "shrinklab.json").exists():
                made = json.loads((folder / "shrinklab.json").read_text())
                assert all((folder / file).exists() for file in made["files"]), f"{folder} is not whole"
                identity = made["base"]["model_id"], made["plan"]["quantization_type"]
                found[name] = Model(identity, digests.sha256(folder / "model.safetensors"))
        return found

    def in_bucket(self):
        """Return the models that have their weights at a published path, and the names of those marked complete."""
        found, complete = {}, set()
        for name in {key.partition("/")[0] for key in self.s3.objects("lab") if key.count("/") == 1}:
            if (manifest := folders.read_manifest(self.s3, f"lab/{name}")) and manifest.files:
                stored = folders.stamps(self.s3, f"lab/{name}", ["model.safetensors"])["model.safetensors"]
                found[name] = Model((manifest.base.model_id, manifest.plan.quantization_type), stored)
                if manifest.complete:
                    assert folders.require_complete(self.s3, f"lab/{name}").digests["model.safetensors"] == stored
                    complete.add(name)
        return found, complete

    def settings_for(self, workspace, base, scheme, **more):
        return COMMON | {"workspace": self.root / workspace, "model_id": base, "quantization_type": scheme} | more

    def chosen(self, workspace, pick, by_name):
        """Return the settings for one of a workspace's models, or for one that it lacks."""
        models = sorted(self.on_disk(workspace).items()) or [("absent", Model((self.bases[0], "int8"), ""))]
        name, model = models[pick % len(models)]
        return self.settings_for(workspace, *model.identity, output_path=name if by_name else None), model.identity

    def act(self, function, given, stop, disk_may_replace=lambda *_: False, bucket_may_replace=lambda *_: False):
        """Call a stage, and check that it replaced only what it may. Returns its record, unless it was stopped."""
        disk, (bucket, _), record = {each: self.on_disk(each) for each in ("one", "two")}, self.in_bucket(), None
        outcome, self.actions = "stopped", self.actions + 1
        with stopping(*stop) if stop else ExitStack():
            try:
                record, outcome = function(**given), "done"
            except shrinklab.LabError as error:
                outcome = "refused"
                note(f"Refused: {error}")
                self.tally[f"advice: {re.split(r'[.:] ', str(error))[-1][:50]}"] += 1
        self.tally[f"{function.__name__} {outcome}"] += 1
        for workspace, models in disk.items():
            now = self.on_disk(workspace)
            for name, model in models.items():
                ours = self.root / workspace == given["workspace"] and outcome != "refused"
                assert now.get(name) == model or (name in now and ours and disk_may_replace(name, model)), name
        now, _ = self.in_bucket()
        for name, model in bucket.items():
            assert now.get(name) == model or (name in now and bucket_may_replace(name, model)), name
        return record, outcome

    @rule(
        workspace=WORKSPACES,
        base=st.integers(0, 1),
        scheme=st.sampled_from(["int8", "fp8"]),
        observer=st.sampled_from(["mse", "minmax"]),
        name=st.sampled_from([None, "shared"]),
        overwrite=st.sampled_from([False, False, True]),
    )
    def quantize(self, workspace, base, scheme, observer, name, overwrite, stop=None):
        identity = str(self.bases[base]), scheme
        given = self.settings_for(workspace, *identity, observer=observer, output_path=name, overwrite=overwrite)

        def may_replace(held_name, held):
            return (held_name == name and overwrite) or (
                held.identity == identity and (held_name == "shared") == bool(name)
            )

        record, outcome = self.act(shrinklab.quantize, given, stop, disk_may_replace=may_replace)
        assert not record or self.on_disk(workspace)[record.output_path].identity == identity
        added = any(path.name == "notes.txt" and "models" in path.parts for path in self.files)
        assert outcome != "refused" or name or added, "a default name was refused"

    @rule(workspace=WORKSPACES, pick=PICK, by_name=st.booleans(), passing=st.booleans())
    def evaluate(self, workspace, pick, by_name, passing, stop=None):
        given, identity = self.chosen(workspace, pick, by_name)
        record, outcome = self.act(shrinklab.evaluate, given | (PASSING if passing else FAILING), stop)
        models, time = self.on_disk(workspace), next(self.clock)
        if passing and outcome != "refused":  # one that was stopped may have given its pass, to any that it could mean
            names = [record.output_path] if record else [n for n, model in models.items() if model.identity == identity]
            self.last_pass |= {models[name].weights: time for name in names}
            self.condemned -= {(name, models[name].weights) for name in names}
        if record:
            model = models[record.output_path]
            assert record.verdict.passed == passing and model.identity == identity
            if not passing:
                self.last_failure[workspace, record.output_path, model.weights] = time
                stored = folders.read_manifest(self.s3, f"lab/{record.output_path}")
                if stored and stored.digests == record.files:
                    self.condemned.add((record.output_path, model.weights))

    @rule(workspace=WORKSPACES, pick=PICK, by_name=st.booleans(), overwrite=st.sampled_from([False, False, True]))
    def upload(self, workspace, pick, by_name, overwrite, stop=None):
        given, identity = self.chosen(workspace, pick, by_name)
        models = self.on_disk(workspace)

        def has_pass(name):
            weights = models[name].weights
            return self.last_pass.get(weights, -1) > self.last_failure.get((workspace, name, weights), -1)

        def may_replace(name, held):
            return name in models and has_pass(name) and (overwrite or held.identity == identity)

        record, _ = self.act(shrinklab.upload, given | {"overwrite": overwrite}, stop, bucket_may_replace=may_replace)
        if record and record.verdict.passed:
            stored, complete = self.in_bucket()
            name = record.output_path
            assert has_pass(name) and name in complete and stored[name] == models[name]

    @rule(workspace=WORKSPACES, pick=PICK, observer=st.sampled_from(["mse", "minmax"]), stop=STOP)
    def interrupt_quantize(self, workspace, pick, observer, stop):
        given, (base, scheme) = self.chosen(workspace, pick, by_name=True)
        name = "shared" if given["output_path"] == "shared" else None
        self.quantize(workspace, int("run2" in str(base)), scheme, observer, name, False, stop=(stop[0] // 2, stop[1]))

    @rule(workspace=WORKSPACES, pick=PICK, passing=st.booleans(), stop=STOP)
    def interrupt_evaluate(self, workspace, pick, passing, stop):
        self.evaluate(workspace, pick, True, passing, stop=(stop[0] // 2, stop[1]))

    @rule(workspace=WORKSPACES, pick=PICK, stop=STOP)
    def interrupt_upload(self, workspace, pick, stop):
        self.upload(workspace, pick, True, False, stop=stop)

    @precondition(lambda self: self.actions >= 6)  # so that there is usually something to lose
    @rule(workspace=WORKSPACES, files_only=st.booleans())
    def reset(self, workspace, files_only):
        other = "two" if workspace == "one" else "one"
        disk, bucket = self.on_disk(other), self.in_bucket()
        lab = shrinklab.Settings.of(**self.settings_for(workspace, self.bases[0], "int8"))
        (row,) = reset(lab, None, really=True, files_only=files_only)
        assert not row.problems and self.on_disk(other) == disk
        assert self.in_bucket() == (bucket if files_only else ({}, set()))
        left = [line.partition(": ")[0] for line in row.left]
        assert all(any(map(path.is_relative_to, left)) for path in self.files if path.is_relative_to(lab.workspace))
        self.last_failure = {key: time for key, time in self.last_failure.items() if key[0] != workspace}
        self.tally["reset done"] += 1
        self.actions = 0

    @rule(
        workspace=WORKSPACES,
        pick=PICK,
        place=st.sampled_from(
            [
                *("models/{}/.git/HEAD", "models/{}/README.md", "models/{}/notes.txt", "records/{}/tune/notes.txt"),
                *("logs/mine.log", "runs/mine.gguf", "cache/mine", "copy", "link", "bucket"),
            ]
        ),
    )
    def keep_something(self, workspace, pick, place):
        """Add or edit a file, copy a model, link to a copy elsewhere, or put an object beside a stored model."""
        root, unique = self.root / workspace, uuid.uuid4().hex
        name = self.chosen(workspace, pick, by_name=True)[0]["output_path"]
        if place == "bucket":
            self.objects[key := f"lab/{name}/notes.txt"] = unique.encode()
            self.s3.client.put_object(Bucket=self.s3.bucket, Key=key, Body=unique.encode())
        elif place.startswith(("models", "copy", "link")) and not (root / "models" / name).exists():
            return
        elif place in ("copy", "link"):
            mine = root / "models" / f"my-{unique}"
            copy = shutil.copytree(root / "models" / name, mine if place == "copy" else self.root / unique)
            if place == "link":
                mine.symlink_to(copy)
            self.files |= {path: path.read_bytes() for path in mine.iterdir() if path.is_file()}
        else:
            (path := root / place.format(name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(unique)
            self.files[path] = unique.encode()

    @invariant()
    def the_users_files_are_whole(self):
        for path, content in self.files.items():
            workspace, *parts = path.relative_to(self.root).parts
            # A killed save leaves them in a hidden folder, from which the next command puts them back.
            set_aside = self.root.joinpath(workspace, parts[0], f".{parts[1]}.shrinklab-old", *parts[2:])
            assert any(place.is_file() and place.read_bytes() == content for place in (path, set_aside)), path
        for key, content in self.objects.items():
            assert self.s3.client.get_object(Bucket=self.s3.bucket, Key=key)["Body"].read() == content

    @invariant()
    def whatever_is_published_has_passed(self):
        stored, complete = self.in_bucket()
        self.condemned &= {(name, model.weights) for name, model in stored.items()}
        for name in complete:
            assert stored[name].weights in self.last_pass and (name, stored[name].weights) not in self.condemned, name


def run(folder, base, store, number, runs, steps):
    """Run the machine with this seed, and return how often each action had each outcome."""
    start, tally = folder / "start", Counter()
    first, second = (shutil.copytree(base, start / run / "final") for run in ("run1", "run2"))
    kit.damage(second, "down_proj")
    for workspace, model in (("one", first), ("two", second)):
        given = COMMON | {"workspace": start / "workspaces" / workspace, "model_id": model, "output_path": None}
        shrinklab.quantize(**given)
        shrinklab.evaluate(**given, **PASSING)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(own, "ROOT", folder)  # a reset puts the checkout's notebooks back
        patch.setattr(lease, "SECONDS", 1.0)
        options = settings(
            max_examples=runs,
            stateful_step_count=steps,
            derandomize=False,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        machine = seed(number)(lambda: Lab(start, folder / uuid.uuid4().hex, store, patch, tally))
        run_state_machine_as_test(machine, settings=options)
    return tally
