"""From a profiler's events to samples, and how many samples to take.

Each call stands between a cache flush and a marker kernel; what runs from a marker to the next
flush is the check. The profiler can lose events silently, and a partial trace must never pass for
a time.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple


class DeviceEvent(NamedTuple):
    start_ns: int
    duration_ns: int
    name: str

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns


@dataclass
class Samples:
    """The times of some calls, and what the profiler saw of each, if it was the clock."""

    times_us: list[float] = field(default_factory=list)
    spans_us: list[float] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    @property
    def idle_us(self) -> float:
        """The median over the calls of the gaps between a call's events."""
        calls = zip(self.spans_us, self.times_us, strict=True)
        return statistics.median(span - busy for span, busy in calls)


class LostEvents(Exception):
    pass


class NoEvents(LostEvents):
    """The profiler saw nothing of the kernel at all."""


def split_calls(events: Iterable[DeviceEvent], flush: str, marker: str, calls: int) -> Samples:
    """`flush` and `marker` are event names. One more marker stands before the first call.

    A trace counts only if it has every call, each with the same events, and all with a duration.
    """
    ordered = sorted(events)
    if any(event.start_ns <= 0 and event.name != flush for event in ordered):
        raise LostEvents("the profiler gave an event no time")
    marks = [place for place, event in enumerate(ordered) if event.name == marker]
    if len(marks) != calls + 1:
        raise LostEvents(f"the profiler saw {max(0, len(marks) - 1)} of {calls} calls")
    groups = [_after_flush(ordered[start + 1 : end], flush) for start, end in pairwise(marks)]
    if not any(groups):
        raise NoEvents("the profiler saw none of the kernel's events")
    if len({tuple(sorted(event.name for event in group)) for group in groups}) > 1:
        raise LostEvents("the profiler saw other events for some calls than for the rest")
    if any(event.duration_ns <= 0 for group in groups for event in group):
        raise LostEvents("the profiler gave an event no time")
    return Samples(
        times_us=[_busy_ns(group) / 1000 for group in groups],
        spans_us=[
            (max(event.end_ns for event in group) - group[0].start_ns) / 1000 for group in groups
        ],
        names=[event.name for event in groups[0]],
    )


def _after_flush(events: Sequence[DeviceEvent], flush: str) -> Sequence[DeviceEvent]:
    places = [place for place, event in enumerate(events) if event.name == flush]
    if len(places) != 1:
        raise LostEvents(f"the profiler saw {len(places)} cache flushes for one call")
    return events[places[0] + 1 :]


def _busy_ns(events: Sequence[DeviceEvent]) -> int:
    """The time that `events`, in order of their start, cover. Overlap counts once."""
    busy = covered_until = 0
    for event in events:
        busy += max(0, event.end_ns - max(event.start_ns, covered_until))
        covered_until = max(covered_until, event.end_ns)
    return busy


# How long to warm up and how many samples to take.


WARM_UP_SECONDS = 0.03
SAMPLING_SECONDS = 0.4
TARGET_NOISE = 0.01
MIN_SAMPLES = 3
MAX_SAMPLES = 200
_FIRST_BATCH = 20
# The fewest whose range is a 95% interval of their median.
_FULL_INTERVAL = 6
# Calls that take longer than this together are mostly steady, and need no more of a first batch.
_BRISK_SECONDS = 0.01
# Device timers tick in steps of some 30 ns, which no number of samples can refine.
_RESOLUTION_US = 0.04


@dataclass(frozen=True)
class Timing:
    samples: Samples
    time_us: float
    noise: float
    settled: bool


def warm_up(timed_call: Callable[[], float]) -> None:
    """Call until three times in a row agree within 5%, within a cap."""
    deadline = time.monotonic() + WARM_UP_SECONDS
    times = [timed_call()]
    while time.monotonic() < deadline and (
        len(times) < 3 or max(times[-3:]) > 1.05 * min(times[-3:])
    ):
        times.append(timed_call())


@dataclass(frozen=True)
class FirstBatch:
    """Its length follows from how long its calls take, anew each time that it is gone through."""

    seconds: float
    brisk_seconds: float

    def __iter__(self) -> Iterator[int]:
        started = time.monotonic()
        for done in range(_FIRST_BATCH):
            limit = self.brisk_seconds if done >= _FULL_INTERVAL else self.seconds
            if done >= MIN_SAMPLES and time.monotonic() - started > limit:
                return
            yield done


def sample(clock: Callable[[Iterable[int]], Samples], seconds: float | None = None) -> Timing:
    """Take batches until the median's interval is tight, or a cap is reached.

    `clock` times one call for each item that it is given. `seconds` is for one round of many.
    """
    started, brisk = time.monotonic(), seconds / 4 if seconds else _BRISK_SECONDS
    seconds = seconds or SAMPLING_SECONDS
    samples = clock(FirstBatch(seconds / 4, brisk))
    while True:
        times = samples.times_us
        low, high = median_interval(times)
        median, half_width = statistics.median(times), (high - low) / 2
        settled = half_width <= max(TARGET_NOISE * median, _RESOLUTION_US)
        elapsed = time.monotonic() - started
        affordable = int((seconds - elapsed) / elapsed * len(times))
        # Starting and stopping the profiler costs as much as ten short calls.
        wanted = max(len(times), _FIRST_BATCH - len(times))
        count = min(wanted, affordable, MAX_SAMPLES - len(times))
        if settled or count < MIN_SAMPLES:
            return Timing(samples, median, half_width / median, settled)
        batch = clock(range(count))
        if sorted(batch.names) != sorted(samples.names):
            raise LostEvents("the profiler saw other events in one batch than in another")
        samples.times_us += batch.times_us
        samples.spans_us += batch.spans_us


def median_interval(values: Sequence[float]) -> tuple[float, float]:
    """The distribution-free 95% interval of the median; the whole range for a few values."""
    ordered = sorted(values)
    skipped = max(0, math.floor(len(values) / 2 - 0.98 * math.sqrt(len(values)) - 0.5))
    return ordered[skipped], ordered[-1 - skipped]
