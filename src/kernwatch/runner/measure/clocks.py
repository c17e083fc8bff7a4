"""The clocks, the cache flush, and trying both on known work. Imported in workers only."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from kernwatch.model.device import Card
from kernwatch.runner.measure.sampling import DeviceEvent, LostEvents, Samples, split_calls
from kernwatch.runner.measure.tracers import tracers_for
from kernwatch.runner.measure.tracers.base import Tracer, TracerFault
from kernwatch.runner.measure.tracers.kineto import KinetoTracer
from kernwatch.runner.timings import Part, switch_to, timed

Call = Callable[[], Any]
# Takes what a call returned, once that call is done and timed.
After = Callable[[Any], object]

_ATTEMPTS = 4
_ROW = 4096
_LINE_BYTES = 64
_LINES_IN_ROW = 256
# Some 0.5 ms, in which the host can queue a call of several launches.
_HEAD_START_CYCLES = 1_000_000


def open_card(card: Card) -> "Clocks":
    if card.vendor == "cpu":
        torch.set_num_threads(card.compute_units)
    else:
        torch.cuda.set_device(card.index)
        if (found := str(torch.cuda.get_device_properties(card.index).uuid)) != card.uuid:
            raise RuntimeError(f"the worker was to use the GPU {card.uuid}, and got {found}")
    return Clocks(card)


def synchronize(card: Card) -> None:
    if card.vendor != "cpu":
        torch.cuda.synchronize(card.index)


def flush_bytes(card: Card) -> int:
    """Replacement is not strictly oldest-first, so once the cache's size is not enough."""
    return max(2 * card.llc_bytes, 0 if card.vendor == "cpu" else 256 << 20)


class Reader:
    """Reads a buffer through the last-level cache, in one kernel. Writing leaves dirty lines."""

    def __init__(self, card: Card, size: int, *, strided: bool = True) -> None:
        """`strided` reads one byte of each cache line, and not all."""
        if strided:
            shape = (max(1, size // _LINE_BYTES // _LINES_IN_ROW), _LINES_IN_ROW, _LINE_BYTES)
            self._rows = torch.ones(shape, dtype=torch.int8, device=card.torch_device)[:, :, 0]
        else:
            rows = max(1, size // 4 // _ROW)
            self._rows = torch.ones(rows, _ROW, dtype=torch.int32, device=card.torch_device)
        self._maxima = self._rows.new_empty(len(self._rows))

    def __call__(self) -> None:
        torch.amax(self._rows, dim=1, out=self._maxima)


def _ignore(_result: Any) -> None:
    pass


class Clocks:
    """Each of `profiler`, `events` and `host` times a call for each turn, on a flushed cache."""

    def __init__(self, card: Card) -> None:
        # Whether what follows a call may use another stream, and so start before the marker.
        self.other_streams = True
        self.synchronize = partial(synchronize, card)
        # On gfx942 torch reduces with non-temporal loads, which the Infinity Cache does not keep,
        # unless each load is under 4 bytes.
        self.flusher = Reader(card, flush_bytes(card), strided=card.vendor == "amd")
        # A kernel that no backend has a use for, which ends each call in the profiler's trace.
        marked = torch.zeros(1, dtype=torch.int16, device=card.torch_device)
        self._marker = partial(torch.bitwise_not, marked, out=marked)
        self._flush_name = self._marker_name = ""
        self._untried_tracers = tracers_for(card)
        self.tracer: Tracer | None = None

    def start_profiler(self) -> str | None:
        """Gives why the profiler cannot be used, or None if it can. Each time it is another tracer.

        Call it before IREE creates a device, or on ROCm it may never see IREE's kernels.
        """
        self.flush()
        self._mark()
        fault = "no tracer is left"
        while self._untried_tracers:
            try:
                self.tracer = self._untried_tracers.pop(0)()
                if self._find_names():
                    return None
                fault = "the profiler records no device events"
            except (RuntimeError, OSError, AttributeError) as error:
                fault = f"the profiler failed: {error}"
        self.tracer = None
        return fault

    def _find_names(self) -> bool:
        def marker_among_flushes() -> None:
            self.flush()
            self._mark()
            self.flush()

        for attempt in range(_ATTEMPTS):
            names = [event.name for event in sorted(self._trace(marker_among_flushes, attempt))]
            for before, name in pairwise(names):
                if names.count(name) == 1 < names.count(before):
                    self._flush_name, self._marker_name = before, name
                    return True
        return False

    def flush(self) -> None:
        self.flusher()
        self.synchronize()

    @timed(Part.PROFILER_PARSE)
    def profiler(self, call: Call, turns: Iterable[int], after: After = _ignore) -> Samples:
        made = 0

        def calls() -> None:
            nonlocal made
            made = 0
            self._mark()
            for _ in turns:
                made += 1
                switch_to(Part.FLUSH)
                self.flush()
                switch_to(Part.CALLS)
                result = call()
                self.synchronize()
                switch_to(Part.RECORD)
                self._marker()
                if self.other_streams:
                    self.synchronize()
                after(result)
                del result

        attempt = 0
        while True:
            try:
                events = self._trace(calls, attempt)
                return split_calls(events, self._flush_name, self._marker_name, made)
            except TracerFault:
                attempt = 0
                if fault := self.start_profiler():
                    raise LostEvents(fault) from None
            except LostEvents:
                attempt += 1
                if attempt == _ATTEMPTS:
                    raise

    @timed(Part.FLUSH)
    def events(self, call: Call, turns: Iterable[int], after: After = _ignore) -> Samples:
        """A spinning kernel goes first, so that the host has queued the call before it starts."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        times = []
        for _ in turns:
            self.flush()
            with timed(Part.CALLS):
                # An idle device would record `start` at once, and then wait for the host's launch.
                torch.cuda._sleep(_HEAD_START_CYCLES)
                start.record()
                result = call()
                end.record()
                self.synchronize()
            times.append(start.elapsed_time(end) * 1000)
            with timed(Part.RECORD):
                after(result)
            del result
        return Samples(times)

    @timed(Part.FLUSH)
    def host(self, call: Call, turns: Iterable[int], after: After = _ignore) -> Samples:
        times = []
        for _ in turns:
            self.flush()
            with timed(Part.CALLS):
                times.append(self.wall_us(call, after))
        return Samples(times)

    def wall_us(self, call: Call, after: After = _ignore) -> float:
        start = time.perf_counter_ns()
        result = call()
        self.synchronize()
        elapsed = time.perf_counter_ns() - start
        with timed(Part.RECORD):
            after(result)
            self.synchronize()
        return elapsed / 1000

    def _mark(self) -> None:
        self._marker()
        self.synchronize()

    @timed(Part.PROFILER_START)
    def _trace(self, work: Call, attempt: int) -> list[DeviceEvent]:
        if self.tracer is None:
            raise TracerFault("no tracer has been started")
        self.tracer.start()
        try:
            self._pad(attempt)
            work()
            switch_to(Part.PROFILER_STOP)
            self._pad(attempt)
        finally:
            events = self.tracer.stop()
        return events

    def _pad(self, attempt: int) -> None:
        """torch's profiler drops events near its window's edges. Each attempt pads them more."""
        if attempt or isinstance(self.tracer, KinetoTracer):
            for _ in range(4 * 5**attempt):
                self.flusher()
        self.synchronize()


# The worker that tries the clocks and the cache flush on work whose cost is known.


_LONG_SPIN_CYCLES = 100_000_000
_SAMPLES = 20
_ROUNDS = 5


class Calibration:
    def __init__(self, card: Card) -> None:
        self._card, self._clocks = card, open_card(card)

    def start_profiler(self) -> str | None:
        return self._clocks.start_profiler()

    def spin_us(self, clock: str, lengths_us: Sequence[int]) -> list[float]:
        """What `clock` reads for kernels that spin for each of these times."""
        spinner = self._spinner()
        timed = (
            getattr(self._clocks, clock)(spinner(length), range(_SAMPLES)) for length in lengths_us
        )
        return [statistics.median(samples.times_us) for samples in timed]

    def read_us(self, flush: bool) -> dict[str, float]:
        """The time to read a quarter of the last-level cache: `cached`, `flushed` and `uncached`.

        `uncached` needs no flush: it cycles through buffers that no cache can hold together.
        """
        card, clocks = self._card, self._clocks
        size = card.llc_bytes // 4
        readers = [Reader(card, size) for _ in range(4 * flush_bytes(card) // size)]
        others = itertools.cycle(readers[1:])
        no_flush = Reader(card, 0)
        cases: dict[str, tuple[Reader, Call]] = {
            "cached": (no_flush, readers[0]),
            "flushed": (clocks.flusher if flush else no_flush, readers[0]),
            "uncached": (no_flush, lambda: next(others)()),
        }
        clock = clocks.host if card.vendor == "cpu" else clocks.events
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _, name in itertools.product(range(_ROUNDS), cases):
            clocks.flusher, read = cases[name]
            times[name] += clock(read, range(_SAMPLES)).times_us
        # Other processes only ever add to a CPU's time.
        typical = min if card.vendor == "cpu" else statistics.median
        return {name: typical(values) for name, values in times.items()}

    def _spinner(self) -> Callable[[int], Call]:
        if self._card.vendor == "cpu":
            return lambda length_us: partial(_spin_on_cpu, length_us)
        # A spin this long is timed well by the host, whatever a launch costs.
        long_spin = partial(torch.cuda._sleep, _LONG_SPIN_CYCLES)
        cycles_in_us = _LONG_SPIN_CYCLES / min(self._clocks.wall_us(long_spin) for _ in range(5))
        return lambda length_us: partial(torch.cuda._sleep, round(length_us * cycles_in_us))


def _spin_on_cpu(length_us: int) -> None:
    """By the thread's CPU time, which is not the clock under test."""
    end = time.thread_time_ns() + 1000 * length_us
    while time.thread_time_ns() < end:
        pass
