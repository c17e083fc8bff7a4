"""The worker that tries the clocks and the cache flush on work whose cost is known."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from kernwatch.measure.clocks import Call, Reader, flush_bytes, open_card
from kernwatch.model.device import Card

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
        timed = (getattr(self._clocks, clock)(spinner(length), _SAMPLES) for length in lengths_us)
        return [statistics.median(samples.times_us) for samples in timed]

    def read_us(self, flush: bool) -> dict[str, float]:
        """The time to read a quarter of the last-level cache: `cached`, `flushed` and `uncached`.

        `uncached` needs no flush: it takes turns among buffers that no cache can hold together.
        """
        card, clocks = self._card, self._clocks
        size = card.llc_bytes // 4
        readers = [Reader(card, size) for _ in range(4 * flush_bytes(card) // size)]
        turns = itertools.cycle(readers[1:])
        no_flush = Reader(card, 0)
        cases: dict[str, tuple[Reader, Call]] = {
            "cached": (no_flush, readers[0]),
            "flushed": (clocks.flusher if flush else no_flush, readers[0]),
            "uncached": (no_flush, lambda: next(turns)()),
        }
        clock = clocks.host if card.vendor == "cpu" else clocks.events
        times: dict[str, list[float]] = {name: [] for name in cases}
        for _, name in itertools.product(range(_ROUNDS), cases):
            clocks.flusher, read = cases[name]
            times[name] += clock(read, _SAMPLES).times_us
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
