"""Long steps: the user sees their progress, and the libraries' chatter goes to a log file."""

import errno
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO, TypeVar

from shrinklab import compat
from shrinklab.errors import LabError
from shrinklab.runtime import memory

SECONDS_BETWEEN_LINES = 10
T = TypeVar("T")


class _Log:
    """A stream to the running step's log file. Libraries keep the stream that they saw on import, so it stays open."""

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
_without_summaries: list[object] = []
_steps: list["Progress"] = []


def say(line: str) -> None:
    """Tell the user something: on standard error, except in Jupyter, which would paint that red."""
    print(line, file=_console(), flush=True)


def without_summaries(function: Callable[..., T]) -> Callable[..., T]:
    """Wrap a function that is called many times, so that its steps print progress but no closing line."""

    def call(*args: Any, **kwargs: Any) -> T:
        _without_summaries.append(function)
        try:
            return function(*args, **kwargs)
        finally:
            _without_summaries.pop()

    return call


def done(line: str) -> None:
    """Print the closing line of a step."""
    if not _without_summaries:
        say(line)


def _in_jupyter() -> bool:
    """Tell whether this process is a running kernel. A library may import ipykernel without starting one."""
    module = sys.modules.get("ipykernel.kernelapp")
    return module is not None and module.IPKernelApp.initialized()


def _console() -> TextIO:
    return _log.console or (sys.stdout if _in_jupyter() else sys.stderr)


class Progress:
    """How much of a step's work is done."""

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
    """Return the innermost running step, for code that counts work without knowing who is watching."""
    return _steps[-1] if _steps else Progress("")


@contextmanager
def quiet(log: Path) -> Iterator[None]:
    """Send what libraries print to a log file."""
    if _log.file:
        yield
        return
    with ExitStack() as stack:
        file = stack.enter_context(log.open("a", encoding="utf-8"))
        _log.console, _log.file = _console(), file
        loggers = [logging.root, *logging.root.manager.loggerDict.values()]
        for handler in {handler for logger in loggers for handler in getattr(logger, "handlers", ())}:
            if vars(handler).get("stream") in (sys.stdout, sys.stderr):
                stack.callback(handler.setStream, handler.setStream(_log))
        if _in_jupyter():
            stack.enter_context(compat.jupyter_without_display())
        stack.enter_context(redirect_stdout(_log))
        stack.enter_context(redirect_stderr(_log))
        try:
            yield
        finally:
            _log.console = _log.file = None


@contextmanager
def step(label: str, log: Path) -> Iterator[Progress]:
    """Run a block quietly, with a line of progress every few seconds and one at the end."""
    progress, finished = Progress(label), threading.Event()

    def report() -> None:
        while not finished.wait(SECONDS_BETWEEN_LINES):
            if current() is progress:
                say(progress.line())

    reporter = threading.Thread(target=report, daemon=True)
    _steps.append(progress)
    try:
        with quiet(log):
            reporter.start()
            yield progress
    except Exception as error:
        # safetensors and other Rust libraries pass on only the text of the system's error.
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on" in str(error)
        if is_full and not isinstance(error, LabError):
            where = getattr(error, "filename", None) or log.parent
            raise LabError(f"{label}: the disk that holds {where} is full. Free some space and run again.") from error
        if memory.is_exhausted(error):
            memory.release_held_by(error)
            raise LabError(
                f"{label}: the GPU ran out of memory. Finished work is kept. Stop other kernels and servers that use "
                "the GPU, and run again. If there are none, lower max_seq_length, num_calibration_samples or "
                "num_fewshot, or choose a smaller model."
            ) from error
        raise
    finally:
        finished.set()
        _steps.remove(progress)
    done(f"{label}: done in {progress.seconds:.0f} s")
