"""Spreading a run's kernels over cards that come and go."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from kernwatch.collect.fleet.cluster import Unfit
from kernwatch.collect.fleet.lane import RemoteLane, WorkerLost
from kernwatch.collect.fleet.roster import TRIES, Roster
from kernwatch.collect.lane import CardLost, Shared
from kernwatch.collect.progress import Progress
from kernwatch.collect.schedule import AnyLane, Record, Scheduler
from kernwatch.collect.threads import Jobs, run_as_they_come
from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Measurement


class FleetScheduler(Scheduler):
    def __init__(
        self, device: str, roster: Roster, shared: Shared, record: Record, progress: Progress
    ) -> None:
        super().__init__((), shared, record, progress)
        self._device, self._roster = device, roster
        self._patience = roster.patience(measuring=True)
        # Entries that have no card, because there is none.
        self._homeless: list[Measurement] = []
        self._started = False
        self._losses: Counter[Kernel] = Counter()
        self._false_starts: Counter[Card] = Counter()

    def _run(self, entries: Sequence[Measurement]) -> None:
        self._homeless = list(entries)
        self._progress.begin(f"Measuring on {self._device}", len(entries))
        try:
            run_as_they_come(self._more, self._shared.stop)
        finally:
            self._progress.end()

    def _more(self) -> Jobs | None:
        """A lane for each card that has none."""
        if self._is_done():
            return None
        with self._changed:  # Before the seats, which are stale for a card that is lost meanwhile.
            served = set(self._queues)
        seats = {card: seat for card, seat in self._roster.seats().items() if card not in served}
        self._patience.is_met(bool(seats or served))
        if not seats or self._is_done():
            return []
        lanes = [RemoteLane(card, seat, self._roster, self._shared) for card, seat in seats.items()]
        with self._changed:
            self._share_out(list(seats))
        for lane in lanes if self._started else ():
            self._progress.say(f"{lane.label} joins the run.")
        self._started = True
        return [partial(self._serve, lane) for lane in lanes]

    def _is_done(self) -> bool:
        with self._changed:
            return not self._homeless and not any(self._queues.values())

    def _share_out(self, new: Sequence[Card]) -> None:
        waiting, self._homeless = self._homeless, []
        self._queues.update({card: deque() for card in new})
        self._assign(waiting)
        self._changed.notify_all()

    def _work_through(self, lane: AnyLane, queue: deque[Measurement]) -> None:
        """An idle lane holds no lock: whoever waits for it may hold another lane's card."""
        assert isinstance(lane, RemoteLane)
        with lane.locked():
            super()._work_through(lane, queue)

    def _hand_on(self, lane: AnyLane, reason: CardLost) -> None:
        assert isinstance(lane, RemoteLane)
        lane.close()  # Before another worker that sees this card can take it.
        worker_died = isinstance(reason, WorkerLost) and not isinstance(reason.__cause__, Unfit)
        with self._changed:
            orphans = self._queues[lane.card]
            self._progress.say(f"{lane.label} is lost ({reason}); its kernels are tried again.")
            if worker_died and lane.in_flight:
                self._blame_kernel(lane, orphans)
            elif worker_died and not lane.has_measured:
                self._false_starts[lane.card] += 1
            if not isinstance(reason, WorkerLost) or self._false_starts[lane.card] == TRIES:
                self._roster.retire(lane.card, f"{lane.label} cannot be used: {reason}.")
            del self._queues[lane.card]
            if self._queues:
                self._assign(orphans)
            else:
                self._homeless += orphans
            self._changed.notify_all()

    def _blame_kernel(self, lane: RemoteLane, queue: deque[Measurement]) -> None:
        entry = queue[0]
        self._losses[entry.kernel] += 1
        if self._losses[entry.kernel] == TRIES:
            reason = f"{TRIES} workers were lost while they ran it"
            result = replace(entry, status="run_failed", reason=reason, card=lane.card.uuid)
            self._record(result)
            queue.popleft()
            self._progress.advance(result)
