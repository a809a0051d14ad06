"""What each subcommand does. Each imports what it needs, since most of the libraries are slow to load."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from pydantic_core import to_json

import shrinklab
from shrinklab.config import sources
from shrinklab.config.settings import Settings
from shrinklab.errors import LabError
from shrinklab.records.check import Readiness
from shrinklab.records.evaluation import Evaluation
from shrinklab.records.storage import Upload
from shrinklab.report import tables
from shrinklab.runtime.progress import say

if TYPE_CHECKING:
    from shrinklab.classroom.roster import Attendee, LabRow

LISTS = ("eval_tasks", "users", "rates")
Show = Callable[[object, Iterable[object]], None]  # takes the record for --json, and what to print otherwise


def run(arguments: Namespace) -> None:
    values = sources.gather(dict(arguments.p), arguments.f)
    if arguments.command == "run":
        from shrinklab.notebook import batch, runner

        return batch.run(runner.notebooks(arguments.numbers), batch.combinations(values))
    for name in (name for name, value in values.items() if isinstance(value, list) and name not in LISTS):
        raise LabError(f"{name} is a list, and `{arguments.command}` takes one value. `shrinklab run` does batches.")
    settings = Settings.of(**values)
    with _reserved_stdout() as output:

        def show(record: object, readable: Iterable[object]) -> None:
            text = to_json(record, indent=1).decode() if arguments.json else "\n\n".join(map(str, readable))
            print(text, file=output, flush=True)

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
    """Call the API's function of the command's name. A failing result is shown, and then fails the command."""
    record = getattr(shrinklab, arguments.command)(settings)
    show(record, tables.of_record(record))
    if isinstance(record, Readiness):
        record.require_ready()
    elif isinstance(record, Evaluation | Upload):
        record.require_pass()


def _compile(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.api.common import on_this_machine
    from shrinklab.openshift.pipeline import definition

    for name, value in on_this_machine(settings).items():
        say(f"Pods cannot read {value}, so it is not the default of {name}. An s3:// address would reach them.")
    path = definition.compile_to(arguments.file, settings)
    code = definition.setup_of(settings).provide(path.parent)
    show({"path": path, "code": code}, [f"Wrote {path}", code])


def _submit(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.openshift.pipeline.submit import submit

    record = submit(settings, here=arguments.local)
    show(record.model_dump(exclude_none=True), [tables.facts("Pipeline run", record)])


def _show_removed(removed: list[str], show: Show) -> None:
    show({"removed": removed}, [f"Removed: {', '.join(removed) or 'nothing'}"])


def _serve(arguments: Namespace, settings: Settings, show: Show) -> None:
    if arguments.remove:
        return _show_removed(shrinklab.undeploy(settings), show)
    start = shrinklab.deploy if arguments.cluster else shrinklab.serve
    with start(settings, role="base" if arguments.base else "quantized") as server:
        about = {"url": server.url, "model": server.model, "engine": server.engine}
        show(about, [tables.facts("Serving" if arguments.cluster else "Serving until Ctrl-C", about)])
        server.wait()


def _load_test(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.openshift import locust_pods
    from shrinklab.report import page, plots
    from shrinklab.storage.workspace import Workspace

    if arguments.remove:
        return _show_removed(locust_pods.remove(settings.cluster.namespace), show)
    record = shrinklab.load_test(settings, on_cluster=arguments.cluster)
    page.write(record.output_path, Workspace(settings.workspace), plots.for_report)
    show(record, tables.of_record(record))


def _export(arguments: Namespace, settings: Settings, show: Show) -> None:
    record = shrinklab.export(arguments.file, settings)
    show(record, [tables.facts("GGUF", record)])


def _roster(arguments: Namespace) -> "list[Attendee] | None":
    from shrinklab.classroom import roster

    if arguments.only and not arguments.roster:
        raise LabError("--only picks from a roster. Give one with --roster.")
    return roster.read(arguments.roster, arguments.only) if arguments.roster else None


def _require_no_problems(rows: "Sequence[LabRow]") -> None:
    if troubled := [f"{row.attendee}: {' '.join(row.problems)}" for row in rows if row.problems]:
        raise LabError("\n".join([f"{len(troubled)} of {len(rows)} labs had a problem.", *troubled]))


def _plan(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.classroom.plan import plan
    from shrinklab.classroom.roster import numbered

    record = plan(settings, _roster(arguments) or numbered(1 if arguments.attendees is None else arguments.attendees))
    show(record, [tables.facts("The class needs", {name.replace("_", " "): value for name, value in record})])


def _prefetch(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.classroom import prefetch

    record = prefetch.catch_up(settings, arguments.number) if "number" in arguments else prefetch.prefetch(settings)
    show(record, [tables.facts("Done", record)])


def _status(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.classroom.status import status

    rows = status(settings, _roster(arguments))
    shown = [{name: value for name, value in vars(row).items() if name != "problems"} for row in rows]
    show({"attendees": rows}, [tables.Table("Status", shown)])
    _require_no_problems(rows)


def _reset(arguments: Namespace, settings: Settings, show: Show) -> None:
    from shrinklab.classroom.reset import reset

    if arguments.files_only and arguments.roster:
        raise LabError("--files-only is for your own lab. Leave out --roster.")
    rows = reset(settings, _roster(arguments), arguments.yes, arguments.files_only)
    verb, closing = ("removed", []) if arguments.yes else ("would remove", ["Nothing was removed. Add --yes to do it."])
    lists = []
    for row in rows:
        lists.append(tables.Table(f"{row.attendee}: {verb} {len(row.items)}", [{"": s} for s in row.items + row.notes]))
        if row.left:
            lists.append(tables.Table(f"{row.attendee}: leaves {len(row.left)}", [{"": line} for line in row.left]))
    show({"removed": arguments.yes, "attendees": rows}, [*lists, *closing])
    _require_no_problems(rows)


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
