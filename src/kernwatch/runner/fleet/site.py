"""A Dask cluster as the site of a job: building and measuring on its workers."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kernwatch.backends.registry import get_backend
from kernwatch.errors import JobError
from kernwatch.model.device import Card, Peak, listed_peaks
from kernwatch.model.kernel import Kernel, KernelKey
from kernwatch.model.run import Checkpoint, Measurement
from kernwatch.runner.build import cache
from kernwatch.runner.build.pool import Pool, PoolConfig, compiler_versions, failed_build
from kernwatch.runner.fleet.cluster import Cluster, Peer, PeerLost, PeerUnusable
from kernwatch.runner.fleet.roster import POLL_SECONDS, TRIES, Member, RemoteCard, Roster, Session
from kernwatch.runner.fleet.services import BuildAnswer, FleetSettings
from kernwatch.runner.measure.lane import (
    AnyLane,
    CardLost,
    LaneContext,
    Record,
    Scheduler,
    card_for,
)
from kernwatch.runner.progress import Progress
from kernwatch.runner.site import Site, needs_preloading
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import Stopped, Tasks, WorkerError, run_parallel, run_parallel_polling


class FleetPool(Pool):
    """Builds are copied into the collector's cache, and from there to workers that lack them."""

    def __init__(self, config: PoolConfig, roster: Roster) -> None:
        super().__init__(config)
        self._roster = roster
        self._worker_wait = roster.worker_wait(measuring=False)
        self._lock = threading.Lock()
        self._waiting: deque[Kernel] = deque()
        self._sessions: Counter[Peer] = Counter()
        self._losses: Counter[Kernel] = Counter()

    def _build(self, kernels: Sequence[Kernel]) -> None:
        config, backends = self._config, {kernel.backend for kernel in kernels}
        self._roster.require(
            {name: compiler_versions(name, config.target, config.toolchains) for name in backends}
        )
        # A run that could not be measured should fail before its long build.
        self._roster.worker_wait(measuring=True).check(bool(self._roster.remote_cards()))
        self._waiting += kernels
        run_parallel_polling(self._more, self._stop)

    def _more(self) -> Tasks | None:
        """A session for each thread that is free, as long as kernels wait."""
        with self._lock:
            if not self._waiting:
                return [] if self._sessions.total() else None
        members = self._roster.builders()
        self._worker_wait.check(bool(members or self._sessions.total()))
        with self._lock:
            free = sorted(
                (slot, number)
                for number, member in enumerate(members)
                for slot in range(self._sessions[member.peer], _slots(member))
            )
            allowed = self._config.jobs or self._sessions.total() + len(free)
            count = min(len(self._waiting), allowed - self._sessions.total())
            chosen = [members[number] for _, number in free[:count]]
            self._sessions.update(member.peer for member in chosen)
            return [partial(self._serve, member, self._waiting.popleft()) for member in chosen]

    def _serve(self, member: Member, kernel: Kernel) -> None:
        try:
            with closing(self._roster.session(member, self._stop)) as session:
                while not self._stop.is_set():
                    self._record(kernel, self._build_one(session, kernel))
                    with self._lock:
                        if not self._waiting:
                            return
                        kernel = self._waiting.popleft()
                raise Stopped
        except PeerLost as error:
            self._roster.lose(member, error)
            self._try_again(kernel, member, error)
        finally:
            with self._lock:
                self._sessions[member.peer] -= 1

    def _build_one(self, session: Session, kernel: Kernel) -> Measurement:
        """The collector's cache is asked first, since a batch job's may be new every night."""
        target, root = self._config.target, self._config.root
        retry = bool(self._roster.settings.pass_env)
        try:
            named: tuple[Measurement, str | None] = session.call("name", kernel, target)
            result, name = named
            if name is None:
                return result
            backend = get_backend(kernel.backend)
            if known := cache.look_up(result, root / name, backend, retry_failed=retry):
                self._cached.append(True)
                return known
            built: BuildAnswer = session.call("build", kernel, target, name)
        except WorkerError as error:
            return failed_build(kernel, error)
        result, cached, files = built
        if files:
            cache.unpack(files, root / name)
        self._cached.append(cached)
        return result

    def _try_again(self, kernel: Kernel, member: Member, error: PeerLost) -> None:
        if not isinstance(error, PeerUnusable):
            self._losses[kernel] += 1
            self._progress.say(f"The worker {member} was lost while it built {kernel}: {error}.")
        if self._losses[kernel] < TRIES:
            with self._lock:
                self._waiting.append(kernel)
        else:
            self._record(kernel, failed_build(kernel, WorkerError(f"{TRIES} workers were lost")))


def _slots(member: Member) -> int:
    return min(member.peer.threads, member.host.build_jobs)


class WorkerLost(CardLost):
    """The card may work, but its Dask worker is gone."""


def send_builds(session: Session, names: Collection[str], root: Path) -> None:
    """Those that the worker's cache lacks."""
    for name in session.call("missing", names):
        session.call("receive", name, cache.pack(root / name))


class RemoteLane:
    """A lane whose card is in another machine."""

    def __init__(self, card: Card, remote: RemoteCard, roster: Roster, shared: LaneContext) -> None:
        self.card, self.label = card, str(remote)
        self.in_flight: Measurement | None = None
        self.has_measured = False
        self._remote, self._roster, self._shared = remote, roster, shared
        self._session = roster.session(remote.member, shared.stop, on_card=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Put around all calls: it reports a lost worker. After an error `close` unlocks."""
        try:
            self._roster.lock(self._session, self._remote)
            yield
            self._session.call("unlock")
        except PeerLost as error:
            self._roster.lose(self._remote.member, error)
            raise WorkerLost(str(error)) from error

    def measure(self, entry: Measurement) -> Measurement:
        if entry.artifact:
            send_builds(self._session, [entry.artifact], self._shared.artifacts)
        self.in_flight = entry
        result: Measurement = self._ask("measure", entry)
        self.in_flight, self.has_measured = None, True
        if result.clock:
            self._shared.clocks.setdefault(result.backend, result.clock)
        return result

    def checkpoint(self, phase: str, backend: str) -> Checkpoint | None:
        checkpoint: Checkpoint | None = self._ask("checkpoint", phase, backend)
        return checkpoint

    def close(self) -> None:
        self._session.close()

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._session.call(method, self._remote.card, dict(self._shared.clocks), *arguments)


class FleetScheduler(Scheduler):
    """Spreads a run's kernels over cards that come and go."""

    def __init__(
        self, device: str, roster: Roster, shared: LaneContext, record: Record, progress: Progress
    ) -> None:
        super().__init__((), shared, record, progress)
        self._device, self._roster = device, roster
        self._worker_wait = roster.worker_wait(measuring=True)
        # Entries that wait for any card.
        self._unassigned: list[Measurement] = []
        self._started = False
        self._losses: Counter[KernelKey] = Counter()
        self._failed_starts: Counter[Card] = Counter()

    def _run(self, entries: Sequence[Measurement]) -> None:
        self._unassigned = list(entries)
        with self._progress.stage(f"Measuring on {self._device}", len(entries)):
            run_parallel_polling(self._more, self._shared.stop)

    def _more(self) -> Tasks | None:
        """A lane for each card that has none."""
        if self._is_done():
            return None
        with self._changed:  # Before the roster's list, which is stale for a card lost meanwhile.
            served = set(self._queues)
        remotes = {
            card: remote
            for card, remote in self._roster.remote_cards().items()
            if card not in served
        }
        self._worker_wait.check(bool(remotes or served))
        if not remotes or self._is_done():
            return []
        lanes = [
            RemoteLane(card, remote, self._roster, self._shared) for card, remote in remotes.items()
        ]
        with self._changed:
            waiting, self._unassigned = self._unassigned, []
            self._queues.update({card: deque() for card in remotes})
            self._assign(waiting)
            self._changed.notify_all()
        for lane in lanes if self._started else ():
            self._progress.say(f"{lane.label} joins the run.")
        self._started = True
        return [partial(self._serve, lane) for lane in lanes]

    def _is_done(self) -> bool:
        with self._changed:
            return not self._unassigned and not any(self._queues.values())

    def _drain(self, lane: AnyLane, queue: deque[Measurement]) -> None:
        """An idle lane holds no lock: whoever waits for it may hold another lane's card."""
        assert isinstance(lane, RemoteLane)
        with lane.locked():
            super()._drain(lane, queue)

    def _fail_over(self, lane: AnyLane, reason: CardLost) -> None:
        assert isinstance(lane, RemoteLane)
        lane.close()  # Before another worker that sees this card can take it.
        worker_lost = isinstance(reason, WorkerLost)
        worker_died = worker_lost and not isinstance(reason.__cause__, PeerUnusable)
        with self._changed:
            remaining = self._queues[lane.card]
            self._progress.say(f"{lane.label} is lost ({reason}); its kernels are tried again.")
            if worker_died and lane.in_flight:
                self._blame_kernel(lane, remaining)
            elif worker_died and not lane.has_measured:
                self._failed_starts[lane.card] += 1
            if not worker_lost or self._failed_starts[lane.card] == TRIES:
                self._roster.retire(lane.card, f"{lane.label} cannot be used: {reason}.")
            del self._queues[lane.card]
            if self._queues:
                self._assign(remaining)
            else:
                self._unassigned += remaining
            self._changed.notify_all()

    def _blame_kernel(self, lane: RemoteLane, queue: deque[Measurement]) -> None:
        entry = queue[0]
        self._losses[entry.key] += 1
        if self._losses[entry.key] == TRIES:
            reason = f"{TRIES} workers were lost while they ran it"
            result = replace(entry, status="run_failed", reason=reason, card=lane.card.uuid)
            self._record(result)
            queue.popleft()
            self._progress.advance(result)


@contextmanager
def open_fleet(
    address: str, settings: FleetSettings, *, on_cpu: bool, wait: float, say: Callable[[str], None]
) -> Iterator["Fleet"]:
    """The cluster is this collector's alone within the block."""
    with closing(Cluster(address, wait)) as cluster:
        cluster.lock(say)
        yield Fleet(Roster(cluster, settings, on_cpu, say))


class Fleet(Site):
    """Call `choose_cards` first."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def choose_cards(self, model: str | None) -> list[Card]:
        return self._roster.choose(model)

    def pool(self, config: PoolConfig) -> Pool:
        return FleetPool(config, self._roster)

    def peaks(self, card: Card, dtypes: Collection[str], toolchains: Toolchains) -> list[Peak]:
        if listed_peaks(card.device):
            return []
        for _ in range(TRIES):
            remote = next(iter(self._remote_cards().values()))
            session = self._roster.session(remote.member, threading.Event(), on_card=True)
            try:
                with closing(session):
                    self._roster.lock(session, remote)
                    return list(session.call("peaks", remote.card, dtypes))
            except PeerLost as error:
                self._roster.lose(remote.member, error)
        raise JobError(
            f"{TRIES} workers were lost while they measured the peaks of {card.device}. "
            f"`kernwatch doctor` on {remote.member.host.name} says more."
        )

    def runtime(self, backend: str, target: str, toolchains: Toolchains) -> dict[str, str] | None:
        """Known only if every host with a card has the same."""
        answers = []
        hosts = {remote.member.host.name: remote.member for remote in self._remote_cards().values()}
        for member in hosts.values():
            try:
                with closing(self._roster.session(member, threading.Event())) as session:
                    answers.append(session.call("runtime", backend, target))
            except PeerLost:
                return None  # Timing its kernels deals with the worker.
        return answers[0] if all(answer == answers[0] for answer in answers) else None

    def measure(
        self,
        entries: Sequence[Measurement],
        cards: Sequence[Card],
        shared: LaneContext,
        record: Record,
        progress: Progress,
        preload_seconds: float,
    ) -> None:
        if modules := [entry for entry in entries if needs_preloading(entry, cards[0])]:
            self._preload(modules, shared.artifacts, progress, preload_seconds)
        FleetScheduler(cards[0].device, self._roster, shared, record, progress).run(entries)

    def _remote_cards(self) -> dict[Card, RemoteCard]:
        wait = self._roster.worker_wait(measuring=True)
        while not wait.check(bool(remotes := self._roster.remote_cards())):
            time.sleep(POLL_SECONDS)
        return remotes

    def _preload(
        self, modules: Sequence[Measurement], root: Path, progress: Progress, seconds: float
    ) -> None:
        """Once on each host, whose cards share the driver's cache, and before any of them times."""
        deadline = time.monotonic() + seconds
        remotes, stop = self._remote_cards(), threading.Event()
        hosts: dict[str, tuple[RemoteCard, list[Measurement]]] = {}
        for entry in modules:
            remote = remotes[card_for(entry.problem, list(remotes))]
            hosts.setdefault(remote.member.host.name, (remote, []))[1].append(entry)

        def load(remote: RemoteCard, share: list[Measurement]) -> None:
            try:
                with closing(self._roster.session(remote.member, stop, on_card=True)) as session:
                    send_builds(session, [str(entry.artifact) for entry in share], root)
                    self._roster.lock(session, remote)
                    session.call("preload", share, remote.card, deadline - time.monotonic())
            except PeerLost as error:  # Its modules are compiled when they are first run.
                self._roster.lose(remote.member, error)
            for entry in share:
                progress.advance(entry)

        with progress.stage("Compiling PTX in the drivers", len(modules)):
            run_parallel([partial(load, *host) for host in hosts.values()], stop)
