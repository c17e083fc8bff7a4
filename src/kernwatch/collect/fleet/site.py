"""A Dask cluster as the site of a job."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from kernwatch.collect.build import Order, Pool
from kernwatch.collect.fleet.building import FleetPool
from kernwatch.collect.fleet.cluster import Cluster, Lost
from kernwatch.collect.fleet.lane import send_builds
from kernwatch.collect.fleet.measuring import FleetScheduler
from kernwatch.collect.fleet.roster import TRIES, Roster, Seat
from kernwatch.collect.fleet.services import Settings
from kernwatch.collect.lane import Shared
from kernwatch.collect.preload import needs_preloading
from kernwatch.collect.progress import Progress
from kernwatch.collect.schedule import Record, card_for
from kernwatch.collect.site import Site
from kernwatch.collect.threads import run_together
from kernwatch.collect.toolchains import Toolchains
from kernwatch.errors import JobError
from kernwatch.model.catalog import listed_peaks
from kernwatch.model.device import Card, Peak
from kernwatch.model.run import Measurement


@contextmanager
def open_fleet(
    address: str, settings: Settings, *, on_cpu: bool, wait: float, say: Callable[[str], None]
) -> Iterator["Fleet"]:
    """The cluster is this collector's alone within the block."""
    with closing(Cluster(address, wait)) as cluster:
        cluster.take_turn(say)
        yield Fleet(Roster(cluster, settings, on_cpu, say))


class Fleet(Site):
    """Call `choose_cards` first."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster

    def choose_cards(self, model: str | None) -> list[Card]:
        return self._roster.choose(model)

    def pool(self, order: Order) -> Pool:
        return FleetPool(order, self._roster)

    def peaks(self, card: Card, dtypes: Collection[str]) -> list[Peak]:
        if listed_peaks(card.device):
            return []
        for _ in range(TRIES):
            seat = next(iter(self._seats().values()))
            session = self._roster.session(seat.member, threading.Event(), on_card=True)
            try:
                with closing(session):
                    self._roster.lock(session, seat)
                    return list(session.call("peaks", seat.card, dtypes))
            except Lost as error:
                self._roster.lose(seat.member, error)
        raise JobError(
            f"{TRIES} workers were lost while they measured the peaks of {card.device}. "
            f"`kernwatch doctor` on {seat.member.machine.name} tells more."
        )

    def runtime(self, backend: str, target: str, toolchains: Toolchains) -> dict[str, str] | None:
        """Known only if every host with a card has the same."""
        answers = []
        for member in {s.member.machine.name: s.member for s in self._seats().values()}.values():
            try:
                with closing(self._roster.session(member, threading.Event())) as session:
                    answers.append(session.call("runtime", backend, target))
            except Lost:
                return None  # Timing its kernels deals with the worker.
        return answers[0] if all(answer == answers[0] for answer in answers) else None

    def measure(
        self,
        entries: Sequence[Measurement],
        cards: Sequence[Card],
        shared: Shared,
        record: Record,
        progress: Progress,
    ) -> None:
        FleetScheduler(cards[0].device, self._roster, shared, record, progress).run(entries)

    def _seats(self) -> dict[Card, Seat]:
        patience = self._roster.patience(measuring=True)
        while not patience.is_met(bool(seats := self._roster.seats())):
            time.sleep(0.2)
        return seats

    def preload(
        self,
        entries: Sequence[Measurement],
        card: Card,
        shared: Shared,
        progress: Progress,
        seconds: float,
    ) -> None:
        """Once on each host, whose cards share the driver's cache, and before any of them times."""
        if not (modules := [entry for entry in entries if needs_preloading(entry, card)]):
            return
        deadline = time.monotonic() + seconds
        seats, stop = self._seats(), threading.Event()
        hosts: dict[str, tuple[Seat, list[Measurement]]] = {}
        for entry in modules:
            seat = seats[card_for(entry.problem, list(seats))]
            hosts.setdefault(seat.member.machine.name, (seat, []))[1].append(entry)

        def load(seat: Seat, share: list[Measurement]) -> None:
            try:
                with closing(self._roster.session(seat.member, stop, on_card=True)) as session:
                    send_builds(session, [str(entry.artifact) for entry in share], shared.artifacts)
                    self._roster.lock(session, seat)
                    session.call("preload", share, seat.card, deadline - time.monotonic())
            except Lost as error:  # Its modules are compiled when they are first run.
                self._roster.lose(seat.member, error)
            for entry in share:
                progress.advance(entry)

        progress.begin("Compiling PTX in the drivers", len(modules))
        try:
            run_together([partial(load, *host) for host in hosts.values()], stop)
        finally:
            progress.end()
