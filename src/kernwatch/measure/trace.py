"""Turning a profiler's device events into the times of calls.

Each call stands between a cache flush and a marker kernel; what runs from a marker to the next
flush is the check. The profiler can lose events silently, and a partial trace must never pass for
a time.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple


class Event(NamedTuple):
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


class LostEvents(Exception):
    pass


class NoEvents(LostEvents):
    """The profiler saw nothing of the kernel at all."""


def split_calls(events: Iterable[Event], flush: str, marker: str, calls: int) -> Samples:
    """`flush` and `marker` are event names. One more marker stands before the first call."""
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


def _after_flush(events: Sequence[Event], flush: str) -> Sequence[Event]:
    places = [place for place, event in enumerate(events) if event.name == flush]
    if len(places) != 1:
        raise LostEvents(f"the profiler saw {len(places)} cache flushes for one call")
    return events[places[0] + 1 :]


def _busy_ns(events: Sequence[Event]) -> int:
    """The time that `events`, in order of their start, cover. Overlap counts once."""
    busy = covered_until = 0
    for event in events:
        busy += max(0, event.end_ns - max(event.start_ns, covered_until))
        covered_until = max(covered_until, event.end_ns)
    return busy
