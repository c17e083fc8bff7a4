"""A job's progress, and the limit on its time."""

import math
import re
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from kernwatch.errors import InputError
from kernwatch.model.run import Measurement

# How a collection tells its caller where it stands.


class Progress:
    """Silent; the command line overrides it. Methods may be called from several threads."""

    def say(self, message: str) -> None:
        """Something the user should know."""

    def begin(self, stage: str, total: int) -> None:
        """A stage of `total` kernels starts."""

    def advance(self, result: Measurement) -> None:
        """One more kernel of the stage is done."""

    def end(self) -> None:
        """The stage is over."""


# A limit on how long a collection works.


_UNITS = {"h": 3600, "m": 60, "s": 1, "": 1}
_LONGEST = 366 * 24 * 3600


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

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def at_most(self, seconds: float) -> "Budget":
        return Budget(min(seconds, self.left))

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Raises `OutOfTime` inside the block. For the main thread, and never around storing."""
        if self.left > _LONGEST:
            yield
            return
        if self.left <= 0:
            raise OutOfTime
        before = signal.signal(signal.SIGALRM, _run_out)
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


def _run_out(_number: int, _frame: object) -> None:
    raise OutOfTime
