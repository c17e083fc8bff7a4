"""What a line's results show, before any decision: found block by block, from its first night.

It depends on the visible results and the settings alone, so the cache may be deleted at any time.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kernwatch.alerts import timeline
from kernwatch.alerts.candidates import Candidate, Window, candidates, to_alert, to_table
from kernwatch.alerts.entries import (
    NEVER,
    SAME_EVENT,
    Entry,
    beyond,
    empty_rows,
    may_overlap,
    overlap,
    slack,
    to_rows,
)
from kernwatch.alerts.grouping import SHARP
from kernwatch.alerts.metric_changes import MetricTracker
from kernwatch.alerts.recovery import Recovery, tolerance
from kernwatch.analysis.arrays import Array, median, pick
from kernwatch.analysis.grid import NOT_RUN, SERIES, min_changes
from kernwatch.model.alert import Alert
from kernwatch.model.alert_settings import AlertSettings

STAYING_NIGHTS, UNSTABLE_NIGHTS = 5, 30
"""For how many nights a kernel must stay at a level, and one that flips between two levels."""
DESCRIBED = [*SERIES, "op", "dtype", "tags"]
_LEVELS = ["first_us", "now_us", "least_us", "noise"]
_OPPOSITE = {"slower": "faster", "faster": "slower"}


@dataclass(frozen=True)
class Findings:
    """`series` has a row for each series so far, and new ones come last.

    Beside DESCRIBED, its columns are `first_night` and `first_us`, where it began; `last_night`, on
    which it last ran; `now_us` and `least_us`, the median and the least of its last times; and its
    `noise`. `level:NAME` is its level of each other metric.
    """

    entries: list[Entry]
    series: pd.DataFrame
    own_tools: list[str]

    @classmethod
    def empty(cls) -> "Findings":
        types = dict.fromkeys(DESCRIBED, object) | dict.fromkeys(_LEVELS, float)
        types |= {"first_night": int, "last_night": int}
        return cls([], pd.DataFrame(columns=list(types)).astype(types), [])

    def places(self, kernels: pd.DataFrame) -> Array:
        """For each of another table's series, its row here, or -1."""
        known = pd.MultiIndex.from_frame(self.series[SERIES])
        return np.asarray(known.get_indexer(pd.MultiIndex.from_frame(kernels[SERIES])))


def with_block(before: Findings, window: Window, settings: AlertSettings) -> Findings:
    series, places = _with_series(before, window)
    smallest = np.log1p(min_changes(series, settings))
    recovery = Recovery(window, series, smallest)
    entries = [entry if entry.is_of_metric else recovery.follow(entry) for entry in before.entries]
    at_edge = [entry for entry in entries if entry.head >= window.block.start - 3 * SAME_EVENT]
    since = window.block.start - 2 * SAME_EVENT
    returning = [at for at, e in enumerate(entries) if not e.is_of_metric and _comes_back(e, since)]

    def draft(found: Candidate) -> Entry:
        """Enough to match it with others, since its words cost far more."""
        pairs, rows = found.pairs, empty_rows(len(found.rows))
        rows["series"], rows["noise"] = places[found.rows], pairs.noise[found.rows] / np.sqrt(2)
        rows["base_us"], rows["head_us"] = pairs.base_us[found.rows], pairs.head_us[found.rows]
        base, head = window.nights[list(found.range)].tolist()
        return Entry(Alert(verdict=found.alert_verdict), base, head, rows)

    for found in (found for found in candidates(window, settings) if _is_judged(found, window)):
        if not (rest := _not_yet_found(found, draft(found), at_edge, smallest)):
            continue
        for kept, undoes in list(_apart_from_returns(draft(rest), returning, entries, smallest)):
            part = replace(rest, rows=rest.rows[kept])
            table = to_table(part)
            entry = replace(draft(part), alert=to_alert(window.nights, part), rows=to_rows(table))
            entry.rows["series"], entry.undoes = places[table.index], undoes
            returning.append(len(entries))
            entries.append(recovery.follow(entry, head_point=part.range[1]))
    for metric in window.grid.metrics:
        column = f"level:{metric.name}"
        levels = np.array(before.series.reindex(series.index, columns=[column])[column], float)
        if np.isfinite(window.grid.values_of(metric)).any():
            tracker = MetricTracker(metric, window, places, levels[places], settings)
            entries, levels[places] = tracker.follow(entries), tracker.levels
        series[column] = levels
    return Findings(entries, series, sorted(window.grid.own_tools))


def _comes_back(entry: Entry, since: int) -> bool:
    return bool(((entry.rows["back"] >= since) & (entry.rows["back"] < NEVER)).any())


def _is_judged(found: Candidate, window: Window) -> bool:
    """The block before may have dated a step past its end, so both judge the edge."""
    block, (base, head) = window.block, window.nights[[found.event.base, found.event.head]]
    # The next block would not see where this drift began.
    is_too_long_to_wait = found.event.drift and base < block.stop - 0.75 * timeline.BEFORE_NIGHTS
    return bool(head >= block.start - SAME_EVENT and (head < block.stop or is_too_long_to_wait))


def _not_yet_found(
    found: Candidate, entry: Entry, earlier: list[Entry], smallest: Array
) -> Candidate | None:
    """Without what the block before has reported, such as the first part of a long drift."""
    others = [other for other in earlier if may_overlap(entry, other)]
    overlaps = [(other, own) for other in others if (own := overlap(entry, other, smallest))]
    if not overlaps:
        return found
    known = np.any([own.shared for _, own in overlaps], axis=0)
    high = np.max([np.where(own.shared, own.high, 0) for _, own in overlaps], axis=0)
    further, new = beyond(entry, known, high, smallest), ~known
    if entry.way and 2 * known.sum() >= len(known):
        new &= entry.size >= SHARP * entry.rows["noise"]
    rows, base_us, event = found.rows, found.pairs.base_us.copy(), found.event
    base_us[rows[further]] = entry.level(high)[further]
    if event.drift and further.any():
        since = max(other.head for other, _ in overlaps) - entry.base
        event = replace(event, base=min(event.base + max(since, 0), event.head - 1))
    rest = replace(found, event=event, pairs=replace(found.pairs, base_us=base_us))
    return replace(rest, rows=rows[further | new]) if (further | new).any() else None


def _apart_from_returns(
    entry: Entry, returning: list[int], earlier: list[Entry], smallest: Array
) -> Iterator[tuple[Array, tuple[int, ...]]]:
    """Splits off the kernels that only came back from earlier alerts, with the places of those.

    Losing a confirmed improvement is a regression, and no mere return.
    """
    left, opposite = np.ones(len(entry.rows), bool), _OPPOSITE.get(entry.alert.verdict)
    undone = []
    for place in reversed(returning):
        alert = (other := earlier[place]).alert
        if alert.verdict != opposite or (alert.kind == "improvement" and alert.confirmed):
            continue
        if not (now := np.abs(other.rows["back"] - entry.head) <= SAME_EVENT).any():
            continue
        other = other.only(now)
        _, ours, theirs = np.intersect1d(
            entry.rows["series"], other.rows["series"], return_indices=True
        )
        other, returned = other.only(theirs), np.zeros(len(left), bool)
        off = other.progress(entry.rows["head_us"][ours]) - other.rows["carried"].clip(0)
        near = np.maximum(tolerance(other, smallest), slack(other, smallest, 4) / 2)
        returned[ours] = left[ours] & (np.abs(off) <= near)
        if returned.any():
            undone.append(place)
            left &= ~returned
    if undone:
        yield ~left, tuple(undone)
    if left.any():
        yield left, ()


def _with_series(before: Findings, window: Window) -> tuple[pd.DataFrame, Array]:
    """The line's series, and the place there of each of the block's."""
    grid, fit, nights = window.grid, window.detection, window.nights
    places = before.places(grid.kernels)
    new = places < 0
    places[new] = len(before.series) + np.arange(new.sum())
    series = before.series.reindex(range(len(before.series) + new.sum()))
    ran, timed = grid.status != NOT_RUN, np.isfinite(grid.time)
    first = np.where(timed.any(axis=1), timed.argmax(axis=1), ran.argmax(axis=1))
    latest = timed[:, ::-1].cumsum(axis=1)[:, ::-1]
    staying = np.where(fit.unstable, UNSTABLE_NIGHTS, STAYING_NIGHTS)[:, None]
    least = np.fmin.reduce(np.where(latest <= staying, grid.time, np.nan), axis=1, initial=np.inf)
    own = grid.kernels[DESCRIBED].assign(
        first_night=nights[first],
        first_us=pick(fit.levels, first),
        last_night=nights[-1 - ran[:, ::-1].argmax(axis=1)],
        now_us=median(np.where(latest <= STAYING_NIGHTS, grid.time, np.nan)),
        least_us=np.where(timed.sum(axis=1) > STAYING_NIGHTS, least, np.nan),
        noise=fit.noise,
    )
    own = own.set_axis(places)
    began = series["first_us"].notna()
    for name in ("first_night", "first_us"):
        own[name] = series[name].where(began).combine_first(own[name])
    others = series.drop(index=places).assign(now_us=np.nan, least_us=np.nan)
    series = pd.concat([part for part in (own, others) if len(part)] or [own]).sort_index()
    return series.astype({"first_night": int, "last_night": int}), places


def since_fork(findings: Findings, fork: int) -> list[bool]:
    """Which of a branch's findings are news on it: from before its fork, only what is still bad."""
    return [
        entry.head > fork
        or (
            entry.alert.kind != "improvement"
            and not entry.undoes
            and bool(entry.rows["back"].max(initial=-NEVER) > fork)
        )
        for entry in findings.entries
    ]
