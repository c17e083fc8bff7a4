"""A `torch.profiler` trace: which operators count, and how much device time each took."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from kernwatch.errors import InputError
from kernwatch.formats.problem_lists.aten import OPERATORS, AtenCall, call_problems
from kernwatch.formats.problem_lists.listed import (
    MAX_PROBLEMS,
    CallTally,
    Listed,
    ProblemList,
    Unstated,
)
from kernwatch.formats.problem_lists.trace_events import TraceEvent, read_events
from kernwatch.ops import Problem

_ON_HOST = {"cpu_op", "user_annotation", "Operator"}
_LAUNCHES = {"cuda_runtime", "cuda_driver", "Runtime"}
_ON_DEVICE = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
_NAMED_OPERATORS = 5


class _Spans:
    """Events of one thread, in arrays: a trace has millions. A label is a place in a list."""

    def __init__(self) -> None:
        self.starts, self.lengths, self.labels = array("d"), array("d"), array("i")

    def add(self, start: float, length: float, label: int) -> None:
        self.starts.append(start)
        self.lengths.append(length)
        self.labels.append(label)

    def label_around(self, start: float, length: float) -> int | None:
        """For sorted spans. Times are rounded, so the middle decides and not the end."""
        at = bisect_right(self.starts, start) - 1
        if at < 0 or length > self.lengths[at]:
            return None
        return self.labels[at] if start - self.starts[at] + length / 2 < self.lengths[at] else None


class _Thread:
    def __init__(self) -> None:
        self.calls = _Spans()
        # Whatever may have launched a kernel, each with the id that its kernels carry.
        self.launchers, self.ids = _Spans(), array("q")


class _Timeline:
    def __init__(self) -> None:
        self.threads: defaultdict[object, _Thread] = defaultdict(_Thread)
        # Each distinct one, with its label.
        self.calls: dict[AtenCall, int] = {}
        self.names: dict[str, int] = {}
        # The start and end of each of the profiler's steps.
        self.steps: list[tuple[float, float]] = []
        # By the operator's id, or else by the launch's, negated.
        self.device_us: defaultdict[int, float] = defaultdict(float)

    def add(self, events: list[TraceEvent]) -> None:
        for event in events:
            args = event.args
            if event.cat in _ON_HOST:
                own_id = args.operator or 0
            elif event.cat in _LAUNCHES:
                own_id = -(args.correlation or 0)
            else:
                if event.cat in _ON_DEVICE:
                    self.device_us[args.operator or -(args.correlation or 0)] += event.dur
                continue
            thread = self.threads[event.pid, event.tid]
            name = self.names.setdefault(event.name, len(self.names))
            thread.launchers.add(event.ts, event.dur, name)
            thread.ids.append(own_id)
            if event.name in OPERATORS:
                inputs = map(bytes, (args.dims, args.types, args.strides, args.values))
                label = self.calls.setdefault(AtenCall(event.name, *inputs), len(self.calls))
                thread.calls.add(event.ts, event.dur, label)
            elif event.name.startswith("ProfilerStep#"):
                self.steps.append((event.ts, event.ts + event.dur))
        if len(self.calls) > MAX_PROBLEMS:
            raise InputError(f"It is over the limit of {MAX_PROBLEMS:,} shapes; record less.")


def read_trace(chunks: Iterable[bytes], path: Path) -> ProblemList:
    timeline = _Timeline()
    try:
        for events in read_events(chunks):
            timeline.add(events)
    except OverflowError as error:
        raise InputError(f"{path}: An event's id is out of range. Export it again.") from error
    except InputError as error:
        raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from error
    _require_shapes(timeline, path)
    calls = list(timeline.calls)
    counts: Counter[int] = Counter()
    for thread in timeline.threads.values():
        thread.calls = _one_level(thread.calls, calls)
        counts.update(thread.calls.labels)
    tally, problems = CallTally(), {}
    for label, count in counts.items():
        try:
            problems[label] = call_problems(calls[label], tally)
        except Unstated as why:
            tally.skip(f"{calls[label].name}: {why}", count)
        for problem in problems.get(label, ()):
            tally.add(Listed(problem), count)
    if any("GraphLaunch" in name for name in timeline.names):
        tally.assume(
            "Kernels that a CUDA or HIP graph replays have no shapes, and are not counted. "
            "Profile without graphs to include them."
        )
    total = sum(timeline.device_us.values())
    device_us = _device_times(timeline, problems, tally, total) if total else {}
    return ProblemList(
        tally.rows,
        "torch.profiler trace",
        counted=True,
        steps=max(1, _steps_with_calls(timeline)),
        device_share=min(1.0, sum(device_us.values()) / total) if total else None,
        notes=tally.notes,
        device_us=device_us,
    )


def _steps_with_calls(timeline: _Timeline) -> int:
    """A loop that ends while the profiler is active leaves an empty step."""
    starts = [thread.calls.starts for thread in timeline.threads.values()]
    return sum(
        any(bisect_left(own, start) < bisect_right(own, end) for own in starts)
        for start, end in timeline.steps
    )


def _require_shapes(timeline: _Timeline, path: Path) -> None:
    if not any(call.dims for call in timeline.calls):
        lacks = "shapes" if timeline.calls else "GEMM, convolution or attention operator"
        raise InputError(
            f"{path} is a trace with no {lacks}. Record it with torch.profiler.profile("
            "record_shapes=True), with the CPU among its activities and without CUDA graphs."
        )


def _one_level(spans: _Spans, calls: list[AtenCall]) -> _Spans:
    """The outermost, in order of time. But of an operator within itself, the innermost.

    Autocast and DTensor call an operator again, with the types and sizes that really run.
    """
    order: Iterable[int] = range(len(spans.starts))
    if any(first >= second for first, second in pairwise(spans.starts)):  # Sorting takes memory.
        order = sorted(order, key=spans.lengths.__getitem__, reverse=True)
        order.sort(key=spans.starts.__getitem__)
    kept, last = _Spans(), None
    for at in order:
        span = start, length, label = spans.starts[at], spans.lengths[at], spans.labels[at]
        if last and span != last and start - last[0] + length / 2 < last[1]:
            if calls[label].name != calls[last[2]].name:
                continue
            del kept.starts[-1], kept.lengths[-1], kept.labels[-1]
        kept.add(*span)
        last = span
    return kept


def _device_times(
    timeline: _Timeline, problems: dict[int, list[Problem]], tally: CallTally, total: float
) -> dict[Problem, float]:
    """A call with two problems, as a convolution's backward pass is, gives half to each."""
    names, unclaimed = list(timeline.names), timeline.device_us
    by_call: defaultdict[int, float] = defaultdict(float)
    rest: defaultdict[str, float] = defaultdict(float)
    for thread in timeline.threads.values():
        spans = thread.launchers
        for at, own_id in enumerate(thread.ids):
            if own_id and own_id in unclaimed:
                label = thread.calls.label_around(spans.starts[at], spans.lengths[at])
                if label is not None and problems.get(label):
                    by_call[label] += unclaimed.pop(own_id)
                else:
                    rest[names[spans.labels[at]]] += unclaimed.pop(own_id)
    rest["kernels outside any operator"] = sum(unclaimed.values())
    most = sorted(rest.items(), key=lambda item: -item[1])[:_NAMED_OPERATORS]
    if shares := [f"{name:.60} {us / total:.1%}" for name, us in most if us]:
        tally.assume(f"Most device time outside the problems went to {', '.join(shares)}.")
    times: defaultdict[Problem, float] = defaultdict(float)
    for label, own in problems.items():
        for problem in own:
            times[problem] += by_call[label] / len(own)
    return dict(times)
