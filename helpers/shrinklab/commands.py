"""What each subcommand does. Each imports its own stage, since most of them are slow to load."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TextIO

from shrinklab.classroom import roster
from shrinklab.core import sources
from shrinklab.core.errors import LabError
from shrinklab.core.settings import Settings
from shrinklab.core.workspace import Record
from shrinklab.reporting import tables

LISTS = ("eval_tasks", "users", "rates")
Show = Callable[[Record, Iterable[object]], None]


def run(arguments: Namespace) -> None:
    values = sources.gather(dict(arguments.p), arguments.f)
    if arguments.command == "run":
        from shrinklab.lesson import runner

        return runner.run(runner.notebooks(arguments.numbers), runner.combinations(values))
    for name in (name for name, value in values.items() if isinstance(value, list) and name not in LISTS):
        raise LabError(f"{name} is a list, and `{arguments.command}` takes one value. `shrinklab run` does batches.")
    settings = Settings.of(**values)
    with _reserved_stdout() as output:

        def show(record: Record, readable: Iterable[object]) -> None:
            print(
                json.dumps(record, indent=1) if arguments.json else "\n\n".join(map(str, readable)),
                file=output,
                flush=True,
            )

        COMMANDS.get(arguments.command, _stage)(arguments, settings, show)


@contextmanager
def _reserved_stdout() -> Iterator[TextIO]:
    """Keep standard output for the result. Whatever a library or a child prints goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        try:
            yield output
        finally:
            sys.stdout.flush()
            os.dup2(output.fileno(), 1)


def _stage(arguments: Namespace, settings: Settings, show: Show) -> None:
    name = arguments.command.replace("-", "_")
    module = import_module(f"shrinklab.stages.{name}")
    record = getattr(module, name)(settings)
    show(record, tables.of_stage(arguments.command, record))
    if name == "check":
        module.require_ready(record)
    elif "verdict" in record:
        from shrinklab.evaluation.verdict import require_pass

        require_pass(record)


def _compile(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.pipeline import definition

    path = definition.compile_to(arguments.file, settings)
    show({"path": str(path)}, [f"Wrote {path}"])


def _submit(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.pipeline.submit import submit

    record = submit(settings, here=arguments.local)
    show(record, [tables.facts("Pipeline run", record)])


def _serve(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.stages import serve

    role: serve.Role = "base" if arguments.base else "quantized"
    if arguments.remove:
        removed = serve.remove(settings)
        return show({"removed": removed}, [f"Removed: {', '.join(removed) or 'nothing'}"])
    with (serve.deploy if arguments.cluster else serve.serve)(settings, role) as server:
        show(
            server.record(), [tables.facts("Serving" if arguments.cluster else "Serving until Ctrl-C", server.record())]
        )
        server.wait()


def _load_test(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.reporting import plots, report
    from shrinklab.stages import load_test

    if arguments.remove:
        removed = load_test.remove(settings)
        return show({"removed": removed}, [f"Removed: {', '.join(removed) or 'nothing'}"])
    record = load_test.load_test(settings, on_cluster=arguments.cluster)
    report.write(settings, plots.for_report)
    show(record, tables.of_stage("load-test", record))


def _export(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.stages.serve import export

    record = export(settings, arguments.file)
    show(record, [tables.facts("GGUF", record)])


def _roster(arguments: Namespace) -> list[roster.Attendee] | None:
    if arguments.only and not arguments.roster:
        raise LabError("--only picks from a roster. Give one with --roster.")
    return roster.read(arguments.roster, arguments.only) if arguments.roster else None


def _require_no_problems(record: Record) -> None:
    if troubled := [
        f"{row['attendee']}: {' '.join(row['problems'])}" for row in record["attendees"] if row["problems"]
    ]:
        raise LabError("\n".join([f"{len(troubled)} of {len(record['attendees'])} labs had a problem.", *troubled]))


def _plan(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.classroom.plan import plan

    record = plan(
        settings, _roster(arguments) or roster.numbered(1 if arguments.attendees is None else arguments.attendees)
    )
    show(record, [tables.facts("The class needs", {name.replace("_", " "): value for name, value in record.items()})])


def _prefetch(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.classroom import prefetch

    record = prefetch.catch_up(settings, arguments.number) if "number" in arguments else prefetch.prefetch(settings)
    show(record, [tables.facts("Done", record)])


def _status(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.classroom.status import status

    record = status(settings, _roster(arguments))
    columns = ("attendee", "stage", "verdict", "gpus", "leftovers", "pending")
    show(record, [tables.Table("Status", [{name: row.get(name) for name in columns} for row in record["attendees"]])])
    _require_no_problems(record)


def _reset(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.classroom.reset import reset

    if arguments.files_only and arguments.roster:
        raise LabError("--files-only is for your own lab. Leave out --roster.")
    record = reset(settings, _roster(arguments), arguments.yes, arguments.files_only)
    verb, closing = ("removed", []) if arguments.yes else ("would remove", ["Nothing was removed. Add --yes to do it."])
    lists = [
        tables.Table(
            f"{row['attendee']}: {verb} {len(row['items'])}", [{"": line} for line in row["items"] + row["notes"]]
        )
        for row in record["attendees"]
    ]
    show(record, [*lists, *closing])
    _require_no_problems(record)


COMMANDS: dict[str, Callable[[Namespace, Settings, Show], None]] = {
    "compile": _compile,
    "submit": _submit,
    "serve": _serve,
    "load-test": _load_test,
    "export": _export,
    "plan": _plan,
    "prefetch": _prefetch,
    "catch-up": _prefetch,
    "status": _status,
    "reset": _reset,
}
