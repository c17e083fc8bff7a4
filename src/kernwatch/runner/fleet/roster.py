"""Which of a cluster's workers may build and measure, and the sessions with them."""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from kernwatch.errors import JobError, KernwatchError
from kernwatch.model.device import Card
from kernwatch.model.metric import count_of, format_duration
from kernwatch.runner.fleet import services
from kernwatch.runner.fleet.cluster import RESOURCE, Cluster, Peer, PeerLost, PeerUnusable
from kernwatch.runner.worker import Stopped, WorkerError, describe, run_parallel

# A kernel that was in flight on this many lost workers counts as the cause.
TRIES = 3
# The scheduler may still list a worker that has just died.
_RETRY_SECONDS = 2
_LEAST_START_SECONDS = 30
POLL_SECONDS = 0.2


class WorkerWait:
    """Limits each wait for a worker, which a batch system may start at any time."""

    def __init__(
        self,
        wanted: str,
        seconds: float,
        explain: Callable[[], tuple[bool, str]],
        say: Callable[[str], None],
    ) -> None:
        self._wanted, self._seconds, self._explain, self._say = wanted, seconds, explain, say
        self._deadline: float | None = None

    def check(self, found: bool) -> bool:
        """Gives `found`, or raises if it has been false for too long."""
        if found:
            self._deadline = None
            return True
        none_usable, advice = self._explain()
        limit = format_duration(self._seconds)
        if none_usable:
            raise JobError(f"No worker can be used for this run. {advice}")
        if self._deadline is None:
            self._deadline = time.monotonic() + self._seconds
            self._say(f"Waiting up to {limit} for {self._wanted}.")
        elif time.monotonic() > self._deadline:
            raise JobError(f"Waited {limit} without finding {self._wanted}. {advice}")
        return False


class Session:
    """A `Service` on one worker. With `on_card` it holds one of the worker's GPU resource."""

    def __init__(
        self,
        cluster: Cluster,
        peer: Peer,
        settings: services.FleetSettings,
        stop: threading.Event,
        *,
        on_card: bool = False,
    ) -> None:
        self._cluster, self._peer, self._stop = cluster, peer, stop
        self._key = f"kernwatch-{uuid.uuid4().hex}"
        self._start_by: float | None = time.monotonic() + max(cluster.wait, _LEAST_START_SECONDS)
        try:
            self._task = cluster.client.submit(
                services.session,
                settings,
                key=self._key,
                workers=[peer.address],
                resources={RESOURCE: min(1, peer.gpus)} if on_card else None,
            )
        except Exception:
            cluster.peers(max_age=0)
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises `PeerLost`, `Stopped`, or the `WorkerError` of one of the service's processes."""
        if self._start_by is not None:
            self._send("ready", ())
            self._start_by = None
        return self._send(method, arguments)

    def sleep(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Stopped

    def close(self) -> None:
        if self._task is not None:
            self._cluster.clean_up(self._peer, services.close, self._key)
            self._task.release()
        self._task = None

    def _send(self, method: str, arguments: tuple[Any, ...]) -> Any:
        error, value = self._cluster.run(
            self._peer,
            services.call,
            self._key,
            method,
            arguments,
            stop=self._stop,
            check=self._check,
        )
        if error is None:
            return value
        if isinstance(error, WorkerError):
            raise error
        if isinstance(error, Stopped):
            self._cluster.peers(max_age=0)
            raise PeerLost("it is shutting down")
        expected = isinstance(error, KernwatchError)
        raise PeerUnusable(str(error).strip().rstrip(".") if expected else describe(error))

    def _check(self) -> None:
        if self._task.done():
            if self._peer in self._cluster.peers(max_age=0) and self._start_by is not None:
                raise PeerUnusable(
                    "Dask could not start kernwatch's task on it. The scheduler needs the "
                    "collector's Python, kernwatch and Dask too"
                )
            raise PeerLost("Dask ended its task")
        if self._start_by is not None and time.monotonic() > self._start_by:
            raise PeerUnusable(
                f"other tasks kept its threads or its {RESOURCE} resource; raise --wait"
            )


@dataclass
class Member:
    """A worker whose host and cards are known."""

    peer: Peer
    host: services.HostInfo
    cards: list[Card]
    # The backends whose compiler is known to be the collector's.
    checked: set[str] = field(default_factory=set)

    def __str__(self) -> str:
        return f"{self.host.name} ({self.peer.address})"


@dataclass(frozen=True)
class RemoteCard:
    """A card, as one worker numbers it."""

    member: Member
    card: Card

    def __str__(self) -> str:
        return f"{self.card.label} of {self.member}"


class Roster:
    def __init__(
        self,
        cluster: Cluster,
        settings: services.FleetSettings,
        on_cpu: bool,
        say: Callable[[str], None],
    ) -> None:
        self._cluster, self.settings, self._on_cpu, self._say = cluster, settings, on_cpu, say
        self._members: dict[Peer, Member] = {}
        self._excluded: dict[Peer, str] = {}
        self._retry_after: dict[Peer, float] = {}
        # Each card as it was first seen, whichever worker has it now.
        self._cards: dict[tuple[str, str, int], Card] = {}
        self._retired: dict[Card, str] = {}
        self._chosen: RemoteCard | None = None
        self._compilers: dict[str, dict[str, str]] = {}

    def session(self, member: Member, stop: threading.Event, *, on_card: bool = False) -> Session:
        return Session(self._cluster, member.peer, self.settings, stop, on_card=on_card)

    def lock(self, session: Session, remote: RemoteCard) -> None:
        """Waits until `session` has locked the card: --time-budget limits that, not --wait."""
        if waiting := session.call("try_lock", remote.card):
            self._say(f"{remote.member}: {waiting}")
            while session.call("try_lock", remote.card):
                session.sleep(POLL_SECONDS)

    def choose(self, model: str | None) -> list[Card]:
        """The cards of the run's one device: `model`, or else the one with the most cards."""
        wait = self.worker_wait(measuring=True, model=model)
        while True:
            found = self._remote_cards(self._usable(with_gpu=True))
            counts = Counter(card.device for card in found)
            if wait.check(model in counts if model else bool(counts)):
                break
            time.sleep(POLL_SECONDS)
        device = model or min(counts, key=lambda name: (-counts[name], name))
        if not model and len(counts) > 1:
            listing = ", ".join(f"{count} of {name!r}" for name, count in sorted(counts.items()))
            self._say(
                f"The workers have different devices: {listing}. One run takes one kind, so this "
                f"one takes {device!r}; --model NAME chooses another."
            )
        cards = [card for card in found if card.device == device]
        self._chosen = found[cards[0]]
        hosts = ", ".join(sorted({found[card].member.host.name for card in cards}))
        self._say(f"Measuring on {count_of(len(cards), 'card')} of {device}, on {hosts}.")
        return cards

    def require(self, compilers: dict[str, dict[str, str]]) -> None:
        """From now on a worker must have these versions of each backend's compiler."""
        self._compilers |= compilers

    def remote_cards(self) -> dict[Card, RemoteCard]:
        """The chosen device's cards that can be reached now, each through one worker."""
        assert self._chosen
        device, members = self._chosen.card.device, self._compatible(with_gpu=True)
        return {
            card: remote
            for card, remote in self._remote_cards(members).items()
            if card.device == device and card not in self._retired
        }

    def builders(self) -> list[Member]:
        """Workers without a GPU, or if there are none, those with one: none measures yet."""
        return self._compatible(with_gpu=False) or self._compatible(with_gpu=True)

    def lose(self, member: Member, error: PeerLost) -> None:
        if isinstance(error, PeerUnusable):
            self._exclude(member.peer, str(member), str(error))
        else:
            self._retry_after[member.peer] = time.monotonic() + _RETRY_SECONDS

    def retire(self, card: Card, why: str) -> None:
        self._retired[card] = why

    def worker_wait(self, *, measuring: bool, model: str | None = None) -> WorkerWait:
        wanted = f"a worker with a {RESOURCE} resource" if measuring else "a worker to build on"
        model = self._chosen.card.device if self._chosen else model
        if measuring and model:
            wanted += f" and the device {model!r}"
        return WorkerWait(wanted, self._cluster.wait, partial(self._explain, measuring), self._say)

    def _explain(self, measuring: bool) -> tuple[bool, str]:
        """Whether every candidate is unusable, and what the user should know."""
        peers = self._cluster.peers()
        candidates = [peer for peer in peers if peer.gpus or not measuring]
        reasons = [self._excluded[peer] for peer in candidates if peer in self._excluded]
        none_usable = bool(candidates) and len(reasons) == len(candidates)
        lines = [f"The cluster at {self._cluster.address} has {count_of(len(peers), 'worker')}."]
        if measuring and (devices := sorted({card.device for card in self._cards.values()})):
            lines.append(f"Devices seen: {', '.join(map(repr, devices))}.")
        lines += [*reasons[:3], *list(self._retired.values())[:3]]
        if not none_usable:
            resource = f" --resources {RESOURCE}=1" if measuring else ""
            lines.append(
                f"Start one with `dask worker {self._cluster.address}{resource}`, or raise --wait."
            )
        return none_usable, " ".join(lines)

    def _remote_cards(self, members: Iterable[Member]) -> dict[Card, RemoteCard]:
        remotes: dict[Card, RemoteCard] = {}
        for member in members:
            for number, card in enumerate(member.cards):
                # The partitions of one card may all report its UUID.
                partition = sum(other.uuid == card.uuid for other in member.cards[:number])
                known = self._cards.setdefault((card.device, card.uuid, partition), card)
                remotes.setdefault(known, RemoteCard(member, card))
        return remotes

    def _compatible(self, *, with_gpu: bool) -> list[Member]:
        """Those that can make and run the chosen device's code."""
        assert self._chosen
        chosen, members = self._chosen, self._usable(with_gpu=with_gpu)
        if chosen.card.target != "cpu":
            return members
        # IREE compiles for the very CPU that it runs on.
        for member in members:
            if member.host.cpu_features != chosen.member.host.cpu_features:
                why = f"its CPU is not of the kind that {chosen.member.host.name} has"
                self._exclude(member.peer, str(member), why)
        return [member for member in members if member.peer not in self._excluded]

    def _usable(self, *, with_gpu: bool) -> list[Member]:
        def available() -> list[Peer]:
            moment = time.monotonic()
            usable = (p for p in peers if p not in self._excluded)
            return [p for p in usable if self._retry_after.get(p, moment) <= moment]

        peers = [peer for peer in self._cluster.peers() if bool(peer.gpus) == with_gpu]
        if new := [peer for peer in available() if not self._is_examined(peer)]:
            stop = threading.Event()
            run_parallel([partial(self._examine, peer, stop) for peer in new], stop)
        return [self._members[peer] for peer in available() if self._is_examined(peer)]

    def _is_examined(self, peer: Peer) -> bool:
        return peer in self._members and self._members[peer].checked >= self._compilers.keys()

    def _examine(self, peer: Peer, stop: threading.Event) -> None:
        try:
            theirs = self._cluster.run(peer, services.release, stop=stop)
            if theirs != services.RELEASE:
                raise PeerUnusable(
                    f"it has kernwatch {theirs}, and the collector has {services.RELEASE}. "
                    "Install the same on both, and restart the worker"
                )
            with closing(Session(self._cluster, peer, self.settings, stop)) as session:
                if peer not in self._members:
                    cards = session.call("cards", self._on_cpu) if peer.gpus else []
                    held = cards[: max(1, int(peer.gpus))]
                    self._members[peer] = Member(peer, session.call("host_info"), held)
                self._check_compilers(self._members[peer], session)
        except (PeerUnusable, WorkerError) as error:
            self._exclude(peer, str(self._members.get(peer, peer.address)), str(error))
        except PeerLost:
            self._retry_after[peer] = time.monotonic() + _RETRY_SECONDS

    def _check_compilers(self, member: Member, session: Session) -> None:
        for backend in self._compilers.keys() - member.checked:
            assert self._chosen
            ours = self._compilers[backend]
            theirs = session.call("compiler", backend, self._chosen.card.target, ours)
            if theirs != ours:
                raise PeerUnusable(
                    f"its {backend} compiler is {_versions_text(theirs)}, and the collector's is "
                    f"{_versions_text(ours)}. Install the same on both, or name it with --toolchain"
                )
            member.checked.add(backend)

    def _exclude(self, peer: Peer, name: str, why: str) -> None:
        if peer not in self._excluded:
            self._excluded[peer] = f"The worker {name} is left out: {why}."
            self._say(self._excluded[peer])


def _versions_text(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
