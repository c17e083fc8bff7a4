"""The kernels that a job has still to build, and handing them over in batches to be timed."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, replace
from itertools import takewhile

from kernwatch.model.kernel import Kernel
from kernwatch.runner.build.pool import Build, is_built
from kernwatch.runner.progress import Budget

# Builds that are cached end within this time, and are then timed in one batch with all others.
LOOK_UP_SECONDS = 3.0
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Batch:
    """What to build. Kernels that are not reached by the `deadline` are left out."""

    kernels: Sequence[Kernel]
    deadline: float
    # Given only to a batch that is built in the background.
    stop: threading.Event | None = None


class Backlog:
    """`kernels` are in the order in which they are to be timed. Close it.

    They are built in batches, so that a budget shorter than the builds still measures something.
    With `overlap`, one backend after another is built in the background, and those that are ready
    are timed meanwhile. A backend is never split for that, so its worker does the same each night.
    """

    def __init__(
        self,
        kernels: Sequence[Kernel],
        build: Callable[[Batch], Build],
        budget: Budget,
        *,
        overlap: bool = False,
    ) -> None:
        self.kernels, self._build, self._budget = list(kernels), build, budget
        self._overlap = overlap and len({kernel.backend for kernel in kernels}) > 1
        self._thread, self._stop = ThreadPoolExecutor(1), threading.Event()
        # By backend, until its kernels are handed over.
        self._started: dict[str, Future[Build]] = {}

    @property
    def is_building(self) -> bool:
        return not all(build.done() for build in self._started.values())

    @property
    def is_ready(self) -> bool:
        """Whether `build_next` has no builds to wait for."""
        return bool(self._ready())

    def build_next(self) -> Build:
        """As many as half of the time left allows: with no budget and no overlap, all."""
        deadline = time.monotonic() + self._budget.left / 2
        if self._overlap:
            self._overlap = False
            self._start(deadline)
            wait(self._started.values(), LOOK_UP_SECONDS)
        builds = self._take() if self._started else [self._build(Batch(self.kernels, deadline))]
        built = {entry.key: entry for build in builds for entry in build.entries}
        entries, waiting = [], list[Kernel]()
        for kernel in self.kernels:
            # A library's kernels are always ready, and must not use up the budget of the others.
            may_go = is_built(kernel) or not (waiting and self._budget.is_limited)
            if kernel.key in built and may_go:
                entries.append(built[kernel.key])
            else:
                waiting.append(kernel)
        self.kernels = waiting
        return replace(builds[0], entries=entries)

    def close(self) -> None:
        self._stop.set()
        self._thread.shutdown(cancel_futures=True)

    def _start(self, deadline: float) -> None:
        by_backend: dict[str, list[Kernel]] = {}
        for kernel in self.kernels:
            by_backend.setdefault(kernel.backend, []).append(kernel)
        # Those with nothing to build go first, and take no time.
        for backend in sorted(by_backend, key=lambda name: any(map(is_built, by_backend[name]))):
            batch = Batch(by_backend[backend], deadline, self._stop)
            self._started[backend] = self._thread.submit(copy_context().run, self._build, batch)

    def _ready(self) -> list[str]:
        """The backends that are built and may go next. Under a budget none overtakes another."""
        order = dict.fromkeys(k.backend for k in self.kernels if k.backend in self._started)
        choose = takewhile if self._budget.is_limited else filter
        return list(choose(lambda name: self._started[name].done(), order))

    def _take(self) -> list[Build]:
        while not (ready := self._ready()):
            building = [build for build in self._started.values() if not build.done()]
            # A signal that comes just as an endless wait begins is handled only after it.
            wait(building, _POLL_SECONDS, FIRST_COMPLETED)
        return [self._started.pop(name).result() for name in ready]
