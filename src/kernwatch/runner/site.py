"""Where a job's kernels are built and measured."""

import os
import platform
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.model.device import Card, Peak
from kernwatch.model.kernel import digest
from kernwatch.model.run import Measurement
from kernwatch.runner.build.cache import cache_root
from kernwatch.runner.build.pool import Pool, PoolConfig
from kernwatch.runner.measure import host
from kernwatch.runner.measure.cards import measured_peaks
from kernwatch.runner.measure.lane import LaneContext, Record, Scheduler
from kernwatch.runner.measure.spares import Spares
from kernwatch.runner.progress import Progress
from kernwatch.runner.timings import Part, timed
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import Worker, WorkerError, run_parallel

# Each preloader holds a context on the GPU, and is worth starting only for several modules.
_MAX_PRELOADERS = 8
_MODULES_PER_PRELOADER = 4
_SECONDS_PER_MODULE = 60
# Begins the name of an empty file in a cached build, for each driver that has compiled its PTX.
PRELOADED = "preloaded-"

# For a backend whose toolchain the collector has just updated: pip's requirements and links.
ToolchainUpdates = Mapping[str, tuple[Sequence[str], Sequence[str]]]


def runtime_versions(backend: str, target: str, toolchains: Toolchains) -> dict[str, str] | None:
    toolchain = toolchains.ensure(backend)
    try:
        with Worker(
            "kernwatch.backends.registry:instantiate",
            backend_classes()[backend],
            python=toolchain.python,
            environment=get_backend(backend).environment(target) | dict(toolchain.variables),
            pass_env=toolchains.pass_env,
        ) as worker:
            return dict(worker.call("runtime_versions", timeout=120))
    except WorkerError:
        return None  # Its kernels are tried, and say what is wrong.


def needs_preloading(entry: Measurement, card: Card) -> bool:
    return bool(card.vendor == "nvidia" and entry.artifact and get_backend(entry.backend).preloader)


@timed(Part.PTX)
def preload(
    entries: Sequence[Measurement],
    card: Card,
    shared: LaneContext,
    progress: Progress,
    seconds: float,
) -> None:
    """Have the driver compile the PTX of all modules, in parallel and before any timing.

    That takes longer than checking and timing a kernel, and the driver keeps the result on disk.
    Modules that are not reached within `seconds`, or that it has since dropped, are compiled when
    they are first run.
    """
    deadline, toolchains = time.monotonic() + seconds, shared.toolchains

    def load(backend: str, share: Sequence[Measurement], stop: threading.Event) -> None:
        service, python = str(get_backend(backend).preloader), toolchains.ensure(backend).python
        # Whatever fails here fails again when it is measured, and is recorded then.
        with (
            suppress(WorkerError),
            Worker(service, card, python=python, pass_env=toolchains.pass_env, stop=stop) as worker,
        ):
            for entry in share:
                if time.monotonic() > deadline:
                    return
                folder = shared.artifacts / str(entry.artifact)
                worker.call("load", str(folder), timeout=_SECONDS_PER_MODULE)
                if shared.artifacts == cache_root():  # A built folder is the user's.
                    with suppress(OSError):
                        marker(entry).touch()
                progress.advance(entry)

    def marker(entry: Measurement) -> Path:
        return shared.artifacts / str(entry.artifact) / (PRELOADED + machine)

    machine = digest(platform.node(), card.driver, card.target, os.environ.get("CUDA_CACHE_PATH"))
    modules = [e for e in entries if needs_preloading(e, card) and not marker(e).exists()]
    for backend in dict.fromkeys(entry.backend for entry in modules):
        own = [entry for entry in modules if entry.backend == backend]
        count = min(_MAX_PRELOADERS, host.usable_cores(), len(own) // _MODULES_PER_PRELOADER)
        if count > 1:
            toolchains.ensure(backend)  # Any installing is done once, and not in each thread.
            stop = threading.Event()
            tasks = [partial(load, backend, own[first::count], stop) for first in range(count)]
            with progress.stage("Compiling PTX in the driver", len(own)):
                run_parallel(tasks, stop)


class Site:
    """This machine. A fleet overrides each method."""

    def pool(self, config: PoolConfig) -> Pool:
        return Pool(config)

    def peaks(self, card: Card, dtypes: Collection[str], toolchains: Toolchains) -> list[Peak]:
        return measured_peaks(card, dtypes, toolchains.pass_env)

    def runtime(self, backend: str, target: str, toolchains: Toolchains) -> dict[str, str] | None:
        """The versions that would run the backend's kernels; None if they are not known."""
        return runtime_versions(backend, target, toolchains)

    def measure(
        self,
        entries: Sequence[Measurement],
        cards: Sequence[Card],
        shared: LaneContext,
        record: Record,
        progress: Progress,
        preload_seconds: float,
    ) -> None:
        preload(entries, cards[0], shared, progress, preload_seconds)
        Scheduler(cards, shared, record, progress).run(entries)


HERE = Site()


@dataclass(frozen=True)
class Machine:
    """Where and with what a job is built and timed. Without cards it only builds."""

    target: str
    toolchains: Toolchains
    # In seconds, for each build, first call and timing.
    timeout: float
    cards: Sequence[Card] = ()
    # None is the profiler, or a fallback for a backend that it does not see.
    clock: str | None = None
    site: Site = HERE
    spares: Spares | None = None

    def expect(self, backends: Iterable[str]) -> None:
        """Says whose kernels will be timed next, in their order."""
        if self.spares and self.site is HERE:
            self.spares.keep(backends, self.cards, self.toolchains)

    @property
    def device(self) -> str:
        """A run that only builds is stored under its target."""
        return self.cards[0].device if self.cards else self.target
