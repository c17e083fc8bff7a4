"""Building on a cluster's workers, into the collector's cache."""

import threading
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from kernwatch.collect import cache
from kernwatch.collect.build import Order, Pool, compiler_versions, failed_build
from kernwatch.collect.fleet.cluster import Lost, Peer, Unfit
from kernwatch.collect.fleet.roster import TRIES, Member, Roster
from kernwatch.collect.fleet.session import Session
from kernwatch.collect.threads import Jobs, run_as_they_come
from kernwatch.measure.worker import Stopped, WorkerError
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement


class FleetPool(Pool):
    def __init__(self, order: Order, roster: Roster) -> None:
        super().__init__(order)
        self._roster = roster
        self._patience = roster.patience(measuring=False)
        self._lock = threading.Lock()
        self._waiting: deque[Kernel] = deque()
        self._sessions: Counter[Peer] = Counter()
        self._losses: Counter[Kernel] = Counter()

    def _build(self, kernels: Sequence[Kernel]) -> None:
        order, backends = self._order, {kernel.backend for kernel in kernels}
        self._roster.require(
            {name: compiler_versions(name, order.target, order.toolchains) for name in backends}
        )
        # A run that could not be measured should fail before its long build.
        self._roster.patience(measuring=True).is_met(bool(self._roster.seats()))
        self._waiting += kernels
        run_as_they_come(self._more, self._stop)

    def _more(self) -> Jobs | None:
        """A session for each thread that is free, as long as kernels wait."""
        with self._lock:
            if not self._waiting:
                return [] if self._sessions.total() else None
        members = self._roster.builders()
        self._patience.is_met(bool(members or self._sessions.total()))
        with self._lock:
            free = sorted(
                (
                    (slot, number)
                    for number, member in enumerate(members)
                    for slot in range(self._sessions[member.peer], _slots(member))
                ),
            )
            allowed = self._order.jobs or self._sessions.total() + len(free)
            count = min(len(self._waiting), allowed - self._sessions.total())
            chosen = [members[number] for _, number in free[:count]]
            self._sessions.update(member.peer for member in chosen)
            return [partial(self._serve, member, self._waiting.popleft()) for member in chosen]

    def _serve(self, member: Member, first: Kernel) -> None:
        kernel = first
        try:
            with closing(self._roster.session(member, self._stop)) as session:
                while not self._stop.is_set():
                    self._record(kernel, self._build_one(session, kernel))
                    with self._lock:
                        if not self._waiting:
                            return
                        kernel = self._waiting.popleft()
                raise Stopped
        except Lost as error:
            self._roster.lose(member, error)
            self._try_again(kernel, member, error)
        finally:
            with self._lock:
                self._sessions[member.peer] -= 1

    def _build_one(self, session: Session, kernel: Kernel) -> Measurement:
        """The collector's cache is asked first, since a batch job's may be new every night."""
        target, root = self._order.target, self._order.root
        try:
            named: tuple[Measurement, str | None] = session.call("name", kernel, target)
            result, name = named
            if name is None:
                return result
            if known := cache.look_up(
                result, root / name, retry_failed=bool(self._roster.settings.pass_env)
            ):
                self._cached.append(True)
                return known
            built: tuple[Measurement, bool, cache.Files] = session.call(
                "build", kernel, target, name
            )
        except WorkerError as error:
            return failed_build(kernel, error)
        result, cached, files = built
        if files:
            cache.unpack(files, root / name)
        self._cached.append(cached)
        return result

    def _try_again(self, kernel: Kernel, member: Member, error: Lost) -> None:
        if not isinstance(error, Unfit):
            self._losses[kernel] += 1
            self._progress.say(f"The worker {member} was lost while it built {kernel}: {error}.")
        if self._losses[kernel] < TRIES:
            with self._lock:
                self._waiting.append(kernel)
        else:
            self._record(kernel, failed_build(kernel, WorkerError(f"{TRIES} workers were lost")))


def _slots(member: Member) -> int:
    return min(member.peer.threads, member.machine.build_jobs)
