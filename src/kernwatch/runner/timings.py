"""Where a job's wall time goes, for `--timings`.

Each moment of a thread belongs to one part, the innermost, so the parts add up to the whole.
A thread that waits for a worker or for other threads takes their parts over with `add`.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import StrEnum


class Part(StrEnum):
    """In the order in which they are printed."""

    START = "Start up"
    CARDS = "Find the cards"
    PLAN = "Plan"
    BUILD = "Build, or wait for builds"
    LOCK = "Wait for the cards"
    PTX = "Compile PTX in the driver"
    WORKERS = "Start and end workers"
    CANARIES = "Canaries and peaks"
    INPUTS = "Make inputs"
    LOAD = "Load and unload"
    FIRST_CALLS = "First calls"
    REFERENCE = "Compute the reference and compare"
    WARM_UP = "Warm up"
    FLUSH = "Flush the cache"
    CALLS = "Timed calls"
    RECORD = "Record each call's output"
    PROFILER_START = "Start the profiler"
    PROFILER_STOP = "Stop the profiler"
    PROFILER_PARSE = "Read the profiler's events"
    LOST = "Calls that crashed or hung"
    JOURNAL = "Write the journal"
    STORE = "Store the run"
    ALERTS = "Alerts, confirming and delivery"
    OTHER = "Other"


class _Ledger(threading.local):
    def __init__(self) -> None:
        self.seconds: defaultdict[Part, float] = defaultdict(float)
        self.part, self.since = Part.OTHER, time.perf_counter()


_ledger = _Ledger()


def switch_to(part: Part) -> Part:
    """Gives the part that ends here."""
    ended, moment = _ledger.part, time.perf_counter()
    _ledger.seconds[ended] += moment - _ledger.since
    _ledger.part, _ledger.since = part, moment
    return ended


@contextmanager
def timed(part: Part, *, whole: bool = False) -> Iterator[None]:
    """With `whole`, the parts inside count as this one too."""
    outer = switch_to(part)
    before = _ledger.seconds.copy() if whole else None
    try:
        yield
    finally:
        if before is not None:
            before[part] += sum(_ledger.seconds.values()) - sum(before.values())
            _ledger.seconds = before
        switch_to(outer)


def take() -> dict[Part, float]:
    """This thread's seconds since it last asked."""
    switch_to(_ledger.part)
    seconds, _ledger.seconds = _ledger.seconds, defaultdict(float)
    return dict(seconds)


def restart() -> None:
    """For an entry point: what this thread did before is no part of the job."""
    switch_to(Part.START)
    take()


def add(seconds: Mapping[Part, float], share: float = 1.0) -> None:
    """Moves time from the current part to those of the work that it has waited for."""
    for part, spent in seconds.items():
        if part is not Part.OTHER:
            _ledger.seconds[part] += spent * share
            _ledger.seconds[_ledger.part] -= spent * share
