"""A lane whose card is in another machine."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kernwatch.collect import cache
from kernwatch.collect.fleet.cluster import Lost
from kernwatch.collect.fleet.roster import Roster, Seat
from kernwatch.collect.fleet.session import Session
from kernwatch.collect.lane import CardLost, Shared
from kernwatch.model.device import Card
from kernwatch.model.run import Checkpoint, Measurement


class WorkerLost(CardLost):
    """The card may be well, but its Dask worker is gone."""


def send_builds(session: Session, names: Collection[str], root: Path) -> None:
    """Those that the worker's cache lacks."""
    for name in session.call("lacking", names):
        session.call("receive", name, cache.pack(root / name))


class RemoteLane:
    def __init__(self, card: Card, seat: Seat, roster: Roster, shared: Shared) -> None:
        self.card, self.label = card, str(seat)
        self.in_flight: Measurement | None = None
        self.has_measured = False
        self._seat, self._roster, self._shared = seat, roster, shared
        self._session = roster.session(seat.member, shared.stop, on_card=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """After an error the card stays locked until `close`."""
        try:
            self._roster.lock(self._session, self._seat)
            yield
            self._session.call("unlock")
        except Lost as error:
            raise self._lose(error) from error

    def measure(self, entry: Measurement) -> Measurement:
        try:
            if entry.artifact:
                send_builds(self._session, [entry.artifact], self._shared.artifacts)
        except Lost as error:
            raise self._lose(error) from error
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
        clocks = dict(self._shared.clocks)
        try:
            return self._session.call(method, self._seat.card, clocks, *arguments)
        except Lost as error:
            raise self._lose(error) from error

    def _lose(self, error: Lost) -> WorkerLost:
        self._roster.lose(self._seat.member, error)
        return WorkerLost(str(error))
