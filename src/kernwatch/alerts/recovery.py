"""When the kernels of an alert are back, and when that closes it."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd

from kernwatch.alerts.candidates import Window
from kernwatch.alerts.entries import NEVER, SAME_EVENT, Entry, slack
from kernwatch.alerts.grouping import NEAR
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.differences import fault_of
from kernwatch.analysis.grid import BUILT, KERNEL, OK

MOST_LEFT = 0.1
"""However noisy it is, a kernel that is still slower by this share has not recovered."""
ABSENT_NIGHTS = 7
_NEARER = 0.005


def tolerance(entry: Entry, smallest: Array) -> Array:
    """How near its old level, as a log ratio, a kernel must be to count as back."""
    size, noise = entry.size, slack(entry, smallest, 3)
    near = np.minimum(np.maximum(size / 3, np.minimum(size / 2, noise / 3)), noise)
    return np.asarray(np.minimum(near, np.log1p(MOST_LEFT)))


class Recovery:
    """Follows alerts through one block. `series` are those of the line, the block's among them."""

    def __init__(self, window: Window, series: pd.DataFrame, smallest: Array) -> None:
        grid, block = window.grid, window.block
        self._grid, self._smallest = grid, smallest
        # A step near an edge may be dated on either side of it.
        first, end = window.nights.searchsorted([block.start - SAME_EVENT, block.stop + SAME_EVENT])
        self._points, self._nights = slice(first, end), window.nights[first:end]
        # These have a last row for the series that the block lacks, whose place is -1.
        fit = window.detection
        levels, times = (np.log(_padded(m[:, first:end], np.nan)) for m in (fit.levels, grid.time))
        # A short history's fit can miss a step that siblings showed, so the time must be back too.
        noise = np.fmin(_padded(fit.noise[:, None], 0), MOST_LEFT / 4)
        self._levels = {way: np.maximum(way * levels, way * times - noise) for way in (1, -1)}
        self._least = {w: np.fmin.reduce(own, 1, initial=np.inf) for w, own in self._levels.items()}
        works = pd.DataFrame(np.isin(grid.status[:, first:end], (OK, BUILT)))
        works = works.groupby([grid.kernels[name] for name in KERNEL]).any()
        self._works = _padded(works.to_numpy(bool), False)
        self._row = grid.rows_of(series)
        self._kernel = works.index.get_indexer(pd.MultiIndex.from_frame(series[KERNEL]))
        self._shifts = []
        for shift in window.detection.shifts:
            if block.start <= (night := window.nights[shift.position]) < block.stop:
                common, shares = np.log(shift.ratio), np.zeros(len(levels))
                for change in shift.changes:
                    shares[change.series] = common * (np.log(change.ratio) / (common or 1) > 0.5)
                self._shifts.append((night, shares))

    def follow(self, entry: Entry, *, head_point: int = -1) -> Entry:
        """With `back`, `left` and `carried` brought up to date.

        `head_point` is where an alert of this block began, since a night may have several points.
        """
        if (entry.rows["back"] < NEVER).all() or not len(self._nights):
            return entry
        if entry.way and not self._shifts:
            # Years of open alerts must not slow each night, and most have come no nearer.
            least = self._least[entry.way][self._row[entry.rows["series"]]]
            least -= entry.way * np.log(entry.rows["base_us"]) + entry.rows["carried"].clip(0)
            if not ((least < entry.rows["left"] - _NEARER) | (least <= self._near(entry))).any():
                return entry
        rows = entry.rows.copy()
        later = self._nights > entry.head
        if head_point >= 0:
            later = np.arange(self._points.start, self._points.stop) > head_point
        if entry.way:
            left = self._left(entry, rows)
            rows["left"] = np.fmin(rows["left"], np.fmin.reduce(left, 1, where=later, initial=9))
            back = left <= tolerance(entry, self._smallest)[:, None]
        elif entry.alert.verdict == "worse":
            back = np.array([self._as_good_as(row) for row in rows])
        else:
            back = self._works[self._kernel[rows["series"]]]
        back &= later
        first = np.where(back.any(axis=1), self._nights[back.argmax(axis=1)], NEVER)
        rows["back"] = np.minimum(rows["back"], first)
        return replace(entry, rows=rows)

    def _near(self, entry: Entry) -> Array:
        return np.where(entry.rows["back"] < NEVER, -np.inf, tolerance(entry, self._smallest))

    def _left(self, entry: Entry, rows: Array) -> Array:
        """By kernel and point, what is left of its move. It adds to `carried` in `rows`."""
        own = self._row[rows["series"]]
        left = self._levels[entry.way][own] - entry.way * np.log(rows["base_us"])[:, None]
        # A fix cannot take back what the machine has added since.
        carried = rows["carried"][:, None]
        for night, shares in self._shifts:
            if night > entry.head + NEAR:
                added = entry.way * shares[own, None] * (rows["back"][:, None] >= night)
                carried = carried + added * (self._nights >= night)
        rows["carried"] = carried[:, -1]
        return np.asarray(left - carried.clip(0))

    def _as_good_as(self, row: np.void) -> Array:
        """By point, whether the kernel's code is no worse than before its alert."""
        if (own := self._row[row["series"]]) < 0:
            return np.zeros(len(self._nights), bool)
        stats = self._grid.stats[own, self._points] * self._works[self._kernel[row["series"]]]
        before, known = json.loads(row["base_codegen"]), filter(None, np.unique(stats).tolist())
        return np.isin(stats, [n for n in known if not fault_of(before, self._grid.stats_of(n))])


def _padded(matrix: Array, empty: float) -> Array:
    return np.vstack([matrix, np.full((1, matrix.shape[1]), empty, matrix.dtype)])


def closed_on(entry: Entry, last_ran: Array, last_night: int) -> int | None:
    """The night on which the alert closed. `last_ran` has each series' last night.

    Once most kernels are back, neither a dropped one nor a move near its noise keeps it open.
    """
    back = entry.rows["back"] < NEVER
    if not back.any():
        return None
    if not back.all():
        gone = last_ran[entry.rows["series"]] <= last_night - ABSENT_NIGHTS
        vague = entry.size < np.minimum(3 * entry.rows["noise"], np.log1p(MOST_LEFT))
        if not (entry.way and (back | gone | vague).all() and back.sum() >= 0.75 * (~gone).sum()):
            return None
    return int(entry.rows["back"][back].max())
