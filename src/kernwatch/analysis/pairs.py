"""Kernels on the two sides of a comparison or of a change, and what differs between the sides."""

from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.differences import Difference, Stats, fault_of, version_differences
from kernwatch.analysis.grid import BUILT, Grid
from kernwatch.model.kernel import runtime_of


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
    nights: Array | None = None
    """How many points of history the noise rests on, where they are not those of `grid`."""
    usual_range: Array | float = 0.0
    """How far the series has often been from its level, where that is known."""

    @classmethod
    def between(cls, grid: Grid, base: int, head: int) -> "Pairs":
        """Two points of the grid, with no noise yet."""
        zero = np.zeros(len(grid.kernels), int)
        return cls(grid, zero + base, zero + head, grid.time[:, base], grid.time[:, head], zero)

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
            # A skipped kernel may name only its compiler, and then the same compiler is enough.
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

    @cached_property
    def known_runtime(self) -> Array:
        """Whether the head records a version of what runs the kernel."""
        setups, places = np.unique(self.head(self.grid.setup), return_inverse=True)
        known = [bool(runtime_of(self.grid.names.get(setup, {}))) for setup in setups.tolist()]
        return np.array(known, bool)[places]

    @cached_property
    def checked(self) -> Array:
        """The head's `checked`: True, False or None."""
        return np.asarray(np.array([None, False, True])[self.head(self.grid.checked)])

    def code_stats(self, rows: Array) -> list[tuple[Stats, Stats]]:
        """The statistics of the base and of the head; empty where there are none."""
        sides = (side(self.grid.stats)[rows].tolist() for side in (self.base, self.head))
        stats_of = self.grid.stats_of
        return [(stats_of(base), stats_of(head)) for base, head in zip(*sides, strict=True)]

    @cached_property
    def faults(self) -> Array:
        """How each kernel's code got worse, or "". Where there are times, they decide."""
        status = self.grid.status
        only_built = (self.base(status) == BUILT) & (self.head(status) == BUILT)
        only_built &= not self.grid.measured
        rows, faults = np.flatnonzero(only_built & self.new_code), np.full(len(status), "", object)
        faults[rows] = [fault_of(*sides) or "" for sides in self.code_stats(rows)]
        return faults

    def differences(self, rows: Array) -> list[Difference]:
        """Those that at least half of `rows` have."""
        grid, counts = self.grid, Counter[Difference]()
        sides = (side(grid.setup)[rows].tolist() for side in (self.base, self.head))
        for setups, count in Counter(zip(*sides, strict=True)).items():
            counts.update(dict.fromkeys(version_differences(grid, *setups), count))
        of_files = all(record.file for record in grid.kernels["record"].to_numpy()[rows])
        of_specs = all("spec=" in name for name in grid.kernels["variant"].to_numpy()[rows])
        # A spec's content is part of the source's hash.
        source = Difference("spec" if of_specs else "source", own=of_files)
        parts = {
            source: grid.source,
            Difference("flags"): grid.flags,
            Difference("card"): grid.card,
        }
        for part, matrix in parts.items():
            counts[part] = int(self.differs(matrix)[rows].sum())
        return [part for part, count in counts.items() if 2 * count >= len(rows)]
