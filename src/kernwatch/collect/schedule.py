"""Spreading a run's kernels over its cards."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from kernwatch.collect.lane import CardLost, Lane, Shared
from kernwatch.collect.progress import Progress
from kernwatch.collect.threads import run_together
from kernwatch.errors import JobError
from kernwatch.measure.worker import Stopped
from kernwatch.model.device import Card
from kernwatch.model.hashing import digest
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Checkpoint, Measurement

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
    def __init__(
        self, cards: Sequence[Card], shared: Shared, record: Record, progress: Progress
    ) -> None:
        self._shared, self._record, self._progress = shared, record, progress
        self._queues: dict[Card, deque[Measurement]] = {card: deque() for card in cards}
        self._changed = threading.Condition()
        self._places: dict[Kernel, int] = {}

    def run(self, entries: Sequence[Measurement]) -> None:
        """Each card keeps the order of `entries`. A change of backend means a new worker."""
        self._places = {entry.kernel: place for place, entry in enumerate(entries)}
        self._run(entries)

    def _run(self, entries: Sequence[Measurement]) -> None:
        lanes = [Lane(card, self._shared) for card in self._queues]
        self._assign(entries)
        self._progress.begin(f"Measuring on {lanes[0].card.device}", len(entries))
        try:
            run_together([partial(self._serve, lane) for lane in lanes], self._shared.stop)
        finally:
            self._progress.end()

    def _assign(self, entries: Sequence[Measurement]) -> None:
        """Shares out these and all that wait. The first of a queue is in flight, and stays."""
        cards, waiting = list(self._queues), list(entries)
        for queue in self._queues.values():
            waiting += [queue.pop() for _ in range(len(queue) - 1)]
        for entry in sorted(waiting, key=lambda entry: self._places[entry.kernel]):
            self._queues[card_for(entry.problem, cards)].append(entry)

    def _serve(self, lane: AnyLane) -> None:
        queue = self._queues[lane.card]
        try:
            while self._wait_for_work(queue):
                self._work_through(lane, queue)
        except CardLost as error:
            self._hand_on(lane, error)
        finally:
            lane.close()

    def _wait_for_work(self, queue: deque[Measurement]) -> bool:
        """An idle lane stays until all are done, in case another card is lost."""
        with self._changed:
            self._changed.notify_all()
            while not queue and any(self._queues.values()):
                if self._shared.stop.is_set():
                    raise Stopped
                self._changed.wait(0.5)
            return bool(queue)

    def _work_through(self, lane: AnyLane, queue: deque[Measurement]) -> None:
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

    def _hand_on(self, lane: AnyLane, reason: CardLost) -> None:
        with self._changed:
            orphans = self._queues.pop(lane.card)
            name = lane.label
            if not self._queues:
                raise JobError(f"{name} cannot be used: {reason}. `kernwatch doctor` tells more.")
            self._progress.say(f"{name} is lost ({reason}); the others take over its work.")
            self._assign(orphans)
            self._changed.notify_all()
