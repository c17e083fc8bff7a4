"""Timing built binaries in interleaved rounds on one card, each in its own toolchain.

Whatever the machine does to one of them it does to all, so their ratio is the code's. This needs
no compiler and no store: a built folder will do.
"""

import math
import statistics
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

from kernwatch.model.device import Card
from kernwatch.model.metric import IDLE_TIME
from kernwatch.model.run import Measurement
from kernwatch.runner.measure.cards import lock_cards
from kernwatch.runner.measure.lane import failed, isolation_of
from kernwatch.runner.measure.sampling import median_interval
from kernwatch.runner.measure.spares import profiles, start_bench, with_torch_tracer
from kernwatch.runner.toolchains import OWN, Toolchain
from kernwatch.runner.worker import Worker, WorkerCrash, WorkerError

# The range of six values is a 97% interval of their median.
MIN_ROUNDS = 6
MAX_ROUNDS = 24
# Two processes on a CPU differ by several percent for as long as they live.
_CPU_MIN_CHANGE = 0.1
_RUNNABLE = ("built", "ok")


@dataclass(frozen=True)
class Binary:
    """An entry of a build, the `root` of that build, and the toolchain whose runtime it needs."""

    entry: Measurement
    root: Path
    toolchain: Toolchain = OWN

    @property
    def worker_kind(self) -> "WorkerKind":
        python, variables = self.toolchain.python, self.toolchain.variables
        isolation = isolation_of(self.entry, self.root)
        return WorkerKind(self.entry.backend, python, variables, isolation)


class WorkerKind(NamedTuple):
    """Binaries that differ in this never share a worker."""

    backend: str
    python: Path
    variables: tuple[tuple[str, str], ...]
    isolation: str


# The count separates two binaries of one kind.
_Key = tuple[WorkerKind, int]


@dataclass
class Timed:
    # The latest outcome. Unless its status is `ok`, the binary ran in no further round.
    result: Measurement
    # By round. A round in which the profiler lost events is missing.
    times_us: dict[int, float] = field(default_factory=dict)
    # The versions of what ran it.
    runtime: dict[str, str] = field(default_factory=dict)
    # Of the same rounds, where the profiler was the clock.
    idle_us: list[float] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.result.status == "ok"

    @property
    def time_us(self) -> float | None:
        return statistics.median(self.times_us.values()) if self.ok and self.times_us else None


@dataclass(frozen=True)
class Ratio:
    """Head time over base time: the median of the rounds, with its 95% interval."""

    value: float
    low: float
    high: float

    def verdict(self, min_change: float) -> str:
        """`slower`, `faster`, `same` or `unclear`."""
        limit = 1 + min_change
        # The rounds stop at the first verdict, so the interval must clear more than just 1.
        if self.value >= limit and self.low >= math.sqrt(limit):
            return "slower"
        if self.value <= 1 / limit and self.high <= 1 / math.sqrt(limit):
            return "faster"
        return "same" if 1 / limit < self.low and self.high < limit else "unclear"


def ratio_of(head: Timed, *bases: Timed) -> Ratio | None:
    """Round by round, against the bases' geometric mean. None if they cannot be compared."""
    every = (head, *bases)
    rounds = set(head.times_us).intersection(*(base.times_us for base in bases))
    if not all(timed.ok for timed in every) or len({timed.result.clock for timed in every}) > 1:
        return None
    if len(rounds) < MIN_ROUNDS:
        return None
    ratios = [
        head.times_us[turn] / statistics.geometric_mean(base.times_us[turn] for base in bases)
        for turn in rounds
    ]
    return Ratio(statistics.median(ratios), *median_interval(ratios))


def smallest_change(card: Card, wanted: float) -> float:
    """`wanted`, or more where interleaving cannot resolve so little."""
    return max(wanted, _CPU_MIN_CHANGE) if card.vendor == "cpu" else wanted


class Interleaver:
    """Keeps its workers from one comparison to the next, since starting one takes seconds.

    Use it in one thread, and close it. It locks the card for each comparison and not between them,
    unless the caller has `locked` it already. `round_seconds` shortens a binary's turn.
    """

    def __init__(
        self,
        card: Card,
        timeout: float,
        *,
        clock: str | None = None,
        pass_env: Collection[str] = (),
        say: Callable[[str], None] = lambda _: None,
        locked: bool = False,
        round_seconds: float | None = None,
    ) -> None:
        self.card, self._timeout, self._clock, self._pass_env = card, timeout, clock, pass_env
        self._lock = partial(lock_cards, [] if locked else [card], say)
        self._crashed, self._round_seconds = False, round_seconds
        self._workers: dict[_Key, Future[Worker]] = {}
        # Workers start side by side, and each lasts as long as the thread that started it.
        self._threads, self._stop = ThreadPoolExecutor(), threading.Event()

    def compare(
        self, base: Binary, head: Binary, min_change: float
    ) -> tuple[Timed, Timed, Ratio | None]:
        """Alternate until the ratio has a verdict other than `unclear`, within a cap."""

        def decided(timed: Sequence[Timed]) -> bool:
            ratio = ratio_of(timed[1], timed[0])
            return ratio is not None and ratio.verdict(min_change) != "unclear"

        old, new = self.time([base, head], decided)
        return old, new, ratio_of(new, old)

    def time(
        self,
        binaries: Sequence[Binary],
        enough: Callable[[Sequence[Timed]], bool] = lambda _: True,
    ) -> list[Timed]:
        """Check each, then time them in rounds until there are `enough` or one of them fails."""
        with self._lock():
            timed = self._rounds(binaries, enough)
            if self._crashed and profiles(self.card, self._clock):
                # It may be the profiler that crashed. All sides change clock, so they compare.
                self.close()
                wanted, self._clock = self._clock, "events"
                timed = self._rounds(binaries, enough)
                if self._crashed:
                    self.close()
                    self._clock = wanted
        return timed

    def _rounds(
        self, binaries: Sequence[Binary], enough: Callable[[Sequence[Timed]], bool]
    ) -> list[Timed]:
        self._crashed = False
        keys = self._start_workers(binaries)
        # A library or an autotuner times candidates in its first call, and needs the card for that.
        is_compiled = all(binary.entry.codegen for binary in binaries)
        timed = list((self._threads.map if is_compiled else map)(self._check, keys, binaries))
        turns = list(zip(keys, timed, strict=True))
        for number in range(MAX_ROUNDS):
            if not all(one.ok for one in timed) or (number >= MIN_ROUNDS and enough(timed)):
                break
            for key, one in turns:
                one.result = self._call(key, one.result, "time", None, self._round_seconds)
                if one.ok and not one.result.suspect:
                    one.times_us[number] = self._time_of(one.result)
                    if (idle := one.result.metrics.get(IDLE_TIME.name)) is not None:
                        one.idle_us.append(idle)
            turns.reverse()  # So that a steady drift favours neither.
        for key, one in turns if self._round_seconds else ():
            if one.ok:
                one.result = self._call(key, one.result, "verify")
        return timed

    def close(self) -> None:
        self._stop.set()
        self._threads.shutdown()
        for key in list(self._workers):
            self._end_worker(key)
        self._threads, self._stop = ThreadPoolExecutor(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_workers(self, binaries: Sequence[Binary]) -> list[_Key]:
        """Gives each binary's key, once all have started or failed to."""
        kinds = [binary.worker_kind for binary in binaries]
        keys = [(kind, kinds[:place].count(kind)) for place, kind in enumerate(kinds)]
        unused = [key for key in self._workers if key not in keys]
        # A binary that is timed alone leaves its partner's worker to the next pair.
        for key in unused[len(keys) == 1 :]:
            self._end_worker(key)
        for key, binary in zip(keys, binaries, strict=True):
            if key not in self._workers and binary.entry.status in _RUNNABLE:
                card = _with_threads(self.card, binary)
                toolchain = binary.toolchain
                if card.vendor == "amd":  # A hang of the direct tracer would be blamed on a side.
                    toolchain = with_torch_tracer(toolchain)
                arguments = card, toolchain, self._pass_env, self._clock, self._stop
                start = partial(start_bench, binary.entry.backend, *arguments)
                self._workers[key] = self._threads.submit(copy_context().run, start)
        for worker in self._workers.values():
            worker.exception()
        return keys

    def _end_worker(self, key: _Key) -> None:
        if not (worker := self._workers.pop(key)).exception():
            worker.result().close()

    def _check(self, key: _Key, binary: Binary) -> Timed:
        entry = binary.entry
        if entry.status not in _RUNNABLE:
            return Timed(entry)
        try:
            self._workers[key].result()
        except WorkerError as error:
            del self._workers[key]
            self._crashed |= isinstance(error, WorkerCrash)
            reason = f"the worker of the toolchain {binary.toolchain.name} did not start"
            result = failed(entry, error, f"{reason}: {error}")
            return Timed(replace(result, status="run_failed"))
        folder = str(binary.root / entry.artifact) if entry.artifact else None
        # A stored result names the runtime that it had then, so the worker is shown no versions.
        done = self._call(key, replace(entry, toolchain={}), "check", folder)
        return Timed(replace(done, toolchain=entry.toolchain | done.toolchain), {}, done.toolchain)

    def _call(self, key: _Key, entry: Measurement, method: str, *more: object) -> Measurement:
        worker = self._workers[key].result()
        try:
            done: Measurement = worker.call(method, entry, *more, timeout=self._timeout)
        except WorkerError as error:
            del self._workers[key]
            self._crashed |= isinstance(error, WorkerCrash)
            return replace(failed(entry, error, str(error)), time_us=None, samples_us=[])
        return done

    def _time_of(self, result: Measurement) -> float:
        """Other processes only ever add to a CPU's time, so its best sample is the steadiest."""
        on_cpu = self.card.vendor == "cpu"
        return min(result.samples_us) if on_cpu else statistics.median(result.samples_us)


def _with_threads(card: Card, binary: Binary) -> Card:
    """A worker sets torch's threads by its card, which would overrule the toolchain's variable."""
    threads = dict(binary.toolchain.variables).get("OMP_NUM_THREADS", "")
    applies = card.vendor == "cpu" and binary.entry.backend == "torch" and threads.isdecimal()
    return replace(card, compute_units=max(1, int(threads))) if applies else card
