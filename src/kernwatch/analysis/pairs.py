"""Kernels on the two sides of a comparison or of a change, and what differs between the sides."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.codegen import Stats, fault_of
from kernwatch.analysis.grid import BUILT, Grid
from kernwatch.model.kernel import runtime_of

SOURCE, FLAGS = "the kernel's source", "the compiler flags"
_MAX_PARTS = 6


@dataclass(frozen=True)
class Pairs:
    """Every array has an entry for each series of the grid. A side's time may be NaN."""

    grid: Grid
    base_at: Array
    head_at: Array
    base_us: Array
    head_us: Array
    noise: Array
    """The standard deviation that the log ratio would have with no change."""
    base_rows: Array | None = None
    """Each series' partner, where the base is another series."""

    def base(self, matrix: Array) -> Array:
        rows = np.arange(len(matrix)) if self.base_rows is None else self.base_rows
        cells: Array = matrix[rows, self.base_at]
        return cells

    def head(self, matrix: Array) -> Array:
        cells: Array = matrix[np.arange(len(matrix)), self.head_at]
        return cells

    def differs(self, matrix: Array) -> Array:
        """Known on both sides, and not the same."""
        base, head = self.base(matrix), self.head(matrix)
        differs: Array = (base != head) & (base > 0) & (head > 0)
        return differs

    @cached_property
    def move(self) -> Array:
        """The log of the ratio."""
        move: Array = np.log(self.head_us) - np.log(self.base_us)
        return move

    @cached_property
    def timed(self) -> Array:
        return np.asarray(np.isfinite(self.move))

    @cached_property
    def new_code(self) -> Array:
        return self.differs(self.grid.code)

    @cached_property
    def same_code(self) -> Array:
        """A missing hash equals no other."""
        base = self.base(self.grid.code)
        same: Array = (base == self.head(self.grid.code)) & (base > 0)
        return same

    @cached_property
    def new_runtime(self) -> Array:
        """Whether the sides record different versions of what runs the kernel."""
        grid, status = self.grid, self.grid.status
        skipped = (self.base(status) == BUILT) | (self.head(status) == BUILT)
        sides = self.base(grid.setup).tolist(), self.head(grid.setup).tolist(), skipped.tolist()

        @cache
        def differs(base: int, head: int, skipped: bool) -> bool:
            old, new = (grid.names.get(setup, {}) for setup in (base, head))
            # A skipped kernel may name only its compiler, and then the same one stands for both.
            if (
                skipped
                and old
                and new
                and (old.items() <= new.items() or new.items() <= old.items())
            ):
                return False
            return runtime_of(old) != runtime_of(new)

        return np.array([differs(*row) for row in zip(*sides, strict=True)], bool)

    @cached_property
    def unchanged(self) -> Array:
        """The same binary on the same runtime, so that only the machine can move its time."""
        return np.asarray(self.same_code & ~self.new_runtime)

    def code_stats(self, rows: Array) -> list[tuple[Stats, Stats]]:
        """The statistics of the base and of the head; empty where there are none."""
        sides = (side(self.grid.stats)[rows].tolist() for side in (self.base, self.head))
        stats_of = self.grid.stats_of
        return [(stats_of(base), stats_of(head)) for base, head in zip(*sides, strict=True)]

    @cached_property
    def faults(self) -> Array:
        """How each kernel's code got worse, or "". Where there are times, they are the judge."""
        status = self.grid.status
        only_built = (self.base(status) == BUILT) & (self.head(status) == BUILT)
        only_built &= not self.grid.measured
        rows, faults = np.flatnonzero(only_built & self.new_code), np.full(len(status), "", object)
        faults[rows] = [fault_of(*sides) or "" for sides in self.code_stats(rows)]
        return faults

    def changed_parts(self, rows: Array) -> list[str]:
        """The parts of the fingerprint that differ for at least half of `rows`, in words."""
        grid, counts = self.grid, Counter[str]()
        setups = zip(
            *(side(grid.setup)[rows].tolist() for side in (self.base, self.head)), strict=True
        )
        for (base, head), count in Counter(setups).items():
            for part in version_changes(grid.names.get(base, {}), grid.names.get(head, {})):
                counts[part] += count
        for part, matrix in ((SOURCE, grid.source), (FLAGS, grid.flags), ("the card", grid.card)):
            counts[part] = int(self.differs(matrix)[rows].sum())
        return [part for part, count in counts.items() if 2 * count >= len(rows)][:_MAX_PARTS]


def version_changes(base: Mapping[str, str], head: Mapping[str, str]) -> list[str]:
    """Such as "triton 3.5 → 3.6". A tool's commit is left out if its version tells as much."""
    names = [name for name in base if name in head and base[name] != head[name]]
    return [
        f"{name} {_short(name, base[name])} → {_short(name, head[name])}"
        for name in names
        if name.removesuffix("-commit") not in set(names) - {name}
    ]


def _short(name: str, version: str) -> str:
    return version[:12] if name.endswith("commit") else version
