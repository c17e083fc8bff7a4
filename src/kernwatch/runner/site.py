"""Where a job's kernels are built and measured."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from kernwatch.backends.registry import backend_classes, get_backend
from kernwatch.model.device import Card, Peak
from kernwatch.model.run import Measurement
from kernwatch.runner.build.pool import Order, Pool, preload
from kernwatch.runner.measure.cards import measured_peaks
from kernwatch.runner.measure.lane import Record, Scheduler, Shared
from kernwatch.runner.progress import Progress
from kernwatch.runner.toolchains import Toolchains
from kernwatch.runner.worker import Worker, WorkerError

# For a backend whose toolchain the collector has just updated: pip's requirements and links.
ToolchainUpdates = Mapping[str, tuple[Sequence[str], Sequence[str]]]


def runtime_versions(backend: str, target: str, toolchains: Toolchains) -> dict[str, str] | None:
    try:
        with Worker(
            "kernwatch.backends.registry:instantiate",
            backend_classes()[backend],
            python=toolchains.ensure(backend).python,
            environment=get_backend(backend).environment(target),
            pass_env=toolchains.pass_env,
        ) as worker:
            return dict(worker.call("runtime_versions", timeout=120))
    except WorkerError:
        return None  # Its kernels are tried, and say what is wrong.


class Site:
    """This machine. A fleet overrides each method."""

    def pool(self, order: Order) -> Pool:
        return Pool(order)

    def peaks(self, card: Card, dtypes: Collection[str], toolchains: Toolchains) -> list[Peak]:
        return measured_peaks(card, dtypes, toolchains.pass_env)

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
