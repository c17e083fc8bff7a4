"""Where a job's kernels are built and measured."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.model.device import Card, Peak
from kernwatch.model.kernel import KernelKey, runtime_of
from kernwatch.model.run import Measurement
from kernwatch.runner.build.pool import Build, Order, Pool, preload
from kernwatch.runner.measure.cards import measured_peaks
from kernwatch.runner.measure.lane import Record, Scheduler, Shared
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import Worker, WorkerError

# The kernels that need no timing, because the base has timed the same code on the same runtime.


# For a backend's name, those of the machine that would time it; None if they are not known.
RuntimeVersions = Callable[[str], dict[str, str] | None]


def identical_entries(
    build: Build, base: Sequence[Measurement], commit: str, versions_of: RuntimeVersions
) -> list[Measurement]:
    """As results, which keep the status `built`. Of a kernel's `base` results the last counts."""
    before: dict[KernelKey, Measurement] = {result.key: result for result in base}
    pairs = [
        (entry, old)
        for entry in build.entries
        if entry.status == "built" and (old := before.get(entry.key)) and _may_match(entry, old)
    ]
    backends = {entry.backend for entry, _ in pairs}
    runtimes = {name: versions_of(name) for name in backends}
    reason = f"not timed: its code and runtime are identical to those of {commit[:12]}"
    return [
        replace(entry, reason=reason, code_hash=old.code_hash, toolchain=versions | entry.toolchain)
        for entry, old in pairs
        if (versions := runtimes[entry.backend]) is not None
        and runtime_of(versions | entry.toolchain) == runtime_of(old.toolchain)
    ]


def _may_match(entry: Measurement, old: Measurement) -> bool:
    """A library's code cannot be hashed, so its versions speak for it, if it has any."""
    if entry.code_hash:
        return entry.code_hash == old.code_hash
    return bool(old.code_hash and old.toolchain) and get_backend(entry.backend).is_library


def runtime_versions(backend: str, target: str, toolchains: Toolchains) -> dict[str, str] | None:
    try:
        with Worker(
            "kernwatch.backends.registry:instantiate",
            backend_classes()[backend],
            python=toolchains.ensure(backend).python,
            environment=get_backend(backend).environment(target),
        ) as worker:
            return dict(worker.call("runtime_versions", timeout=120))
    except WorkerError:
        return None  # Its kernels are tried, and say what is wrong.


class Site:
    """This machine. A fleet overrides each method."""

    def pool(self, order: Order) -> Pool:
        return Pool(order)

    def peaks(self, card: Card, dtypes: Collection[str]) -> list[Peak]:
        return measured_peaks(card, dtypes)

    def runtime(self, backend: str, target: str, toolchains: Toolchains) -> dict[str, str] | None:
        """The versions that would run the backend's kernels; None if they are not known."""
        return runtime_versions(backend, target, toolchains)

    def preload(
        self,
        entries: Sequence[Measurement],
        card: Card,
        shared: Shared,
        progress: Progress,
        seconds: float,
    ) -> None:
        preload(entries, shared.artifacts, card, shared.toolchains, progress, seconds)

    def measure(
        self,
        entries: Sequence[Measurement],
        cards: Sequence[Card],
        shared: Shared,
        record: Record,
        progress: Progress,
    ) -> None:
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

    @property
    def device(self) -> str:
        """A run that only builds is stored under its target."""
        return self.cards[0].device if self.cards else self.target
