"""One card's share of a run. It holds one worker at a time, so nothing else of ours is on it."""

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.collect.toolchains import OWN, Toolchains
from kernwatch.measure.worker import Worker, WorkerError, WorkerTimeout
from kernwatch.model.device import Card
from kernwatch.model.run import Checkpoint, Measurement

# After a cache flush, torch's idle threads would spin on the cores that the kernel needs.
_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE"}
_CHECKPOINT_SECONDS = 120


class CardLost(WorkerError):
    """Not even plain torch can open the card."""


@dataclass
class Shared:
    """What the lanes of one run have in common."""

    toolchains: Toolchains
    artifacts: Path
    timeout: float
    # Each backend's clock, once known: it is chosen once for all cards and workers.
    clocks: dict[str, str] = field(default_factory=dict)
    stop: threading.Event = field(default_factory=threading.Event)


class Lane:
    def __init__(self, card: Card, shared: Shared) -> None:
        self.card, self._shared = card, shared
        self.label = card.label
        self._worker: Worker | None = None
        self._backend = ""
        self._fresh = True
        self._broken: dict[str, WorkerError] = {}

    def measure(self, entry: Measurement) -> Measurement:
        """Whatever the kernel does, gives its result. Raises only `CardLost` and `Stopped`."""
        timeout = self._shared.timeout
        folder = str(self._shared.artifacts / entry.artifact) if entry.artifact else None
        entry = replace(entry, card=self.card.uuid, driver=self.card.driver or None)
        while True:
            worker = self._worker_for(entry.backend)
            if worker is None:
                error = self._broken[entry.backend]
                return failed(entry, error, f"the {entry.backend} worker did not start: {error}")
            fresh, self._fresh = self._fresh, False
            try:
                # Each has its own limit, since a library may search and compile in its first call.
                done: Measurement = worker.call("check", entry, folder, timeout=timeout)
                if done.status == "ok":
                    done = worker.call("time", done, timeout=timeout)
                    self._shared.clocks.setdefault(entry.backend, str(done.clock))
                return done
            except WorkerError as error:
                self.close()
                if fresh or isinstance(error, WorkerTimeout):
                    # Starting the next worker now tells a bad kernel from a lost card.
                    self._worker_for(entry.backend)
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

    def profiler_fault(self) -> str | None:
        worker = self._worker_for("torch")
        return worker.call("profiler_fault", timeout=10) if worker else None

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        self._worker = None

    def _worker_for(self, backend: str) -> Worker | None:
        """None if this backend cannot start although the card is well."""
        if backend in self._broken:
            return None
        if self._worker is None or self._backend != backend:
            self.close()
            try:
                self._worker = self._start(backend, self._shared.toolchains.ensure(backend).python)
            except WorkerError as error:
                self._require_card()
                self._broken[backend] = error
            self._backend, self._fresh = backend, True
        return self._worker

    def _require_card(self) -> None:
        try:
            self._start("torch", OWN.python).close()
        except WorkerError as error:
            raise CardLost(str(error), error.log) from error

    def _start(self, backend: str, python: Path) -> Worker:
        shared = self._shared
        return start_bench(backend, self.card, python, shared.clocks.get(backend), shared.stop)


def start_bench(
    backend: str,
    card: Card,
    python: Path,
    clock: str | None = None,
    stop: threading.Event | None = None,
) -> Worker:
    return Worker(
        "kernwatch.measure.bench:Bench",
        backend_classes()[backend],
        card,
        clock,
        python=python,
        environment=_ENVIRONMENT | get_backend(backend).environment(card.target),
        stop=stop,
    )


def failed(entry: Measurement, error: WorkerError, reason: str) -> Measurement:
    status = "timeout" if isinstance(error, WorkerTimeout) else "run_failed"
    return replace(entry, status=status, reason=reason, log=error.log or None)
