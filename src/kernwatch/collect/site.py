"""Where a job's kernels are built and measured."""

from collections.abc import Collection, Sequence

from kernwatch.collect.build import Order, Pool
from kernwatch.collect.cards import measured_peaks
from kernwatch.collect.identical import runtime_versions
from kernwatch.collect.lane import Shared
from kernwatch.collect.preload import preload
from kernwatch.collect.progress import Progress
from kernwatch.collect.schedule import Record, Scheduler
from kernwatch.collect.toolchains import Toolchains
from kernwatch.model.device import Card, Peak
from kernwatch.model.run import Measurement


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
