"""A base without a usable result must not turn the gate off, so an earlier result takes its place.

The base may lack a kernel, have had a bad night, or have skipped it as identical.
docs/reference/thresholds.md states the rules.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.analysis.grid import (
    BUILT,
    CODED,
    FAILED,
    INVALID,
    KERNEL,
    NOT_RUN,
    OK,
    SERIES,
    STATES,
    SUSPECT,
    UNSUPPORTED,
    Grid,
    GridCells,
    grid_of_sides,
)
from kernwatch.analysis.machine import CANARY_NOISE, LONE_CANARY, MIN_CONTROLS
from kernwatch.analysis.pairs import Pairs

RECENT_NIGHTS = 3
"""A kernel that failed on this many nights before the base is known to fail."""
FAR_SLOWER = 1.25
_BASE, _HEAD, _BEFORE = range(3)
_FAILING = [*FAILED, UNSUPPORTED]
_CRASHES = [STATES.index(status) for status in ("run_failed", "timeout")]
_MEASURED = ("status", "time", "noise", "scatter", "spread", "repeats")
_MATRICES = (*_MEASURED, *CODED, "values", "cached")


def missing_on_base(
    cells: GridCells, base: pd.DataFrame, head: pd.DataFrame
) -> tuple[Array, Array]:
    """The head's kernels that the base did not run, and those that it ran to no usable time."""
    old, new = _results(cells, base, head)
    timed, works = old[old["status"] == OK], new["status"] == OK
    other_clock = works & _among(new, timed) & ~new["series"].isin(timed["series"])
    unusable = ~_among(new, old[~old["status"].isin((SUSPECT, INVALID))])
    ran, kernels = _among(new, old), new["kernel"]
    return kernels[~ran].unique(), kernels[ran & (other_clock | unusable)].unique()


def filled_sides(
    cells: GridCells,
    base: pd.DataFrame,
    head: pd.DataFrame,
    earlier: pd.DataFrame,
    run_of_kernel: dict[int, int],
) -> tuple[Grid, pd.DataFrame]:
    """The two sides, and the kernels that took their base from their run among `earlier`."""
    old, new, found = _results(cells, base, head, earlier)
    found = found[found["run_key"] == found["kernel"].map(run_of_kernel)]
    # The base's own time gives way only to one on the head's clock, as the usual one.
    on_heads_clock = found["series"].isin(new.loc[new["status"] == OK, "series"])
    found = found[on_heads_clock | ~_among(found, old[old["status"] == OK])]
    rows = pd.concat([old[~_among(old, found)], found, new]).index.to_numpy()
    runs = pd.concat([base, earlier[earlier["run_key"].isin(found["run_key"])], head])
    points = runs["run_key"].isin(head["run_key"]).to_numpy(int)
    return grid_of_sides(cells.take(rows), runs, points, 2), cells.kernels.loc[found["kernel"]]


def _results(cells: GridCells, *sides: pd.DataFrame) -> list[pd.DataFrame]:
    """Indexed by their places in `cells`."""
    kernel = cells.columns["kernel_key"].astype(np.int64)
    results = pd.DataFrame({name: cells.columns[name] for name in ("run_key", "status")})
    results = results.assign(kernel=kernel, series=kernel << 32 | cells.columns["clock"])
    return [results[results["run_key"].isin(side["run_key"])] for side in sides]


def _among(results: pd.DataFrame, others: pd.DataFrame) -> pd.Series:
    return results["kernel"].isin(others["kernel"])


def with_skipped_times(grid: Grid, past: Grid | None) -> Grid:
    """Where the base skipped a kernel that the head timed, the last time of its code is used."""
    wanted = np.flatnonzero((grid.status[:, 0] == BUILT) & (grid.status[:, 1] == OK))
    if past is None or not len(wanted) or not len(past.kernels):
        return grid
    rows = past.rows_of(grid.kernels.iloc[wanted])
    usable = np.isfinite(past.time[rows]) & (past.code[rows] == grid.code[wanted, :1])
    found = (rows >= 0) & usable.any(axis=1)
    last = usable.shape[1] - 1 - usable[:, ::-1].argmax(axis=1)
    filled = {}
    for name in (*_MEASURED, "setup", "card", "reason"):
        filled[name] = getattr(grid, name).copy()
        filled[name][wanted[found], 0] = getattr(past, name)[rows[found], last[found]]
    values, own = grid.values.copy(), grid.values[wanted[found], 0]
    values[wanted[found], 0] = np.where(np.isnan(own), past.values[rows[found], last[found]], own)
    return replace(grid, values=values, **filled)


def with_unreadable_files(grid: Grid) -> Grid:
    """A kernel file that cannot be read is one failed result, named after its op.

    The kernels that the op had before fail with it, since they would otherwise pass as not run.
    """
    ops = grid.kernels["op"].to_numpy()
    named = grid.kernels["problem"].to_numpy() == ops
    failures = np.argwhere((np.isin(grid.status, FAILED) & named[:, None]).T).tolist()
    if not failures:
        return grid
    status, reason, working = grid.status.copy(), grid.reason.copy(), (OK, BUILT, SUSPECT)
    for point, row in failures:
        own = np.flatnonzero(ops == ops[row])
        before = np.flatnonzero((status[own, :point] != NOT_RUN).any(axis=0))
        if len(before) and not np.isin(status[own, point], working).any():
            # Those that worked when the op last ran, or that were lost then too.
            last = status[own, before[-1]]
            had = np.isin(last, working) | (last != grid.status[own, before[-1]])
            lost = own[had & (status[own, point] == NOT_RUN)]
            status[lost, point], reason[lost, point] = status[row, point], reason[row, point]
    return replace(grid, status=status, reason=reason)


def without_bad_night(sides: Grid, nights: Grid) -> tuple[Grid, Array]:
    """The sides, and which series took their base from `nights`, which precede the base."""
    if nights.kernels.empty or sides.kernels.empty:
        return sides, np.zeros(len(sides.kernels), bool)
    rows, same_clock = _rows_in(nights, sides)
    status = np.where(rows[:, None] >= 0, nights.status[rows], NOT_RUN)
    worked = status == (OK if nights.measured or nights.imported else BUILT)
    ran = worked | np.isin(status, _FAILING)
    worked &= ran[:, ::-1].cumsum(axis=1)[:, ::-1] <= RECENT_NIGHTS
    last = worked.shape[1] - 1 - worked[:, ::-1].argmax(axis=1)
    times = pd.DataFrame(np.where(worked & same_clock[:, None], nights.time[rows], np.nan))

    before = {name: getattr(nights, name)[rows, last] for name in _MATRICES}
    before["time"] = times.to_numpy()[np.arange(len(rows)), last]
    before["stats"] = before["stats"] + len(sides.codegen) * (before["stats"] > 0)
    codegen = pd.concat([sides.codegen, nights.codegen], ignore_index=True)
    sides = replace(sides, names=nights.names | sides.names, codegen=codegen)
    columns: dict[str, Any] = {
        name: np.hstack([getattr(sides, name), before[name][:, None]]) for name in _MATRICES
    }
    grid = replace(sides, **columns)

    ratios = (sides.canaries.iloc[_HEAD] / nights.canaries).drop(columns="launch", errors="ignore")
    # As between the sides, one canary alone excuses little.
    alone = ratios.max(axis=1).clip(upper=np.exp(LONE_CANARY))
    canaries = np.fmax(ratios.min(axis=1).to_numpy(float), alone.to_numpy(float))
    machine = np.fmax(canaries[last], _unchanged_kernels_ratio(grid))
    slower = grid.time[:, _HEAD] >= FAR_SLOWER * machine * before["time"]
    usual = times.median(axis=1).where(times.count(axis=1) > 1).to_numpy(float)
    spiked = grid.time[:, _BASE] >= FAR_SLOWER * machine * np.maximum(usual, before["time"])
    # The sides' canaries cannot excuse a move since another night, so only a large one counts.
    spiked &= slower | (machine < 1 + CANARY_NOISE)
    replaced = worked.any(axis=1) & (
        _hides_a_failure(grid) | _hides_a_time(grid, slower) | (spiked & _hides_a_change(grid))
    )
    filled = {name: matrix[:, :_BEFORE].copy() for name, matrix in columns.items()}
    for name, matrix in filled.items():
        matrix[replaced, _BASE] = before[name][replaced]
    return replace(sides, **filled), replaced


def without_base_times(past: Grid, sides: Grid, replaced: Array) -> Grid:
    """As its last night, the base's spike would pass for a new level of `past`."""
    if past.kernels.empty or not replaced.any():
        return past
    rows, same_clock = _rows_in(past, sides)
    at_base = np.flatnonzero(past.points["commit"] == sides.points["commit"].iloc[_BASE])
    time = past.time.copy()
    time[np.ix_(rows[replaced & same_clock], at_base[-1:])] = np.nan
    return replace(past, time=time)


def _rows_in(nights: Grid, sides: Grid) -> tuple[Array, Array]:
    """For each series, its row in `nights`, else its kernel's on another clock, else -1."""

    def find(keys: list[str]) -> Array:
        known = nights.kernels[keys].drop_duplicates(keys).reset_index(names="row")
        return np.asarray(sides.kernels[keys].merge(known, how="left")["row"].fillna(-1), int)

    own = find(SERIES)
    return np.where(own >= 0, own, find(KERNEL)), own >= 0


def _unchanged_kernels_ratio(grid: Grid) -> float:
    """How much slower than before they are at the head: all, or those that the base slowed."""
    since = Pairs.between(grid, _BEFORE, _HEAD)
    controls = since.timed & since.unchanged
    slowed = controls & (grid.time[:, _BASE] >= FAR_SLOWER * since.base_us)
    moves = [since.move[own] for own in (controls, slowed) if own.sum() >= MIN_CONTROLS]
    return float(np.exp(max([0.0, *map(np.median, moves)])))


def _hides_a_failure(grid: Grid) -> Array:
    """The base crashed, and the head fails in a way that the base's branch does not explain."""
    base, head = grid.status[:, _BASE], grid.status[:, _HEAD]
    by_chance = Pairs.between(grid, _BEFORE, _BASE).unchanged
    changed = ~Pairs.between(grid, _BASE, _HEAD).unchanged
    # One fault may crash on one night and hang on the next.
    own = np.where(np.isin(head, _CRASHES), by_chance & changed, by_chance | changed)
    return np.asarray(np.isin(base, _CRASHES) & np.isin(head, _FAILING) & (head != base) & own)


def _hides_a_time(grid: Grid, slower: Array) -> Array:
    """The base failed, and the head is `slower` than before that, or cannot be shown not to be."""
    base, head = grid.status[:, _BASE], grid.status[:, _HEAD]
    unusable = np.isin(head, (SUSPECT, INVALID)) | ((head == OK) & np.isnan(grid.time[:, _BEFORE]))
    return np.asarray(np.isin(base, _FAILING) & (slower | unusable))


def _hides_a_change(grid: Grid) -> Array:
    """The head changed the kernel, and the base did not. A new driver that stayed is a change."""
    setups, places = np.unique(grid.setup, return_inverse=True)
    drivers = np.array([grid.names.get(setup, {}).get("driver", "") for setup in setups.tolist()])
    drivers = drivers[places]
    same_driver = (drivers[:, :_BEFORE] == drivers[:, _BEFORE:]).any(axis=1)
    sides = Pairs.between(grid, _BASE, _HEAD)
    return np.asarray(
        Pairs.between(grid, _BEFORE, _BASE).unchanged & same_driver & sides.timed & ~sides.unchanged
    )
