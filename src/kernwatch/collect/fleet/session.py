"""The collector's end of a session; `hosting` is the worker's."""

import threading
import time
import uuid
from typing import Any

from kernwatch.collect.fleet import hosting, services
from kernwatch.collect.fleet.cluster import RESOURCE, Cluster, Lost, Peer, Unfit
from kernwatch.errors import KernwatchError
from kernwatch.measure.worker import Stopped, WorkerError, describe

_LEAST_START_SECONDS = 30


class Session:
    """A `Service` on one worker. With `on_card` it holds one of the worker's GPU resource."""

    def __init__(
        self,
        cluster: Cluster,
        peer: Peer,
        settings: services.Settings,
        stop: threading.Event,
        *,
        on_card: bool = False,
    ) -> None:
        self._cluster, self._peer, self._stop = cluster, peer, stop
        self._key = f"kernwatch-{uuid.uuid4().hex}"
        self._start_by: float | None = time.monotonic() + max(cluster.wait, _LEAST_START_SECONDS)
        try:
            self._task = cluster.client.submit(
                hosting.session,
                settings,
                key=self._key,
                workers=[peer.address],
                resources={RESOURCE: min(1, peer.gpus)} if on_card else None,
            )
        except Exception:
            cluster.peers(max_age=0)
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises `Lost`, `Stopped`, or the `WorkerError` of a process that the service started."""
        if self._start_by is not None:
            self._send("ready", ())
            self._start_by = None
        return self._send(method, arguments)

    def sleep(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Stopped

    def close(self) -> None:
        if self._task is not None:
            self._cluster.tidy(self._peer, hosting.close, self._key)
            self._task.release()
        self._task = None

    def _send(self, method: str, arguments: tuple[Any, ...]) -> Any:
        error, value = self._cluster.run(
            self._peer,
            hosting.call,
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
            raise Lost("it is shutting down")
        expected = isinstance(error, KernwatchError)
        raise Unfit(str(error).strip().rstrip(".") if expected else describe(error))

    def _check(self) -> None:
        if self._task.done():
            if self._peer in self._cluster.peers(max_age=0) and self._start_by is not None:
                raise Unfit(
                    "Dask could not start kernwatch's task on it. The scheduler needs the "
                    "collector's Python, kernwatch and Dask too"
                )
            raise Lost("Dask ended its task")
        if self._start_by is not None and time.monotonic() > self._start_by:
            raise Unfit(f"other tasks kept its threads or its {RESOURCE} resource; raise --wait")
