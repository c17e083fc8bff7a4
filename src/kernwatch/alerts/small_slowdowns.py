"""Slowdowns that are too small to show in any one kernel, and add up in a workload.

The detector runs on the workload's cost, with the changes that alerts already report taken out.
docs/reference/workloads.md states the rule.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from kernwatch.alerts.entries import NEVER, SAME_EVENT, Entry, to_rows
from kernwatch.analysis.arrays import MAD_TO_SIGMA, Array, median
from kernwatch.analysis.detect import detect
from kernwatch.analysis.detect.types import Change, Timings
from kernwatch.analysis.grid import HOST_NOISE, Grid, min_changes, muted
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.workloads import Members
from kernwatch.model.alert import Alert
from kernwatch.model.alert_settings import AlertSettings

OF_MIN_CHANGE = 2 / 3
"""The smallest change of a workload to report, as a share of a kernel's."""
BESIDE_ALERT = 0.5
"""The share of that which is enough where an alert has only a part of the change."""
_LEVEL_POINTS = 20


@dataclass(frozen=True)
class WorkloadGrid:
    """The workloads' kernels along a whole line."""

    grid: Grid
    # The line's night for each point, and the line's series for each row.
    nights: Array
    places: Array


def small_slowdowns(
    whole: WorkloadGrid, own: Members, reported: Sequence[Entry], settings: AlertSettings
) -> Iterator[Entry]:
    """Drafts for `Parts.describe`.

    No kernel's own move is known well, so each has the common one in `head_us`: a decision then
    covers the same kernels on every later night. `measured_us` is what it showed.
    """
    grid, kept = whole.grid, np.isfinite(whole.grid.time[own.rows]).any(axis=1)
    kept &= ~muted(grid, settings)[own.rows]
    rows, calls = own.rows[kept], own.calls[kept]
    if not len(rows):
        return
    moves, in_alert = _reported_moves(whole, rows, reported)
    times, shares = grid.time[rows] / moves, min_changes(grid.kernels.iloc[rows], settings)
    smallest = OF_MIN_CHANGE * float(np.average(shares, weights=calls * median(times)))
    # A missing kernel keeps its last time. A point that lacks most of the cost is a gap.
    filled = pd.DataFrame(times.T).ffill().bfill().to_numpy().T
    total = calls @ filled
    total[calls @ np.nan_to_num(times) < total / 2] = np.nan
    hint = [HOST_NOISE if grid.jittery[rows].any() else np.nan]
    detection = detect(Timings(total[None], noise_hint=hint), smallest * BESIDE_ALERT)
    changes = [c for c in detection.changes if c.confirmed]
    noise = MAD_TO_SIGMA * median(np.abs(np.diff(np.log(times)))) / np.sqrt(2)
    for at, change in enumerate(changes):
        if change.ratio < 1:
            continue
        base, head = change.previous, _end(change)
        first = max(base + 1 - _LEVEL_POINTS, _end(changes[at - 1]) if at else 0)
        stop = min([head + _LEVEL_POINTS, *(later.previous + 1 for later in changes[at + 1 :])])
        before, after = median(times[:, first : base + 1]), median(times[:, head:stop])
        before, after = before * moves[:, base], after * moves[:, base]
        near = slice(max(base - SAME_EVENT, 0), head + SAME_EVENT + 1)
        free = np.isfinite(before * after) & ~in_alert[:, near].any(axis=1)
        free &= ~_unchanged(grid, first, base, head, stop)[rows]
        added, cost = (calls * (after - before))[free], calls @ np.nan_to_num(before)
        least = smallest * (BESIDE_ALERT if in_alert[:, near].any() else 1)
        if not free.any() or added.sum() < max(least * cost, (change.after - change.before) / 2):
            continue
        table = {
            "series": whole.places[rows],
            "base_us": before,
            "head_us": before * (1 + added.sum() / (calls @ np.where(free, before, 0))),
            "measured_us": after,
            "noise": np.sqrt(2) * np.nan_to_num(noise),
            "back": _back_on(change, changes[at + 1 :], whole.nights),
        }
        draft = Alert(
            verdict="slower", confirmed=True, drift=bool(change.end), found_in=own.workload.name
        )
        nights = whole.nights[[base, head]].tolist()
        yield Entry(draft, nights[0], nights[1], to_rows(pd.DataFrame(table)[free]))


def _end(change: Change) -> int:
    return change.end or change.position


def _reported_moves(
    whole: WorkloadGrid, rows: Array, reported: Sequence[Entry]
) -> tuple[Array, Array]:
    """By kernel and point: the ratio that alerts have reported so far, and whether one is there."""
    logs = np.zeros((len(rows), len(whole.nights)))
    in_alert, row_of = np.zeros(logs.shape, bool), pd.Index(whole.places[rows])
    for entry in (entry for entry in reported if entry.way and not entry.is_of_metric):
        at = row_of.get_indexer(entry.rows["series"])
        if (own := entry.rows[at >= 0]).size:
            span = max(entry.head - entry.base, 1)
            progress = np.clip((whole.nights - entry.head) / span + 1, 0, 1)
            logs[at[at >= 0]] += np.log(own["head_us"] / own["base_us"])[:, None] * progress
            in_alert[at[at >= 0]] |= (whole.nights > entry.base) & (whole.nights <= entry.head)
    return np.exp(logs), in_alert


def _unchanged(grid: Grid, first: int, base: int, head: int, stop: int) -> Array:
    """The series with one binary and runtime on both sides, which only the machine can move.

    The night of a small step may be off, so the sides are a few nights from it.
    """
    timed = np.isfinite(grid.time)
    start, end = max(base - SAME_EVENT, first), min(head + SAME_EVENT + 1, stop)
    base_at = start + timed[:, start : base + 1].argmax(axis=1)
    head_at = end - 1 - timed[:, head:end][:, ::-1].argmax(axis=1)
    blank = np.zeros(len(timed))
    return Pairs(grid, base_at, head_at, blank, blank, blank).unchanged


def _back_on(change: Change, later: Sequence[Change], nights: Array) -> int:
    near = change.before * change.ratio ** (1 / 3)
    return next((int(nights[_end(other)]) for other in later if other.after <= near), NEVER)
