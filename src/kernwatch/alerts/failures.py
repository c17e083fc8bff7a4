"""Changes that have no times: kernels that stop working, go missing, or get other code."""

from collections import defaultdict

import numpy as np
import pandas as pd

from kernwatch.alerts.grouping import RangeChanges
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.detect.types import Change
from kernwatch.analysis.grid import (
    BUILT,
    FAILED,
    INVALID,
    KERNEL,
    NOT_RUN,
    OK,
    SUSPECT,
    UNSUPPORTED,
    WRONG,
    Grid,
)

UNUSABLE_NIGHTS = 5
# A kernel that does not work raises another alert each time that it gets further down this list.
_WORKS, _MISSING, _UNSUPPORTED, _FAILS, _WRONG = range(1, 6)


def failure_events(grid: Grid, runs: pd.DataFrame) -> list[RangeChanges]:
    """The nights on which kernels failed, were unsupported or were missing, after working."""
    state = np.select(
        [
            np.isin(grid.status, (OK, BUILT)),
            grid.status == WRONG,
            np.isin(grid.status, FAILED),
            grid.status == UNSUPPORTED,
            _missing(grid, runs) | _lastingly_unusable(grid),
        ],
        np.array([_WORKS, _WRONG, _FAILS, _UNSUPPORTED, _MISSING], np.int8),
    )
    by_point = defaultdict(list)
    both = (state == _WORKS).any(axis=1) & (state > _WORKS).any(axis=1)
    for row in np.flatnonzero(both).tolist():
        points, worst = np.flatnonzero(state[row]).tolist(), _WRONG
        for at, point in enumerate(points):
            if (own := state[row, point]) == _WORKS:
                worst = own
            elif own > worst:
                before, worst = points[at - 1], own
                again = bool((state[row, points[at + 1 : at + 2]] > _WORKS).any())
                levels = float(grid.time[row, before]), np.nan
                by_point[point].append(Change(row, point, before, None, *levels, np.nan, 0, again))
    return _events(by_point)


def _lastingly_unusable(grid: Grid) -> Array:
    """A suspect or invalid time is a gap. A series of nothing else is no longer watched."""
    unusable = np.isin(grid.status, (SUSPECT, INVALID))
    for row in np.flatnonzero(unusable.any(axis=1)):
        stretch = np.cumsum(grid.status[row] == OK)
        unusable[row] &= np.bincount(stretch, unusable[row])[stretch] >= UNUSABLE_NIGHTS
    return unusable


def _missing(grid: Grid, runs: pd.DataFrame) -> Array:
    """The kernels that a complete run lacks, though an earlier run of its selection had them.

    Imported files and format 1 name no selection. There a kernel is expected if two nights running
    had it, or the first did, and a run that lacks most such kernels has selected others.
    """
    kernel = grid.kernels.groupby(KERNEL).ngroup().to_numpy()
    ran = grid.status != NOT_RUN
    on_any_clock = np.asarray(pd.DataFrame(ran).groupby(kernel).transform("any"))
    asked, finished = defaultdict[int, set[str]](set), defaultdict[int, set[str]](set)
    for run, selection, state in runs[["run", "selection", "state"]].fillna("").to_numpy():
        asked[grid.point_of_run[run]].add(selection)
        finished[grid.point_of_run[run]].update([selection] * (state == "complete"))
    missing, before = np.zeros(ran.shape, bool), np.ones(len(ran), bool)
    expected = defaultdict[frozenset[str], Array](lambda: np.zeros(len(ran), bool))
    for point, (own, had) in enumerate(zip(ran.T, on_any_clock.T, strict=True)):
        for selections, wanted in expected.items():
            wanted &= own | ~had  # On another clock, it goes on as another series.
            is_alike = "" not in selections or 2 * (wanted & had).sum() >= (wanted & before).sum()
            if selections <= finished[point] and is_alike:
                missing[:, point] |= wanted & ~had
        is_named = "" not in asked[point]
        expected[frozenset(asked[point])] |= own & (is_named | before)
        before = before if is_named else had
    return missing


def new_code_events(grid: Grid) -> list[RangeChanges]:
    """The points at which kernels that were only built got other statistics."""
    built, by_point = (grid.status == BUILT) & (grid.stats > 0), defaultdict(list)
    for row in np.flatnonzero(built.any(axis=1)).tolist():
        points = np.flatnonzero(built[row])
        for at in np.flatnonzero(np.diff(grid.stats[row, points])).tolist():
            before, point = points[at : at + 2].tolist()
            change = Change(row, point, before, None, np.nan, np.nan, np.nan, 0, True)
            by_point[point].append(change)
    return _events(by_point)


def _events(by_point: dict[int, list[Change]]) -> list[RangeChanges]:
    """The range is the narrowest that any kernel shows."""
    return [
        RangeChanges(max(change.previous for change in changes), point, changes)
        for point, changes in sorted(by_point.items())
    ]
