"""Lanes: each card's share of a run, and spreading kernels over them."""

import contextlib
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from kernwatch.errors import JobError
from kernwatch.model.device import Card
from kernwatch.model.kernel import KernelKey, digest
from kernwatch.model.run import Checkpoint, Measurement
from kernwatch.ops.files import saved_problem, with_place
from kernwatch.runner import timings
from kernwatch.runner.measure.spares import (
    Spares,
    for_clock,
    profiles,
    start_bench,
    with_torch_tracer,
)
from kernwatch.runner.measure.tracers import may_read_directly
from kernwatch.runner.progress import Progress
from kernwatch.runner.timings import Part, timed
from kernwatch.runner.toolchains import OWN, Toolchains
from kernwatch.runner.worker import (
    Stopped,
    Worker,
    WorkerCrash,
    WorkerError,
    WorkerTimeout,
    run_parallel,
)

_CHECKPOINT_SECONDS = 120
_POLL_SECONDS = 0.2
# Each costs three workers, so after this many kernels in a row the profiler stays off.
_MAX_PROFILER_CRASHES = 3


class CardLost(WorkerError):
    """Not even plain torch can open the card."""


@dataclass
class LaneContext:
    """What the lanes of one run have in common."""

    toolchains: Toolchains
    artifacts: Path
    timeout: float
    # Each backend's clock, once known: it is chosen once for all cards and workers.
    clocks: dict[str, str] = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)
    # The user's --clock.
    clock: str | None = None
    spares: Spares | None = None
    # Whether builds are going on beside the timing.
    is_building: Callable[[], bool] = bool


class Lane:
    """One card's share of a run. It holds one worker at a time, so no other of ours is on it.

    Even idle ones would do harm: with workers that had opened an H200 side by side, an eighth of
    the short kernels moved by over 2% from run to run.
    """

    def __init__(self, card: Card, shared: LaneContext) -> None:
        self.card, self._shared = card, shared
        self.label = card.label
        self._worker: Worker | None = None
        self._backend = ""
        # The user's files that the worker has run, which may have changed anything in it.
        self._isolation = ""
        self._fresh = True
        self._broken: dict[str, WorkerError] = {}
        # By backend: why its workers open no profile, and its latest run of profiler crashes.
        self._profiler_faults: dict[str, str] = {}
        self._profiler_crashes: Counter[str] = Counter()
        # Set once a crash or a hang may have come from reading the vendor's library directly.
        self._torch_tracer = False

    def measure(self, entry: Measurement) -> Measurement:
        """Whatever the kernel does, gives its result. Raises only `CardLost` and `Stopped`."""
        backend = entry.backend
        entry = replace(entry, card=self.card.uuid, driver=self.card.driver or None)
        isolation = isolation_of(entry, self._shared.artifacts)
        while True:
            worker = self._worker_for(backend, isolation)
            if worker is None:
                error = self._broken[backend]
                return failed(entry, error, f"the {backend} worker did not start: {error}")
            fresh, self._fresh = self._fresh, False
            try:
                known = self._shared.clocks.get(backend)
                is_busy = self._shared.is_building()
                done = self._check_and_time(worker, entry, known)
                if done.status != "ok":
                    return done
                if is_busy and done.clock != "profiler":
                    self._wait_for_builds()
                    continue
                self._profiler_crashes[backend] = 0
                if known or self._shared.clocks.setdefault(backend, str(done.clock)) == done.clock:
                    return done
                # Another card has settled on another clock meanwhile.
            except WorkerError as error:
                self.close()
                if fresh or isinstance(error, WorkerTimeout):
                    if retried := self._without_profiler(entry, error):
                        self._count_profiler_crash(backend, error)
                        return retried
                    if retried := self._with_torch_tracer(entry, error):
                        return retried
                    # Starting the next worker now shows whether the kernel is bad or the card lost.
                    self._worker_for(backend)
                    return failed(entry, error, str(error))
                # An earlier kernel may have done the damage, so this one gets a clean worker.

    def checkpoint(self, phase: str, backend: str) -> Checkpoint | None:
        """Canaries and telemetry, in the worker that the next kernel needs anyway."""
        worker = self._worker_for(backend) or self._worker_for("torch")
        try:
            return worker.call("checkpoint", phase, timeout=_CHECKPOINT_SECONDS) if worker else None
        except WorkerError:
            self.close()
            return None

    def ask(self, backend: str, question: str) -> Any:
        """A fact from a backend's worker; None if that does not start."""
        worker = self._worker_for(backend)
        return worker.call(question, timeout=_CHECKPOINT_SECONDS) if worker else None

    @timed(Part.WORKERS)
    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None

    @timed(Part.BUILD)
    def _wait_for_builds(self) -> None:
        """Every clock but the profiler also reads how busy the host is."""
        while self._shared.is_building():
            if self._shared.stop.wait(_POLL_SECONDS):
                raise Stopped

    def _check_and_time(self, worker: Worker, entry: Measurement, clock: str | None) -> Measurement:
        folder = str(self._shared.artifacts / entry.artifact) if entry.artifact else None
        # Each step has its own limit, since a library may search and compile in its first call.
        call = partial(worker.call, timeout=self._shared.timeout)
        return check_and_time(call, entry, folder, clock)

    def _without_profiler(self, entry: Measurement, error: WorkerError) -> Measurement | None:
        """The kernel's result, as a gap in its series, if it was the profiler that crashed."""
        backend = entry.backend
        if not (isinstance(error, WorkerCrash) and self._profiles(backend)):
            return None
        with contextlib.suppress(WorkerError), self._start(backend, _blamed(error)) as worker:
            return self._check_and_time(worker, entry, "profiler")
        return None

    def _with_torch_tracer(self, entry: Measurement, error: WorkerError) -> Measurement | None:
        """Likewise, if it may have hung because rocprofiler-sdk's locks and the GIL had met."""
        is_direct = self.card.vendor == "amd" and may_read_directly() and not self._torch_tracer
        if not (isinstance(error, WorkerTimeout) and is_direct and self._profiles(entry.backend)):
            return None
        self._torch_tracer = True
        try:
            with self._start(entry.backend) as worker:
                done = self._check_and_time(worker, entry, "profiler")
        except WorkerError:
            self._torch_tracer = False
            return None
        doubt = f"with the direct tracer on, {error}, so this time is from a second try"
        return replace(done, suspect=doubt, log=error.log or None) if done.status == "ok" else done

    def _count_profiler_crash(self, backend: str, error: WorkerError) -> None:
        self._torch_tracer = True
        self._profiler_crashes[backend] += 1
        if self._profiler_crashes[backend] >= _MAX_PROFILER_CRASHES:
            self._profiler_faults[backend] = _blamed(error)

    def _worker_for(self, backend: str, isolation: str = "") -> Worker | None:
        """None if this backend cannot start although the card works."""
        if backend in self._broken:
            return None
        fits = self._backend == backend and self._isolation in ("", isolation)
        self._isolation = isolation
        if self._worker is None or not fits:
            self.close()
            try:
                self._worker = self._start_with_fallback(backend)
            except WorkerError as error:
                self._require_card()
                self._broken[backend] = error
            self._backend, self._fresh = backend, True
        return self._worker

    def _start_with_fallback(self, backend: str) -> Worker:
        """A profiler that crashes or hangs twice at the start stays off for this run.

        If the backend has been timed with the profiler already, its other kernels are suspect.
        """
        if not self._profiles(backend):
            return self._start(backend, self._profiler_faults.get(backend))
        try:
            with contextlib.suppress(WorkerCrash, WorkerTimeout):
                return self._start(backend)
            self._torch_tracer = True
            return self._start(backend)
        except (WorkerCrash, WorkerTimeout) as error:
            fault = _blamed(error)
        worker = self._start(backend, fault)
        self._profiler_faults[backend] = fault
        return worker

    def _require_card(self) -> None:
        pass_env, stop = self._shared.toolchains.pass_env, self._shared.stop
        try:
            start_bench("torch", self.card, OWN, pass_env, "host", stop).close()
        except WorkerError as error:
            raise CardLost(str(error), error.log) from error

    def _clock(self, backend: str) -> str | None:
        return self._shared.clocks.get(backend) or self._shared.clock

    def _profiles(self, backend: str) -> bool:
        return backend not in self._profiler_faults and profiles(self.card, self._clock(backend))

    @timed(Part.WORKERS)
    def _start(self, backend: str, profiler_fault: str | None = None) -> Worker:
        toolchains, stop = self._shared.toolchains, self._shared.stop
        toolchain, clock = toolchains.ensure(backend), self._clock(backend)
        toolchain = for_clock(toolchain, self.card, clock, profiler_fault)
        if self._torch_tracer:
            toolchain = with_torch_tracer(toolchain)
        arguments = backend, self.card, toolchain, toolchains.pass_env, clock, stop, profiler_fault
        if spare := self._shared.spares and self._shared.spares.take(backend, self.card, toolchain):
            with contextlib.suppress(WorkerCrash):  # It may have been killed while it waited.
                return start_bench(*arguments, spare)
        return start_bench(*arguments)


def _blamed(error: WorkerError) -> str:
    return f"with the profiler on, {error}"


def check_and_time(
    call: Callable[..., Measurement], entry: Measurement, folder: str | None, clock: str | None
) -> Measurement:
    """`call` takes the name of a method of `Bench`, and its arguments."""
    done = call("check", entry, folder, True)
    if done.status == "ok" and (done := call("time", done, clock)).status == "wrong":
        done = call("check_again", entry, folder, done)
        return call("time", done, clock) if done.status == "ok" else done
    return done


def isolation_of(entry: Measurement, root: Path) -> str:
    """Empty unless running it runs a user's Python. `root` holds its build."""
    problem = saved_problem(root / entry.artifact if entry.artifact else None)
    return problem.file.isolation if problem else ""


def failed(entry: Measurement, error: WorkerError, reason: str) -> Measurement:
    status = "timeout" if isinstance(error, WorkerTimeout) else "run_failed"
    return replace(
        entry, status=status, reason=with_place(reason, error.log), log=error.log or None
    )


Record = Callable[[Measurement | Checkpoint], None]


class AnyLane(Protocol):
    """A `Lane`, here or on another machine."""

    card: Card
    label: str

    def measure(self, entry: Measurement) -> Measurement: ...
    def checkpoint(self, phase: str, backend: str) -> Checkpoint | None: ...
    def close(self) -> None: ...


def card_for(problem: str, cards: Sequence[Card]) -> Card:
    """Rendezvous hashing: the same card every night, and only a lost card's problems move.

    All backends of a problem share a card, so that they compare.
    """
    if len(cards) == 1:
        return cards[0]
    return max(
        cards, key=lambda card: digest(problem, card.uuid, card.index * _shares_id(card, cards))
    )


def _shares_id(card: Card, cards: Sequence[Card]) -> bool:
    """The partitions of one card may all report its UUID."""
    return sum(other.uuid == card.uuid for other in cards) > 1


class Scheduler:
    """Spreads a run's kernels over its cards."""

    def __init__(
        self, cards: Sequence[Card], shared: LaneContext, record: Record, progress: Progress
    ) -> None:
        self._shared, self._record, self._progress = shared, record, progress
        self._queues: dict[Card, deque[Measurement]] = {card: deque() for card in cards}
        self._changed = threading.Condition()
        self._places: dict[KernelKey, int] = {}
        # Where each lane's time went.
        self._seconds: list[dict[Part, float]] = []

    def run(self, entries: Sequence[Measurement]) -> None:
        """Each card keeps the order of `entries`. A change of backend means a new worker."""
        self._places = {entry.key: place for place, entry in enumerate(entries)}
        try:
            self._run(entries)
        finally:
            for seconds in self._seconds:
                timings.add(seconds, 1 / len(self._seconds))

    def _run(self, entries: Sequence[Measurement]) -> None:
        lanes = [Lane(card, self._shared) for card in self._queues]
        self._assign(entries)
        with self._progress.stage(f"Measuring on {lanes[0].card.device}", len(entries)):
            run_parallel([partial(self._serve, lane) for lane in lanes], self._shared.stop)

    def _assign(self, entries: Sequence[Measurement]) -> None:
        """Distributes these and all that wait. The first of a queue is in flight, and stays."""
        cards, waiting = list(self._queues), list(entries)
        for queue in self._queues.values():
            waiting += [queue.pop() for _ in range(len(queue) - 1)]
        for entry in sorted(waiting, key=lambda entry: self._places[entry.key]):
            self._queues[card_for(entry.problem, cards)].append(entry)

    def _serve(self, lane: AnyLane) -> None:
        queue = self._queues[lane.card]
        try:
            while self._wait_for_work(queue):
                self._drain(lane, queue)
        except CardLost as error:
            self._fail_over(lane, error)
        finally:
            lane.close()
            self._seconds.append(timings.take())

    def _wait_for_work(self, queue: deque[Measurement]) -> bool:
        """An idle lane stays until all are done, in case another card is lost."""
        with self._changed:
            self._changed.notify_all()
            while not queue and any(self._queues.values()):
                if self._shared.stop.is_set():
                    raise Stopped
                self._changed.wait(0.5)
            return bool(queue)

    def _drain(self, lane: AnyLane, queue: deque[Measurement]) -> None:
        """An entry leaves its queue only when it is recorded."""
        middle, done, backend = len(queue) // 2, 0, queue[0].backend
        self._checkpoint(lane, "start", backend)
        while queue:
            if self._shared.stop.is_set():
                raise Stopped
            backend = queue[0].backend
            if done == middle > 0:
                self._checkpoint(lane, "middle", backend)
            result = lane.measure(queue[0])
            with self._changed:
                self._record(result)
                queue.popleft()
            self._progress.advance(result)
            done += 1
        self._checkpoint(lane, "end", backend)

    def _checkpoint(self, lane: AnyLane, phase: str, backend: str) -> None:
        if checkpoint := lane.checkpoint(phase, backend):
            with self._changed:
                self._record(checkpoint)
            if phase == "start" and (others := checkpoint.telemetry.get("other_processes")):
                self._progress.say(
                    f"{lane.label} has other processes on it ({others}), which can slow "
                    "the kernels. Choose a free one with --gpus."
                )

    def _fail_over(self, lane: AnyLane, reason: CardLost) -> None:
        with self._changed:
            unfinished = self._queues.pop(lane.card)
            name = lane.label
            if not self._queues:
                raise JobError(f"{name} cannot be used: {reason}. `kernwatch doctor` says more.")
            self._progress.say(f"{name} is lost ({reason}); the others take over its work.")
            self._assign(unfinished)
            self._changed.notify_all()
