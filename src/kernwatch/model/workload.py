"""Workloads: the problems of a model, each with how often it is called."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from kernwatch.model.kernel import digest
from kernwatch.model.metric import format_time

MOST_CALLS = 10**12
ONLY_TRACKED = "A cost is the time of the tracked kernels, not of the whole model."
"""Said wherever a cost is."""


@dataclass(frozen=True)
class Step:
    """What a model's `config.json` leaves open. Each field is named as its flag."""

    # "prefill" or "decode".
    phase: str | None = None
    batch: int | None = None
    seq: int | None = None
    tp: int | None = None


@dataclass(frozen=True)
class Call:
    problem: str
    # In one `per`. The mean of several steps need not be whole.
    calls: int | float
    # The same problem in the other fp8 family, for the devices that have that one.
    twin: str | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One version. The newest of a name applies, and one with no problems removes it."""

    name: str
    time: str
    problems: tuple[Call, ...] = ()
    # Such as "token". None if the source lists shapes, and not how often each ran.
    per: str | None = None
    source: str = ""
    # Of a trace's device time, the share that the problems took.
    device_share: float | None = None
    notes: tuple[str, ...] = ()

    @cached_property
    def version(self) -> str:
        return digest(sorted((call.problem, call.calls) for call in self.problems))[:8]

    @property
    def calls(self) -> float:
        return sum(call.calls for call in self.problems)

    @property
    def ids(self) -> set[str]:
        return {name for call in self.problems for name in (call.problem, call.twin) if name}

    def require_sound(self) -> None:
        """For one from a file. Raises ValueError."""
        names = [call.problem for call in self.problems]
        counts_fit = all(0 < call.calls <= MOST_CALLS for call in self.problems)
        if not (self.name and counts_fit and len(set(names)) == len(names)):
            raise ValueError(f"a workload has each problem once, with up to {MOST_CALLS:,} calls")


@dataclass(frozen=True, kw_only=True)
class WorkloadCost:
    """`time_us` is that of `calls_measured`, and None if there are none."""

    workload: str
    version: str
    per: str | None
    device: str
    commit: str
    backend: str
    variant: str
    clock: str | None
    time_us: float | None
    calls: float
    calls_measured: float
    # The problems that have no time.
    missing: list[str]

    @property
    def words(self) -> str:
        if self.time_us is None:
            return "no time"
        partial = partial_words(self.calls_measured, self.calls)
        return f"{format_time(self.time_us)} {per_words(self.per)}" + (partial and f", {partial}")


@dataclass(frozen=True, kw_only=True)
class WorkloadChange:
    """Both times are of the same `calls_measured`, so a missing kernel is never a speed-up."""

    workload: str
    backend: str
    device: str
    per: str | None
    base_us: float | None
    head_us: float | None
    ratio: float | None
    # "slower", "faster", "same", or "broken" if any calls are.
    verdict: str
    calls: float
    calls_measured: float
    # Those of the kernels that worked on the base and do not on the head.
    calls_broken: float = 0
    # What the kernels that have no time on the head took on the base.
    left_out_us: float = 0

    @property
    def weight(self) -> float:
        """About what share of the workload it costs or saves. Shapes without counts have none."""
        moved = abs((self.ratio or 1) - 1) * self.calls_measured
        return (moved + self.calls_broken) / self.calls if self.per else 0

    @property
    def words(self) -> str:
        """Such as "31.2 → 109 ms a token (77.8 ms more)"."""
        took = f" took {format_time(self.left_out_us)}" * bool(self.left_out_us)
        if self.calls_broken:
            broken, calls = map(format_calls, (self.calls_broken, self.calls))
            words = f"{broken} of its {calls} calls stopped working"
            words += took and f", and{took} {per_words(self.per)}"
            return words + (f"; the rest {self._move}" if self.head_us else "")
        added = (self.head_us or 0) - (self.base_us or 0)
        size = f"{format_time(abs(added))} {'more' if added > 0 else 'less'}"
        size = size if added and self.verdict != "same" else "no clear change"
        partial = partial_words(self.calls_measured, self.calls)
        words = f"{self._move} {per_words(self.per)} ({size})" + (partial and f", {partial}")
        return words + (took and f"; the others{took} on the base")

    @property
    def _move(self) -> str:
        base, head = format_time(self.base_us or 0), format_time(self.head_us or 0)
        return f"{base.removesuffix(f' {head.split()[-1]}')} → {head}"

    @property
    def sentence(self) -> str:
        return f"{self.workload} on {self.backend}: {self.words}"


def problem_ids(workloads: Iterable[Workload]) -> set[str]:
    return set[str]().union(*(workload.ids for workload in workloads))


def per_words(per: str | None) -> str:
    if per is None:
        return "for one call of each listed shape"
    return f"{'an' if per[:1].lower() in 'aeio' else 'a'} {per}"


def format_calls(calls: float) -> str:
    return f"{calls:,.2f}".rstrip("0").rstrip(".")


def partial_words(measured: float, calls: float) -> str:
    """Empty if every call was measured."""
    if math.isclose(measured, calls):
        return ""
    return f"in only {format_calls(measured)} of its {format_calls(calls)} calls"
