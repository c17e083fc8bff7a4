"""Progress with the time left: a bar on a terminal, and plain lines in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from kernwatch.cli.output import printable, say
from kernwatch.model.metric import format_duration
from kernwatch.model.run import FAILURES, Measurement
from kernwatch.runner.progress import Progress
from kernwatch.secrecy import redact

_LINE_SECONDS = 30
_MAX_FAILURE_LINES = 20


class ConsoleProgress(Progress):
    def __init__(self, main: Progress | None = None) -> None:
        """One beside a `main` one draws no bar, and prints through that."""
        self._main = main
        self._lock = threading.Lock()
        self._bar: bars.Progress | None = None

    def say(self, message: str) -> None:
        if self._main:
            self._main.say(message)
        elif self._bar:
            self._bar.console.out(printable(redact(message)), highlight=False)
        else:
            say(message)

    def beside(self) -> Progress:
        return ConsoleProgress(self)

    @contextmanager
    def stage(self, name: str, total: int) -> Iterator[None]:
        self._stage, self._total, self._done, self._failed = name, total, 0, 0
        self._started = self._last_line = time.monotonic()
        if self._main or not (total and sys.stderr.isatty()):
            if total:
                self.say(f"{name}: {total:,} to do")
            yield
            return
        # Drawn only between kernels: a drawing thread would disturb a CPU's timings.
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.fields[left]}"),
            console=Console(stderr=True),
            auto_refresh=False,
        )
        self._task = self._bar.add_task(name, total=total, left="")
        try:
            with self._bar:
                yield
        finally:
            self._bar = None

    def advance(self, result: Measurement) -> None:
        with self._lock:
            self._done += 1
            self._failed += result.status in FAILURES
            if result.status in FAILURES and self._failed <= _MAX_FAILURE_LINES:
                self.say(f"  {result.key}: {result.status}: {result.reason}")
            moment, remaining = time.monotonic(), self._total - self._done
            seconds = (moment - self._started) / self._done * remaining
            left = f"about {format_duration(seconds)} left" if remaining else ""
            if self._bar:
                due = moment - self._last_line > 0.1
                self._bar.update(self._task, completed=self._done, left=left, refresh=due)
            elif due := remaining > 0 and moment - self._last_line > _LINE_SECONDS:
                self.say(f"{self._stage}: {self._done:,} of {self._total:,}, {left}")
            if due:
                self._last_line = moment
