"""The order of a night that may be cut short: the least recently measured kernels first."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain

from kernwatch.model.device import Card
from kernwatch.model.kernel import Kernel, KernelKey
from kernwatch.model.run import Revision
from kernwatch.store.database import Store
from kernwatch.store.queries import add_attempts, read_attempts

# Changing backend costs a new worker, so only this many of the oldest groups are kept apart.
MAX_AGES = 8


def oldest_first(kernels: Sequence[Kernel], attempts: Mapping[KernelKey, float]) -> list[Kernel]:
    """Kernels last measured in the same run have one age, and stay together by backend.

    A kernel that failed or timed out counts as measured.
    """
    times = [attempts.get(kernel.key, -math.inf) for kernel in kernels]
    ages = {time: age for age, time in enumerate(sorted(set(times))[:MAX_AGES])}
    groups: dict[int, dict[str, list[Kernel]]] = defaultdict(lambda: defaultdict(list))
    for kernel, time in zip(kernels, times, strict=True):
        groups[ages.get(time, MAX_AGES)][kernel.backend].append(kernel)
    ordered: list[Kernel] = []
    for _, backends in sorted(groups.items()):
        if ordered:  # The worker that is running goes on.
            ordered += backends.pop(ordered[-1].backend, [])
        ordered += chain.from_iterable(backends.values())
    return ordered


class Rotation:
    """One night's order. `card_of` gives the card that measures a problem."""

    def __init__(self, store: Store, device: str, card_of: Callable[[str], Card]) -> None:
        self._store, self._device, self._card_of = store, device, card_of
        self._revision: Revision | None = None
        # Each card's first kernel, and when it was last attempted before this night.
        self._firsts: dict[Kernel, float | None] = {}

    def order(self, revision: Revision, kernels: Sequence[Kernel]) -> list[Kernel]:
        attempts = read_attempts(self._store, revision, self._device)
        ordered = oldest_first(kernels, attempts)
        firsts = {self._card_of(kernel.problem.id): kernel for kernel in reversed(ordered)}
        self._firsts = {kernel: attempts.get(kernel.key) for kernel in firsts.values()}
        self._revision = revision
        return ordered

    def record_unfinished(self) -> None:
        """For when the budget has run out and the run, if there is one, is stored.

        A card's first kernel had the whole night. If it has no result even so, it counts as
        attempted, or it would take every night. Any other that was cut off comes first next time.
        """
        if self._revision:
            attempts = read_attempts(self._store, self._revision, self._device)
            stuck = [k for k, before in self._firsts.items() if attempts.get(k.key) == before]
            add_attempts(self._store, self._revision, self._device, stuck)
