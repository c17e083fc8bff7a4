"""On a Dask worker: what a collector asks of it. Each step is that of a single machine."""

import hashlib
import logging
import platform
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any

from kernwatch import paths
from kernwatch.collect import cache, toolchains
from kernwatch.collect.build import affordable_jobs, compiler_versions, start_builder
from kernwatch.collect.cards import measured_peaks, visible_gpus
from kernwatch.collect.identical import runtime_versions
from kernwatch.collect.lane import Lane, Shared
from kernwatch.collect.locks import lock_cards
from kernwatch.collect.preload import preload
from kernwatch.collect.progress import Progress
from kernwatch.collect.toolchains import Toolchain, Toolchains
from kernwatch.measure import host
from kernwatch.measure.worker import Worker, WorkerError
from kernwatch.model.device import Card, Peak
from kernwatch.model.kernel import Kernel
from kernwatch.model.run import Checkpoint, Measurement


def _release() -> str:
    """Checkouts share a version number, so the code that decides a result is hashed too."""
    folders = [paths.PACKAGE / name for name in ("backends", "collect/fleet", "measure")]
    code = hashlib.sha256()
    for folder in (*folders, paths.KERNELS):
        for path in sorted([*folder.rglob("*.py"), *folder.rglob("*.mlir")]):
            code.update(path.read_bytes())
    return f"{metadata.version('kernwatch')} (code {code.hexdigest()[:8]})"


# Taken at import, so that a worker which has outlived an upgrade tells its old one.
RELEASE = _release()


def release() -> str:
    """Collectors of every release ask this first, so it keeps its name and its form."""
    return RELEASE


@dataclass(frozen=True)
class Settings:
    # Backend name to toolchain name or path, which each worker resolves for itself.
    toolchains: Mapping[str, str]
    timeout: float
    cold: bool
    # For a backend whose toolchain the collector has just updated: pip's requirements and links.
    updates: Mapping[str, tuple[Sequence[str], Sequence[str]]]
    clock: str | None = None
    # Names only: each worker has values of its own.
    pass_env: Sequence[str] = ()


@dataclass(frozen=True)
class Machine:
    name: str
    cpu_features: str
    build_jobs: int


class _WhenNeeded(Toolchains):
    """A worker need not have the toolchain of a backend that it never runs."""

    def __init__(self, chosen: Mapping[str, str]) -> None:
        super().__init__({}, logging.getLogger(__name__).warning)
        self._chosen = chosen

    def installed(self, backend: str) -> Toolchain | None:
        if backend in self._chosen:
            return toolchains.resolve(self._chosen[backend])
        return super().installed(backend)


class _CardBusy(Exception):
    pass


def _do_not_wait(message: str) -> None:
    raise _CardBusy(message)


class Service:
    """Holds at most one process, a builder's or a lane's."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._toolchains = _WhenNeeded(settings.toolchains)
        self._cleanup, self._card_lock = ExitStack(), ExitStack()
        self._builder: tuple[str, Worker] | None = None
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
    def _shared(self) -> Shared:
        settings = self._settings
        return Shared(self._toolchains, self._root, settings.timeout, clock=settings.clock)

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

    def machine(self) -> Machine:
        return Machine(platform.node(), host.cpu_features(), affordable_jobs())

    def cards(self, on_cpu: bool) -> list[Card]:
        return [host.cpu_card()] if on_cpu else visible_gpus()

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
        return measured_peaks(card, dtypes)

    def name(self, kernel: Kernel, target: str) -> Any:
        return self._ask_builder("name", target, kernel)

    def build(
        self, kernel: Kernel, target: str, name: str
    ) -> tuple[Measurement, bool, cache.Files]:
        result, cached = self._ask_builder("build", target, kernel, str(self._root))
        return result, cached, cache.pack(self._root / name)

    def lacking(self, names: Collection[str]) -> set[str]:
        return {name for name in names if not cache.holds(self._root / name)}

    def receive(self, name: str, files: cache.Files) -> None:
        cache.unpack(files, self._root / name)

    def preload(self, entries: Sequence[Measurement], card: Card, seconds: float) -> None:
        preload(entries, self._root, card, self._toolchains, Progress(), seconds)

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
        if self._builder is None or self._builder[0] != kernel.backend:
            self._close_builder()
            self._builder = kernel.backend, start_builder(kernel.backend, target, self._toolchains)
        try:
            return self._builder[1].call(method, kernel, *more, timeout=self._settings.timeout)
        except WorkerError:
            self._close_builder()
            raise

    def _close_builder(self) -> None:
        if self._builder:
            self._builder[1].close()
        self._builder = None
