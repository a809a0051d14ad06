"""Long steps: the user sees their progress, and the libraries' chatter goes to a log file."""

import errno
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, TypeVar
from unittest.mock import patch

from shrinklab.core.errors import LabError
from shrinklab.core.workspace import Workspace

SECONDS_BETWEEN_LINES = 10
T = TypeVar("T")


class _Log:
    """The file of the step that is running. Libraries keep the stream that they saw on import, so it never closes."""

    file: TextIO | None = None
    console: TextIO | None = None

    def write(self, text: str) -> int:
        return self.file.write(text) if self.file else len(text)

    def flush(self) -> None:
        if self.file:
            self.file.flush()

    def __getattr__(self, name: str) -> Any:
        return (lambda: False) if name == "isatty" else getattr(self.file or sys.__stderr__, name)


_log: Any = _Log()
_hushing: list[object] = []
_steps: list["Progress"] = []


def say(line: str) -> None:
    """Tell the user something: on standard error, except in Jupyter, which would paint that red."""
    print(line, file=_console(), flush=True)


def hushed(function: Callable[..., T]) -> Callable[..., T]:
    """The function, with its steps reporting only while they are slow. For one that is called many times."""

    def call(*args: Any, **kwargs: Any) -> T:
        _hushing.append(function)
        try:
            return function(*args, **kwargs)
        finally:
            _hushing.pop()

    return call


def done(line: str) -> None:
    if not _hushing:
        say(line)


def _console() -> TextIO:
    return _log.console or (sys.stdout if "ipykernel" in sys.modules else sys.stderr)


class Progress:
    def __init__(self, label: str) -> None:
        self.label, self.done, self.total, self.unit = label, 0.0, 0.0, ""
        self._started = time.monotonic()
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return round(time.monotonic() - self._started, 2)

    def expect(self, total: float, unit: str) -> None:
        self.done, self.total, self.unit = 0, total, unit

    def advance(self, amount: float = 1) -> None:
        with self._lock:
            self.done += amount

    def line(self) -> str:
        count = f"{min(self.done, self.total):,.0f} of {self.total:,.0f} {self.unit}, " if self.total else ""
        return f"{self.label}: {count}{self.seconds:.0f} s"


def current() -> Progress:
    """The innermost running step, for code that counts work without knowing who is watching."""
    return _steps[-1] if _steps else Progress("")


@contextmanager
def quiet(workspace: Workspace) -> Iterator[None]:
    """Send what libraries print to logs/libraries.log."""
    if _log.file:
        yield
        return
    with ExitStack() as stack:
        file = stack.enter_context((workspace.folder("logs") / "libraries.log").open("a", encoding="utf-8"))
        _log.console, _log.file = _console(), file
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        for handler in {handler for logger in loggers for handler in getattr(logger, "handlers", ())}:
            if vars(handler).get("stream") in (sys.stdout, sys.stderr):
                stack.callback(handler.setStream, handler.setStream(_log))
        if "ipykernel" in sys.modules:  # there, the libraries' progress bars are widgets
            stack.enter_context(patch("ipykernel.zmqshell.ZMQDisplayPublisher.publish"))
        stack.enter_context(redirect_stdout(_log))
        stack.enter_context(redirect_stderr(_log))
        try:
            yield
        finally:
            _log.console = _log.file = None


@contextmanager
def step(label: str, workspace: Workspace) -> Iterator[Progress]:
    """Run a block quietly, with a line of progress every few seconds and one at the end."""
    progress, finished = Progress(label), threading.Event()

    def report() -> None:
        while not finished.wait(SECONDS_BETWEEN_LINES):
            if current() is progress:
                say(progress.line())

    reporter = threading.Thread(target=report, daemon=True)
    _steps.append(progress)
    try:
        with quiet(workspace):
            reporter.start()
            yield progress
    except Exception as error:
        # safetensors and other Rust libraries pass on only the text of the system's error.
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(error):
            raise LabError(f"{label}: the disk of {workspace.root} is full. Free some space and run again.") from error
        raise
    finally:
        finished.set()
        _steps.remove(progress)
    done(f"{label}: done in {progress.seconds:.0f} s")
