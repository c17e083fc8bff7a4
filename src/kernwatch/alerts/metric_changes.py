"""Alerts about the metrics besides the time.

Each series has a level, which moves only when a change is found. So small changes add up until they
count. The levels are columns of `Findings.series`, and pass from one block to the next.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from kernwatch.alerts.candidates import Window, alert_of
from kernwatch.alerts.entries import NEVER, Entry, to_rows
from kernwatch.alerts.timeline import BEFORE_NIGHTS
from kernwatch.alerts.wording import explain
from kernwatch.analysis.arrays import Array, Packing, median, pick, window
from kernwatch.analysis.grid import Grid, min_changes, muted
from kernwatch.analysis.metrics import (
    PAST_POINTS,
    MetricMoves,
    floor_of,
    judge_metric,
    latest_points,
    may_have_moved,
    measurements,
    metric_group,
    ratios,
    worse_way,
    worst_first,
)
from kernwatch.analysis.pairs import Pairs
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.metric import Metric

LEVEL_NIGHTS, SAME_LEVEL = 5, 0.5
"""A level is the median of so many measurements, as long as they are within this of the first."""
# Far below any value but 0, so that levels are in proportion to values.
_SCALE = 1e-6


def to_levels(values: Array, metric: Metric) -> Array:
    """What an `Entry` holds in place of times: positive even for 0, and higher where worse."""
    return np.asarray(np.exp(worse_way(metric) * np.arcsinh(values / _scale(metric))))


def to_values(levels: Array, metric: Metric) -> Array:
    values = np.sinh(worse_way(metric) * np.log(levels)) * _scale(metric)
    return np.array([float(f"{value:.12g}") + 0.0 for value in values.tolist()])


def _scale(metric: Metric) -> float:
    return floor_of(metric).amount or _SCALE


def with_values(rows: pd.DataFrame, metrics: dict[str, Metric]) -> pd.DataFrame:
    """Alerts' kernels, in which those of a metric get their values in place of times."""
    rows = rows.assign(base_value=np.nan, head_value=np.nan, threshold_value=np.nan)
    units = {name: metric.unit for name, metric in metrics.items()}
    rows["unit"] = pd.Series([units.get(name) for name in rows["metric"]], rows.index, object)
    for name in metrics.keys() & set(rows["metric"]):
        own = rows["metric"] == name
        levels = (rows.loc[own, side].to_numpy(float) for side in ("base_us", "head_us"))
        base, head = (to_values(side, metrics[name]) for side in levels)
        values = base, head, ratios(base, head), rows.loc[own, "threshold"]
        rows.loc[own, ["base_value", "head_value", "ratio", "threshold_value"]] = np.c_[values]
        rows.loc[own, ["base_us", "head_us", "noise", "threshold"]] = np.nan
    return rows


class MetricTracker:
    """Follows one metric through a block. `places` has the line's series for each of the grid's."""

    def __init__(
        self, metric: Metric, block: Window, places: Array, levels: Array, settings: AlertSettings
    ) -> None:
        self._metric, self._block, self._places = metric, block, places
        self._grid, self.levels = block.grid, levels.copy()
        self._values = measurements(block.grid, metric)
        self._latest = latest_points(block.grid.values_of(metric))
        packing = Packing(self._values)
        self._packed, self._count = packing.pack(self._values), packing.count
        self._cell = packing.measured.cumsum(axis=1) - 1
        self._unmuted = ~muted(block.grid, settings)
        self._least = min_changes(block.grid.kernels, settings)

    def follow(self, entries: list[Entry]) -> list[Entry]:
        """`entries` with the recoveries of this metric's, and then its new ones."""
        entries, nights, block = list(entries), self._block.nights, self._block.block
        watched = self._watched(entries)
        for point in range(*nights.searchsorted([block.start, block.stop])):
            now = self._values[:, point]
            if len(new := np.flatnonzero(np.isfinite(now) & np.isnan(self.levels))):
                self.levels[new] = self._settled(new, point)
            self._recover(entries, watched, point)
            judged = now.copy()
            judged[new] = np.nan
            if may_have_moved(self._metric, self.levels, judged):
                found = list(self._changes(judged, point))
                entries += found
                watched = self._watched(entries) if found else watched
        return entries

    def _ahead(self, rows: Array, point: int, count: int) -> Array:
        """The measurements of these series from `point` on."""
        return window(self._packed[rows], self._cell[rows, point], self._count[rows], count)

    def _settled(self, rows: Array, point: int) -> Array:
        ahead = self._ahead(rows, point, 1 if self._metric.exact else LEVEL_NIGHTS)
        near = np.maximum(SAME_LEVEL * np.abs(ahead[:, :1]), floor_of(self._metric).amount)
        stays = np.logical_and.accumulate(np.abs(ahead - ahead[:, :1]) <= near, axis=1)
        return median(np.where(stays, ahead, np.nan))

    def _watched(self, entries: list[Entry]) -> dict[str, Array]:
        """The kernels of this metric's alerts that are not back, as one array for each fact."""
        row_of, parts = pd.Index(self._places), []
        for at, entry in enumerate(entries):
            if entry.alert.metric == self._metric.name:
                rows, way = entry.rows, entry.way * worse_way(self._metric)
                base, head = (to_values(rows[n], self._metric) for n in ("base_us", "head_us"))
                near = np.minimum(np.abs(head - base) / 2, rows["threshold"])
                row = row_of.get_indexer(rows["series"])
                own = np.broadcast_arrays(at, np.arange(len(rows)), row, way, base, near)
                parts.append(np.array(own)[:, (rows["back"] == NEVER) & (row >= 0)])
        entry_at, place, row, way, base, near = np.hstack([np.zeros((6, 0)), *parts])
        indexes = {"entry": entry_at.astype(int), "place": place.astype(int)}
        return indexes | {"row": row.astype(int), "way": way, "base": base, "near": near}

    def _recover(self, entries: list[Entry], watched: dict[str, Array], point: int) -> None:
        """A kernel is back when it is near its old level, and stays there."""
        row, way, base, near = (watched[name] for name in ("row", "way", "base", "near"))
        if not len(back := np.flatnonzero(way * (self._values[row, point] - base) <= near)):
            return
        if not self._metric.exact:
            later = np.c_[self._ahead(row[back], point, 2), self._settled(row[back], point)]
            left = way[back, None] * (later - base[back, None])
            back = back[~(left > near[back, None]).any(axis=1)]
        near[back] = -np.inf
        # The newest first, so that a kernel with several alerts returns to its oldest level.
        for at in np.unique(watched["entry"][back])[::-1]:
            own, rows = back[watched["entry"][back] == at], entries[at].rows.copy()
            rows["back"][watched["place"][own]] = self._block.nights[point]
            entries[at] = replace(entries[at], rows=rows)
            # A return is no improvement, but losing an improvement is a regression.
            if entries[at].way > 0:
                self.levels[row[own]] = base[own]

    def _judge(self, values: Array, point: int) -> MetricMoves:
        grid, base_at = self._grid, self._latest[:, point - 1]
        head_at, times = (
            np.full(len(values), point),
            (pick(grid.time, base_at), grid.time[:, point]),
        )
        pairs = Pairs(grid, base_at, head_at, *times, np.zeros(len(values)))
        past = self._values[:, max(point - PAST_POINTS, 0) : max(point, 1)]
        return judge_metric(self._metric, pairs, self.levels.copy(), values, past, self._least)

    def _changes(self, now: Array, point: int) -> Iterator[Entry]:
        moves = self._judge(now, point)
        if not moves.moved.any():
            return
        measured, ways = np.flatnonzero(np.isfinite(now)), np.sign(moves.worse_by)
        settled, following = np.full((2, len(now)), np.nan)
        settled[measured] = self._settled(measured, point)
        confirmed = lasts = moves.moved
        if not self._metric.exact:
            following[measured] = self._ahead(measured, point, 2)[:, 1]
            again = self._judge(following, point)
            confirmed = again.moved & (np.sign(again.worse_by) == ways)
            lasts = moves.moved & (confirmed | (np.isnan(following) & ~moves.may_be_a_busy_host))
        excused = moves.by_machine | moves.ignored
        if (lasts & excused).any():
            self.levels[excused] = settled[excused]
        moves = replace(moves, head=settled)
        before = pick(self._grid.values_of(self._metric), moves.pairs.base_at)
        crept = np.abs(settled - before) < np.abs(moves.worse_by) / 2
        for way in (1, -1):
            # Related kernels that went half as far join, or each would get an alert of its own.
            along = ~excused & (way * moves.worse_by > moves.threshold / 2)
            for drift in (False, True):
                leaders = along & lasts & (crept == drift)
                related = np.isin(self._grid.backends, self._grid.backends[leaders])
                rows = np.flatnonzero(along & related & (crept == drift))
                self.levels[rows] = settled[rows]
                if (leaders := leaders & self._unmuted).any():
                    is_sure = bool(confirmed[leaders].mean() >= 0.5)
                    yield from self._entry(moves, rows[self._unmuted[rows]], point, is_sure, drift)

    def _entry(
        self, moves: MetricMoves, rows: Array, point: int, confirmed: bool, drift: bool
    ) -> Iterator[Entry]:
        why = Counter(moves.causes[rows].tolist())
        cause = max(("code", "unknown", "machine"), key=why.__getitem__)
        if cause == "machine" and not confirmed:
            return
        base = min(int(moves.pairs.base_at[rows].max()), point - 1)
        if drift:
            first = max(point - BEFORE_NIGHTS, 0)
            gone = self._grid.values_of(self._metric)[rows, first:point] - moves.base[rows, None]
            progress = median((gone / (moves.head - moves.base)[rows, None]).T)
            base = first + int(np.flatnonzero(progress <= 0.25).max(initial=0))
            moves = replace(moves, pairs=replace(moves.pairs, base_at=self._latest[:, base]))
        entry = to_entry(moves, rows, cause, self._block.nights, (base, point), confirmed, drift)
        entry.rows["series"] = self._places[entry.rows["series"]]
        yield entry


def to_entry(
    moves: MetricMoves,
    rows: Array,
    cause: str,
    nights: Array,
    points: tuple[int, int],
    confirmed: bool,
    drift: bool,
) -> Entry:
    """Its `series` are the rows of the grid."""
    metric, pairs, rows = moves.metric, moves.pairs, worst_first(moves, np.sort(rows))
    group = metric_group(moves, rows, cause)
    alert = alert_of(group, pairs.grid, nights, points, confirmed, drift)
    changed = rows[pairs.new_code[rows]]
    stats = dict(zip(changed.tolist(), pairs.code_stats(changed), strict=True))
    columns = {
        "series": rows,
        "base_us": to_levels(moves.base[rows], metric),
        "head_us": to_levels(moves.head[rows], metric),
        # Five times this is `beyond` a decision: as far as later nights may move a level.
        "noise": 0 if metric.exact else SAME_LEVEL / 5,
        "threshold": moves.threshold[rows],
        "checked": pairs.checked[rows],
    }
    base, head = nights[list(points)].tolist()
    entry = Entry(alert, base, head, to_rows(pd.DataFrame(columns)))
    entry.rows["explanation"] = [explain(*stats[row]) if row in stats else None for row in rows]
    return entry


def part_of(grid: Grid, rows: Array, known: Array, draft: Entry, cause: str | None) -> Entry:
    """For the series `rows`, whose levels are `known`, between the points 0 and 1 of `grid`."""
    metric = next(own for own in grid.metrics if own.name == draft.alert.metric)
    base, head = (grid.values_of(metric)[:, side].copy() for side in (0, 1))
    base[rows], head[rows] = (to_values(known[side], metric) for side in ("base_us", "head_us"))
    threshold, unexplained = np.zeros(len(base)), np.zeros((3, len(base)), bool)
    threshold[rows] = known["threshold"]
    moves = MetricMoves(metric, Pairs.between(grid, 0, 1), base, head, threshold, *unexplained)
    alert, nights = draft.alert, np.array([draft.base, draft.head])
    return to_entry(moves, rows, cause or alert.cause, nights, (0, 1), alert.confirmed, alert.drift)
