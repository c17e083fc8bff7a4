"""Alerts for what no block reported as such: a part of a change, or what has crept up unseen."""

from collections import Counter
from dataclasses import replace

import numpy as np

from kernwatch.alerts.cache import FindingsCache
from kernwatch.alerts.candidates import between_sides, to_alert, to_table
from kernwatch.alerts.entries import Entry, to_rows
from kernwatch.alerts.findings import Findings
from kernwatch.alerts.metric_changes import part_of
from kernwatch.alerts.timeline import BLOCK_NIGHTS, Timeline
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.earlier_results import with_unreadable_files
from kernwatch.analysis.grid import min_changes
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.run_noise import MIN_NIGHTS
from kernwatch.history.results import load_grid, load_sides
from kernwatch.model.kernel import digest

# What a part keeps of its rows. Two nights' results give the rest.
_KEPT = [
    *("short_history", "back", "left", "carried", "reason", "worse_code", "base_codegen"),
    "measured_us",
]


class Parts:
    def __init__(self, timeline: Timeline, findings: Findings, cache: FindingsCache) -> None:
        self._timeline, self._findings, self._cache = timeline, findings, cache

    def describe(self, draft: Entry, *, cause: str | None) -> Entry:
        """The alert for the draft's nights and rows. With no `cause`, the results decide it."""
        alert, sides = draft.alert, self._sides(draft)
        rows = np.sort(draft.rows, order="series")
        key = digest(
            [self._timeline.mark(side) for side in sides],
            self._findings.series.iloc[rows["series"]][["problem", "backend", "variant"]].to_json(),
            rows[["series", "base_us", "head_us", "noise", "short_history"]].tolist(),
            [draft.base, draft.head, alert.verdict, alert.confirmed, alert.drift, cause],
            self._findings.own_tools,
            alert.metric,
        )
        made = self._cache.entry(key, lambda: self._make(draft, sides, cause))
        own = made.rows.copy()
        own[_KEPT] = rows[rows["series"].searchsorted(own["series"])][_KEPT]
        return replace(draft, alert=made.alert, rows=own)

    def _sides(self, draft: Entry) -> tuple[Array, Array, Array]:
        """The runs of the base, of the head, and of the first nights, where no kernel is absent."""
        timeline = self._timeline
        base, head = (timeline.nights == night for night in (draft.base, draft.head))
        if draft.base == draft.head:
            base &= np.arange(len(base)) < np.argmax(timeline.names == draft.alert.run)
        first = self._findings.series["first_night"].to_numpy()[draft.rows["series"]]
        return base, head & ~base, np.isin(timeline.nights, first) & ~base & ~head

    def _make(self, draft: Entry, sides: tuple[Array, ...], cause: str | None) -> Entry:
        with self._cache.store.read() as connection:
            grid = load_sides(connection, *(self._timeline.runs[side] for side in sides))
        grid = replace(with_unreadable_files(grid), own_tools=frozenset(self._findings.own_tools))
        places = self._findings.places(grid.kernels)
        rows = grid.rows_of(self._findings.series.iloc[draft.rows["series"]])
        known, rows = draft.rows[rows >= 0], rows[rows >= 0]
        if draft.is_of_metric:
            made = part_of(grid, rows, known, draft, cause)
            made.rows["series"] = places[made.rows["series"]]
            return made
        base_us, head_us = grid.time[:, 0].copy(), grid.time[:, 1].copy()
        base_us[rows], head_us[rows] = known["base_us"], known["head_us"]
        noise = np.full(len(base_us), np.median(np.nan_to_num(known["noise"])))
        noise[rows] = known["noise"]
        nights = np.full(len(noise), MIN_NIGHTS)
        nights[rows[known["short_history"]]] = 0
        pairs = replace(Pairs.between(grid, 0, 1), base_us=base_us, head_us=head_us)
        smallest = np.log1p(min_changes(grid.kernels, self._cache.settings))
        found, causes = between_sides(
            replace(pairs, noise=noise, nights=nights), rows, draft.alert, smallest
        )
        found = replace(found, cause=cause or Counter(causes[rows].tolist()).most_common(1)[0][0])
        alert = to_alert(np.array([draft.base, draft.head]), found)
        table = to_table(found)
        made = Entry(alert, draft.base, draft.head, to_rows(table))
        made.rows["series"] = places[table.index]
        return made

    def step_after(self, entry: Entry, night: int) -> tuple[int, int] | None:
        """The nights between which, after `night`, the first kernel made half of its move."""
        if entry.is_of_metric:
            return None
        timeline, kernel = self._timeline, self._findings.series.iloc[entry.rows["series"][:1]]
        runs = timeline.runs[timeline.between(night, max(entry.head, night + BLOCK_NIGHTS) + 1)]
        grid = load_grid(self._cache.store, runs, kernel["problem"].iloc[0])
        if (row := grid.rows_of(kernel)[0]) < 0:
            return None
        nights = np.array([timeline.night_of[run] for run in grid.points["run"]])
        progress = entry.only(np.array([0])).progress(grid.time[row])
        past = nights[progress > entry.size[0] / 2]
        # If it was already there on that night, the runs that showed less are hidden or outvoted.
        if not len(past) or past[0] == night:
            return None
        return int(nights[np.isfinite(progress) & (nights < past[0])].max(initial=night)), past[0]
