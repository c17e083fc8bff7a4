"""One bad night at the base must not turn the gate off, so the night before it stands in.

docs/reference/compare.md states the rules.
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
    NOT_RUN,
    OK,
    STATES,
    SUSPECT,
    UNSUPPORTED,
    Grid,
)
from kernwatch.analysis.machine import CANARY_NOISE, LONE_CANARY, MIN_WITNESSES
from kernwatch.analysis.pairs import Pairs

RECENT_NIGHTS = 3
"""A kernel that failed on this many nights before the base has a failure of long standing."""
FAR_SLOWER = 1.25
_BASE, _HEAD, _BEFORE = range(3)
_FAILING = [*FAILED, UNSUPPORTED]
_CRASHES = [STATES.index(status) for status in ("run_failed", "timeout")]
_KERNEL = ["problem", "backend", "variant"]
_MATRICES = ("status", "time", "noise", "spread", "repeats", *CODED)


def without_bad_night(sides: Grid, nights: Grid) -> tuple[Grid, Array]:
    """The sides, and which series took their base from `nights`, which precede the base."""
    if nights.kernels.empty or sides.kernels.empty:
        return sides, np.zeros(len(sides.kernels), bool)
    rows, same_clock = _rows_in(nights, sides)
    status = np.where(rows[:, None] >= 0, nights.status[rows], NOT_RUN)
    worked = status == (OK if nights.measured or nights.imported else BUILT)
    told = worked | np.isin(status, _FAILING)
    worked &= told[:, ::-1].cumsum(axis=1)[:, ::-1] <= RECENT_NIGHTS
    last = worked.shape[1] - 1 - worked[:, ::-1].argmax(axis=1)
    times = pd.DataFrame(np.where(worked & same_clock[:, None], nights.time[rows], np.nan))

    before = {name: getattr(nights, name)[rows, last] for name in _MATRICES}
    before["time"] = times.to_numpy()[np.arange(len(rows)), last]
    before["stats"] = before["stats"] + len(sides.codegen) * (before["stats"] > 0)
    codegen = pd.concat([sides.codegen, nights.codegen], ignore_index=True)
    sides = replace(sides, names=nights.names | sides.names, codegen=codegen)
    columns: dict[str, Any] = {
        name: np.column_stack([getattr(sides, name), before[name]]) for name in _MATRICES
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
    lent = worked.any(axis=1) & (
        _hides_a_failure(grid) | _hides_a_time(grid, slower) | (spiked & _hides_a_change(grid))
    )
    filled = {name: matrix[:, :_BEFORE].copy() for name, matrix in columns.items()}
    for name, matrix in filled.items():
        matrix[lent, _BASE] = before[name][lent]
    return replace(sides, **filled), lent


def without_base_times(past: Grid, sides: Grid, lent: Array) -> Grid:
    """As its last night, the base's spike would pass for a new level of `past`."""
    if past.kernels.empty or not lent.any():
        return past
    rows, same_clock = _rows_in(past, sides)
    at_base = np.flatnonzero(past.points["commit"] == sides.points["commit"].iloc[_BASE])
    time = past.time.copy()
    time[np.ix_(rows[lent & same_clock], at_base[-1:])] = np.nan
    return replace(past, time=time)


def _rows_in(nights: Grid, sides: Grid) -> tuple[Array, Array]:
    """For each series, its row in `nights`, else its kernel's on another clock, else -1."""

    def find(keys: list[str]) -> Array:
        known = nights.kernels[keys].drop_duplicates(keys).reset_index(names="row")
        return np.asarray(sides.kernels[keys].merge(known, how="left")["row"].fillna(-1), int)

    own = find([*_KERNEL, "clock"])
    return np.where(own >= 0, own, find(_KERNEL)), own >= 0


def _pairs(grid: Grid, old: int, new: int) -> Pairs:
    at = np.zeros(len(grid.kernels), int)
    return Pairs(grid, at + old, at + new, grid.time[:, old], grid.time[:, new], at)


def _unchanged_kernels_ratio(grid: Grid) -> float:
    """How much slower than before they are at the head: all, or those that the base slowed."""
    since = _pairs(grid, _BEFORE, _HEAD)
    witnesses = since.timed & since.unchanged
    slowed = witnesses & (grid.time[:, _BASE] >= FAR_SLOWER * since.base_us)
    moves = [since.move[own] for own in (witnesses, slowed) if own.sum() >= MIN_WITNESSES]
    return float(np.exp(max([0.0, *map(np.median, moves)])))


def _hides_a_failure(grid: Grid) -> Array:
    """The base crashed, and the head fails in a way that the base's branch does not explain."""
    base, head = grid.status[:, _BASE], grid.status[:, _HEAD]
    by_chance = _pairs(grid, _BEFORE, _BASE).unchanged
    changed = ~_pairs(grid, _BASE, _HEAD).unchanged
    # One fault may crash on one night and hang on the next.
    own = np.where(np.isin(head, _CRASHES), by_chance & changed, by_chance | changed)
    return np.asarray(np.isin(base, _CRASHES) & np.isin(head, _FAILING) & (head != base) & own)


def _hides_a_time(grid: Grid, slower: Array) -> Array:
    """The base failed, and the head is `slower` than before that, or cannot be shown not to be."""
    base, head = grid.status[:, _BASE], grid.status[:, _HEAD]
    doubted = np.isin(head, (SUSPECT, INVALID)) | ((head == OK) & np.isnan(grid.time[:, _BEFORE]))
    return np.asarray(np.isin(base, _FAILING) & (slower | doubted))


def _hides_a_change(grid: Grid) -> Array:
    """The head changed the kernel, and the base did not. A new driver that stayed is a change."""
    drivers = np.array(
        [[grid.names.get(setup, {}).get("driver") for setup in row] for row in grid.setup.tolist()]
    )
    same_driver = (drivers[:, :_BEFORE] == drivers[:, _BEFORE:]).any(axis=1)
    sides = _pairs(grid, _BASE, _HEAD)
    return np.asarray(
        _pairs(grid, _BEFORE, _BASE).unchanged & same_driver & sides.timed & ~sides.unchanged
    )
