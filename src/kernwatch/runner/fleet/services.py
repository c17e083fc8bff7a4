"""On a Dask worker: what a collector asks of it, and the sessions that keep it alive.

A session is one long task. So it holds its share of the GPU resource, its processes have a thread
that outlives each call, and Dask cancels it when the collector goes away, however that happens.
"""

import asyncio
import contextlib
import hashlib
import logging
import os
import platform
import queue
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import dask.config
from distributed import get_worker, secede

from kernwatch import paths
from kernwatch.model.device import Card, Peak
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Checkpoint, Measurement
from kernwatch.runner import toolchains
from kernwatch.runner.build import cache
from kernwatch.runner.build.pool import (
    builder_of,
    compiler_versions,
    start_builder,
)
from kernwatch.runner.measure import host
from kernwatch.runner.measure.cards import lock_cards, measured_peaks, visible_gpus
from kernwatch.runner.measure.lane import Lane, LaneContext
from kernwatch.runner.progress import Progress
from kernwatch.runner.site import ToolchainUpdates, preload, runtime_versions
from kernwatch.runner.toolchains import Toolchain, Toolchains
from kernwatch.runner.worker import ParentTask, Stopped, Worker, WorkerError, parent_task


def _release() -> str:
    """Checkouts share a version number, so the code that decides a result is hashed too."""
    folders = [paths.PACKAGE / name for name in ("backends", "ops", "runner")]
    code = hashlib.sha256()
    for folder in (*folders, paths.KERNELS):
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.mlir")]):
            code.update(path.read_bytes())
    return f"{metadata.version('kernwatch')} (code {code.hexdigest()[:8]})"


# Taken at import, so that a worker which has outlived an upgrade reports its old release.
RELEASE = _release()


def release() -> str:
    """Collectors of every release ask this first, so it keeps its name and its form."""
    return RELEASE


@dataclass(frozen=True)
class FleetSettings:
    # Backend name to toolchain name or path, which each worker resolves for itself.
    toolchains: Mapping[str, str]
    timeout: float
    cold: bool
    updates: ToolchainUpdates
    clock: str | None = None
    # Names only: each worker has values of its own.
    pass_env: Collection[str] = ()


@dataclass(frozen=True)
class HostInfo:
    name: str
    cpu_features: str
    build_jobs: int


class _LazyToolchains(Toolchains):
    """A worker need not have the toolchain of a backend that it never runs."""

    def __init__(self, settings: FleetSettings) -> None:
        super().__init__({}, logging.getLogger(__name__).warning, settings.pass_env)
        self._chosen = settings.toolchains

    def installed(self, backend: str) -> Toolchain | None:
        if backend in self._chosen:
            return toolchains.resolve(self._chosen[backend])
        return super().installed(backend)


class _CardBusy(Exception):
    pass


def _do_not_wait(message: str) -> None:
    raise _CardBusy(message)


# The result, whether it was cached, and the entry's files.
BuildAnswer = tuple[Measurement, bool, cache.Files]


class Service:
    """A single machine's steps. It holds at most one process, a builder's or a lane's."""

    def __init__(self, settings: FleetSettings) -> None:
        self._settings = settings
        self._toolchains = _LazyToolchains(settings)
        self._cleanup, self._card_lock = ExitStack(), ExitStack()
        self._builder: tuple[tuple[str, str], Worker] | None = None
        self._lane: Lane | None = None

    @cached_property
    def _root(self) -> Path:
        if self._settings.cold:
            return Path(self._cleanup.enter_context(cache.cold_root()))
        root = cache.cache_root()
        root.mkdir(parents=True, exist_ok=True)
        self._cleanup.callback(cache.prune, root)
        return root

    @cached_property
    def _shared(self) -> LaneContext:
        settings = self._settings
        return LaneContext(self._toolchains, self._root, settings.timeout, clock=settings.clock)

    def close(self) -> None:
        self._close_builder()
        self.unlock()
        self._cleanup.close()

    def try_lock(self, card: Card) -> str | None:
        """None once the card is locked, else who has it. The collector does the waiting."""
        try:
            self._card_lock.enter_context(lock_cards([card], _do_not_wait))
        except _CardBusy as busy:
            return str(busy)
        return None

    def unlock(self) -> None:
        if self._lane:
            self._lane.close()
        self._card_lock.close()

    def ready(self) -> None:
        """Answered as soon as Dask has started the session."""

    def host_info(self) -> HostInfo:
        return HostInfo(platform.node(), host.cpu_features(), host.affordable_jobs())

    def cards(self, on_cpu: bool) -> list[Card]:
        return [host.cpu_card()] if on_cpu else visible_gpus(self._settings.pass_env)

    def compiler(self, backend: str, target: str, wanted: dict[str, str]) -> dict[str, str]:
        """Its versions, after the collector's update if that is needed to reach `wanted`."""
        versions = partial(compiler_versions, backend, target, self._toolchains)
        if update := self._settings.updates.get(backend):
            name = self._settings.toolchains[backend]
            if toolchains.find(name) is None or versions() != wanted:
                toolchains.create(name, *update)
        return versions()

    def runtime(self, backend: str, target: str) -> dict[str, str] | None:
        return runtime_versions(backend, target, self._toolchains)

    def peaks(self, card: Card, dtypes: Collection[str]) -> list[Peak]:
        return measured_peaks(card, dtypes, self._settings.pass_env)

    def name(self, kernel: Kernel, target: str) -> Any:
        return self._ask_builder("name", target, kernel)

    def build(self, kernel: Kernel, target: str, name: str) -> BuildAnswer:
        result, cached = self._ask_builder("build", target, kernel, str(self._root))
        return result, cached, cache.pack(self._root / name)

    def missing(self, names: Collection[str]) -> set[str]:
        return {name for name in names if not cache.exists(self._root / name)}

    def receive(self, name: str, files: cache.Files) -> None:
        cache.unpack(files, self._root / name)

    def preload(self, entries: Sequence[Measurement], card: Card, seconds: float) -> None:
        preload(entries, card, self._shared, Progress(), seconds)

    def measure(self, card: Card, clocks: dict[str, str], entry: Measurement) -> Measurement:
        return self._lane_on(card, clocks).measure(entry)

    def checkpoint(
        self, card: Card, clocks: dict[str, str], phase: str, backend: str
    ) -> Checkpoint | None:
        return self._lane_on(card, clocks).checkpoint(phase, backend)

    def _lane_on(self, card: Card, clocks: dict[str, str]) -> Lane:
        self._shared.clocks.update(clocks)
        self._lane = self._lane or Lane(card, self._shared)
        return self._lane

    def _ask_builder(self, method: str, target: str, kernel: Kernel, *more: str) -> Any:
        if self._builder is None or self._builder[0] != builder_of(kernel):
            self._close_builder()
            worker = start_builder(kernel.backend, target, self._toolchains)
            self._builder = builder_of(kernel), worker
        try:
            return self._builder[1].call(method, kernel, *more, timeout=self._settings.timeout)
        except WorkerError:
            self._close_builder()
            raise

    def _close_builder(self) -> None:
        if self._builder:
            self._builder[1].close()
        self._builder = None


# An exception or None, and the value. Dask would log a raised one with all its arguments.
Answer = tuple[Exception | None, Any]


@dataclass
class _Mailbox:
    calls: queue.SimpleQueue[tuple[str, tuple[Any, ...], Future[Answer]]] = field(
        default_factory=queue.SimpleQueue
    )
    started: threading.Event = field(default_factory=threading.Event)
    closing: threading.Event = field(default_factory=threading.Event)
    closed: threading.Event = field(default_factory=threading.Event)


_mailboxes: dict[str, _Mailbox] = {}


def session(settings: FleetSettings) -> None:
    """The task. Calls find it by its key."""
    worker = get_worker()
    key = worker.get_current_task()
    mailbox = _mailboxes.setdefault(key, _Mailbox())
    secede()  # A worker with one thread may have eight cards.

    def abandoned() -> bool:
        task = worker.state.tasks.get(key)
        dropped = task is None or task.state == "cancelled"
        return dropped or mailbox.closing.is_set() or worker.status.name in ("closing", "closed")

    parent_task.set(ParentTask(abandoned, _set_by_nanny()))
    mailbox.started.set()
    try:
        with contextlib.closing(Service(settings)) as served:
            while not abandoned():
                with contextlib.suppress(queue.Empty):
                    method, arguments, answer = mailbox.calls.get(timeout=0.2)
                    answer.set_result(_answer(served, method, arguments))
    finally:
        mailbox.closed.set()
        _mailboxes.pop(key, None)


def _answer(served: Service, method: str, arguments: tuple[Any, ...]) -> Answer:
    try:
        return None, getattr(served, method)(*arguments)
    except Exception as error:
        return error, None


def _set_by_nanny() -> list[str]:
    """Such as OMP_NUM_THREADS=1 and a malloc setting, which would change times."""
    given = dask.config.get("distributed.nanny.pre-spawn-environ", {})
    return [name for name, value in given.items() if os.environ.get(name) == str(value)]


async def call(key: str, method: str, arguments: tuple[Any, ...]) -> Answer:
    mailbox = _mailboxes.setdefault(key, _Mailbox())
    answer: Future[Answer] = Future()
    mailbox.calls.put((method, arguments, answer))
    answered = asyncio.wrap_future(answer)
    while not answered.done():
        if mailbox.closed.is_set() or mailbox.closing.is_set():
            return Stopped(), None
        await asyncio.wait([answered], timeout=1)
    return answered.result()


async def close(key: str) -> None:
    """Returns once the session's processes have ended."""
    if mailbox := _mailboxes.pop(key, None):
        mailbox.closing.set()
        while mailbox.started.is_set() and not mailbox.closed.is_set():
            await asyncio.sleep(0.02)
