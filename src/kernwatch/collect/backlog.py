"""Building in batches, so that a time budget shorter than the builds still measures something."""

import time
from collections.abc import Callable, Sequence

from kernwatch.collect.budget import Budget
from kernwatch.collect.build import Build, has_source
from kernwatch.model.kernel import Kernel


class Backlog:
    """The kernels that are still to be built, in the order in which they are to be timed.

    `build` takes kernels and a deadline, and leaves out those that it did not reach.
    """

    def __init__(
        self,
        kernels: Sequence[Kernel],
        build: Callable[[Sequence[Kernel], float], Build],
        budget: Budget,
    ) -> None:
        self.kernels, self._build, self._budget = list(kernels), build, budget

    def build_next(self) -> Build:
        """As many as half of the time left allows: with no budget, all."""
        build = self._build(self.kernels, time.monotonic() + self._budget.left / 2)
        built = {entry.kernel: entry for entry in build.entries}
        entries, waiting = [], list[Kernel]()
        for kernel in self.kernels:
            # A library's kernels are always ready, and must not overtake those still unbuilt.
            if kernel in built and (has_source(kernel.backend) or not waiting):
                entries.append(built[kernel])
            else:
                waiting.append(kernel)
        self.kernels = waiting
        return Build(build.target, entries, build.root)
