"""A job's progress, and what ends it early: a time budget or a signal."""

import math
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kernwatch.errors import InputError
from kernwatch.model.run import Measurement

_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_LONGEST = 366 * 24 * 3600


class Progress:
    """Silent; the command line overrides it. Methods may be called from several threads."""

    def say(self, message: str) -> None:
        """Something the user should know."""

    @contextmanager
    def stage(self, name: str, total: int) -> Iterator[None]:
        """Put around the work on `total` kernels."""
        yield

    def advance(self, result: Measurement) -> None:
        """One more kernel of the stage is done."""

    def beside(self) -> "Progress":
        """For stages that run at the same time as this one's."""
        return self


class OutOfTime(BaseException):
    """Unwinds as a signal does: workers end, and the journal keeps what was measured."""


def parse_duration(text: str) -> float:
    """Seconds, from `6h`, `1h30m`, `90s` or a bare number of them."""
    part = r"(\d{1,9}(?:\.\d{1,9})?)([hms]|$)"
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))
    if not (re.fullmatch(f"(?:{part})+", text) and 0 < seconds <= _LONGEST):
        raise InputError(f"{text!r} is not a length of time. Write it like 6h, 1h30m or 90s.")
    return seconds


class Budget:
    def __init__(self, seconds: float = math.inf) -> None:
        self._deadline = time.monotonic() + seconds

    @classmethod
    def parse(cls, text: str) -> "Budget":
        """A user's limit, which must be able to end a hung kernel or a long wait."""
        seconds = parse_duration(text)
        if not _gets_signals():
            raise InputError(
                "A time budget is enforced by a signal, which only the main thread gets. Collect "
                "from the main thread, or leave the budget out."
            )
        return cls(seconds)

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def is_limited(self) -> bool:
        return self._deadline < math.inf

    def at_most(self, seconds: float) -> "Budget":
        return Budget(min(seconds, self.left))

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raises `OutOfTime` inside the block, so it is never put around storing.

        In any thread but the main one it raises only as the block starts.
        """
        if self.left <= 0:
            raise OutOfTime
        if self.left > _LONGEST or not _gets_signals():
            yield
            return
        before = signal.signal(signal.SIGALRM, _raise_out_of_time)
        try:
            signal.setitimer(signal.ITIMER_REAL, max(self.left, 1e-3))
            yield
        except RuntimeError:
            if self.left > 0:
                raise
            raise OutOfTime from None  # In a query, DuckDB raises this in the place of ours.
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)


NO_LIMIT = Budget()


def _gets_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _raise_out_of_time(_number: int, _frame: object) -> None:
    raise OutOfTime


# SIGINT, SIGTERM and SIGHUP unwind the command, so that workers end and runs are stored.

_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_received: list[str] = []


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which typer would answer by itself."""


def catch_signals() -> None:
    _received.clear()
    _handle(_interrupt)


def release_signals() -> None:
    _handle(signal.SIG_DFL)


def raise_if_interrupted() -> None:
    """For code that catches any error: DuckDB turns a signal in a query into a RuntimeError."""
    if _received:
        raise Interrupted(_received[0])


def _handle(handler: "signal._HANDLER") -> None:
    for number in _STOPPING:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, handler)


def _interrupt(number: int, _frame: object) -> None:
    # The same signal again ends the process at once; the journal then holds what was measured.
    signal.signal(number, signal.SIG_DFL)
    _received.append(signal.Signals(number).name)
    if len(_received) == 1:  # systemd sends SIGHUP right after SIGTERM.
        raise_if_interrupted()
