"""The connection to a Dask scheduler. Every wait ends on a lost scheduler or worker, or a stop."""

import asyncio
import concurrent.futures
import contextlib
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from distributed import Client, Semaphore

from kernwatch.errors import InputError, JobError
from kernwatch.model.metric import format_duration
from kernwatch.runner.worker import Stopped, describe

RESOURCE = "GPU"
_SCHEDULER_SECONDS = 30
# Dask's workers report every few seconds.
_SILENT_SECONDS = 60
_CLOSE_SECONDS = 5


class PeerLost(Exception):
    """A worker has gone. It may come back."""


class PeerUnusable(PeerLost):
    """A worker is there, but is of no use to this collection."""


@dataclass(frozen=True)
class Peer:
    """A Dask worker. One that has left and come back is another."""

    address: str
    threads: int
    gpus: float
    joined: float


class Cluster:
    """`wait` is how long to wait for the cluster's lock, or for a worker."""

    def __init__(self, address: str, wait: float) -> None:
        self.address, self.wait = address, wait
        # Dask would log each lost connection with a traceback; the errors below say it once.
        for name in ("distributed", "distributed.client", "tornado", "asyncio"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.client = _connect(address, min(wait, _SCHEDULER_SECONDS))
        self._semaphore = Semaphore(1, "kernwatch", self.client.scheduler, self.client.loop)
        self._locked = False
        self._refreshing = threading.Lock()
        self._refreshed = -math.inf
        self._scheduler_id = ""
        self._scheduler_lost = False
        self._peers: dict[str, Peer] = {}
        # Each worker's last heartbeat by the scheduler's clock, and when we first saw that.
        self._heartbeats: dict[str, tuple[float, float]] = {}

    def lock(self, say: Callable[[str], None]) -> None:
        """One collector at a time: no card gets two kernels, and no host builds while it times.

        A collector that is killed keeps the lock until its lease ends, for up to 40 seconds.
        """
        deadline, announced = time.monotonic() + self.wait, False
        while not self._ask_scheduler(lambda: self._semaphore.acquire(timeout=0.5)):
            if time.monotonic() > deadline:
                raise JobError(
                    f"Another collector has kept the cluster at {self.address} for "
                    f"{format_duration(self.wait)}. Start again later, or raise --wait."
                )
            if not announced:
                limit = format_duration(self.wait)
                say(f"Another collector is using the cluster; waiting up to {limit} for it.")
            announced = True
        self._locked = True

    def close(self) -> None:
        if self._locked:
            self._try_briefly(self._semaphore.release)
        with contextlib.suppress(Exception):
            self.client.close(timeout=_CLOSE_SECONDS)

    def peers(self, max_age: float = 1) -> list[Peer]:
        """The workers that are alive."""
        with self._refreshing:
            if self._scheduler_lost or time.monotonic() - self._refreshed >= max_age:
                self._refresh_peers()
            return list(self._peers.values())

    def run(
        self,
        peer: Peer,
        function: Callable[..., Any],
        *arguments: Any,
        stop: threading.Event,
        check: Callable[[], None] = lambda: None,
    ) -> Any:
        """Calls `function` on a worker, by way of the scheduler. `check` may end the wait."""
        future = self._begin(lambda: self.client.run(function, *arguments, workers=[peer.address]))
        try:
            while not concurrent.futures.wait([future], 0.2).done:
                if stop.is_set():
                    raise Stopped
                check()
                if peer not in self.peers():
                    raise PeerLost("it has left the cluster, or is silent")
        finally:
            future.cancel()
        try:
            return future.result()[peer.address]
        except Exception as error:
            if peer not in self.peers(max_age=0) or isinstance(error, OSError):
                raise PeerLost("its connection broke") from error
            raise PeerUnusable(
                f"it cannot run this kernwatch ({describe(error)}). Install the collector's "
                "Python, kernwatch and Dask there"
            ) from error

    def clean_up(self, peer: Peer, function: Callable[..., Any], *arguments: Any) -> None:
        if self._peers.get(peer.address) == peer:
            self._try_briefly(lambda: self.client.run(function, *arguments, workers=[peer.address]))

    def _try_briefly(self, request: Callable[[], Awaitable[Any]]) -> None:
        """For cleaning up, which Dask does by itself a little later if this fails."""
        if not self._scheduler_lost:
            concurrent.futures.wait([self._begin(request)], _CLOSE_SECONDS)

    def _refresh_peers(self) -> None:
        answer = self._ask_scheduler(lambda: self.client.scheduler.identity())
        self._scheduler_id = self._scheduler_id or answer["id"]
        if answer["id"] != self._scheduler_id:
            raise self._lose_scheduler()
        self._refreshed = moment = time.monotonic()
        before, self._peers = self._peers, {}
        for address, facts in answer["workers"].items():
            last = self._heartbeats.get(address)
            if last is None or last[0] != facts["last_seen"]:
                self._heartbeats[address] = facts["last_seen"], moment
            if moment - self._heartbeats[address][1] < _SILENT_SECONDS:
                gpus = facts["resources"].get(RESOURCE, 0)
                new = Peer(address, facts["nthreads"], gpus, moment)
                self._peers[address] = before.get(address, new)

    def _ask_scheduler(self, request: Callable[[], Awaitable[Any]]) -> Any:
        future, deadline = self._begin(request), time.monotonic() + _SCHEDULER_SECONDS
        try:
            while not self._scheduler_lost and self.client.status == "running":
                if concurrent.futures.wait([future], 0.2).done:
                    return future.result()
                if time.monotonic() > deadline:
                    break
        except Exception as error:
            raise self._lose_scheduler() from error
        finally:
            future.cancel()
        raise self._lose_scheduler()

    def _lose_scheduler(self) -> JobError:
        self._scheduler_lost = True
        return JobError(
            f"The Dask scheduler at {self.address} is lost. What was measured is kept; once the "
            "cluster is back, the same command with --resume does the rest."
        )

    def _begin(self, request: Callable[[], Awaitable[Any]]) -> concurrent.futures.Future[Any]:
        """On the client's own loop, where its methods give coroutines in place of blocking."""

        async def on_loop() -> Any:
            return await request()

        return asyncio.run_coroutine_threadsafe(on_loop(), self.client.loop.asyncio_loop)


class _Client(Client):  # type: ignore[misc]
    def __del__(self) -> None:
        """Dask's would wait again for a scheduler that was not reached, and print a traceback."""


def _connect(address: str, seconds: float) -> Client:
    """In a thread, since Dask waits for ever on a port that accepts and never answers."""
    outcome: concurrent.futures.Future[Client] = concurrent.futures.Future()

    def connect() -> None:
        try:
            outcome.set_result(_Client(address, timeout=seconds, set_as_default=False))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    if not concurrent.futures.wait([outcome], seconds + 1).done:
        raise JobError(f"Cannot reach a Dask scheduler at {address}: that port does not answer.")
    try:
        return outcome.result()
    except ValueError as error:
        raise InputError(
            f"--scheduler {address!r} is not an address: {error}. Write it like tls://head:8786."
        ) from error
    except Exception as error:
        raise JobError(
            f"Cannot reach a Dask scheduler at {address}: {describe(error.__cause__ or error)}. "
            "Check that `dask scheduler` runs there, and for tls:// that Dask's configuration "
            "names this client's certificate."
        ) from error
