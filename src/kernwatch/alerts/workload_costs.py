"""What each alert of a line costs the workloads."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from kernwatch.alerts.cache import FindingsCache
from kernwatch.alerts.entries import Entry
from kernwatch.alerts.findings import Findings
from kernwatch.alerts.small_slowdowns import WorkloadGrid, small_slowdowns
from kernwatch.alerts.timeline import Timeline
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.workloads import Members, last_timed, members, whole
from kernwatch.history.results import load_grid
from kernwatch.model.kernel import digest
from kernwatch.model.workload import Workload, WorkloadChange, problem_ids

_TOTALS = ("workload", "backend", "night", "time_us", "calls")
_VERDICTS = {1: "slower", -1: "faster", 0: "broken"}


class LineWorkloads:
    """`drafts` are the line's small slowdowns, apart from the changes in `reported`."""

    def __init__(
        self,
        workloads: Sequence[Workload],
        timeline: Timeline,
        findings: Findings,
        reported: Sequence[Entry],
        cache: FindingsCache,
    ) -> None:
        self._timeline, self._findings, self._cache = timeline, findings, cache
        series = findings.series
        recency = np.where(series["first_us"].notna(), series["last_night"] + 1, 0)
        self._members = [
            group
            for workload in workloads
            if timeline.line.kind != "built"
            for group in members(workload, series, recency)
        ]
        self._workloads = list(dict.fromkeys(group.workload for group in self._members))
        self._found = Findings([], pd.DataFrame(), [])
        if self._workloads:
            key = digest(
                timeline.mark(slice(None)),
                [(own.name, own.version, own.per) for own in self._workloads],
                [(entry.base, entry.head, len(entry.rows)) for entry in reported],
            )
            self._found = cache.latest(timeline, "workloads", key, lambda: self._find(reported))
        self.drafts = self._found.entries

    def _find(self, reported: Sequence[Entry]) -> Findings:
        """With each workload's cost at each point as its `series`."""
        timeline = self._timeline
        grid = load_grid(self._cache.store, timeline.runs, problem_ids(self._workloads))
        nights = np.array([timeline.night_of[run] for run in grid.points["run"]])
        line = WorkloadGrid(grid, nights, self._findings.places(grid.kernels))
        drafts: list[Entry] = []
        totals = []
        for workload in self._workloads:
            for own in members(workload, grid.kernels, last_timed(grid.time)):
                costs = own.total(grid.time), own.measured(grid.time)
                values = workload.name, own.backend, nights, *costs
                totals.append(pd.DataFrame(dict(zip(_TOTALS, values, strict=True))))
                if workload.per:
                    known = [*reported, *drafts]
                    drafts += small_slowdowns(line, own, known, self._cache.settings)
        return Findings(drafts, pd.concat(totals, ignore_index=True), [])

    @cached_property
    def _calls(self) -> Array:
        """By the line's series, and each of `_members`."""
        calls = np.zeros((len(self._findings.series), len(self._members)))
        for column, own in enumerate(self._members):
            calls[own.rows, column] = own.calls
        return calls

    @cached_property
    def _totals(self) -> dict[tuple[str, str], Array]:
        groups = self._found.series.groupby(["workload", "backend"])
        return {key: own[["night", "time_us", "calls"]].to_numpy() for key, own in groups}

    def costs(self, entry: Entry) -> list[WorkloadChange]:
        """The most first."""
        if not self._members or entry.is_of_metric:
            return []
        return sorted(self._costs(entry), key=lambda change: -change.weight)

    def calls(self, entry: Entry) -> Array:
        """Of each of its kernels, in the workload that it costs most. NaN for none."""
        calls = np.zeros(len(entry.rows))
        if (costs := self.costs(entry)) and costs[0].per:
            own = [group.workload.name == costs[0].workload for group in self._members]
            calls = self._calls[entry.rows["series"]] @ own
        return np.where(calls > 0, calls, np.nan)

    def _costs(self, entry: Entry) -> Iterator[WorkloadChange]:
        calls = self._calls[entry.rows["series"]]
        for column in np.flatnonzero(calls.any(axis=0)).tolist():
            own, counts = self._members[column], calls[:, column]
            total, measured = self._at_base(own, entry)
            base = head = None
            if entry.way:
                # Its own kernels' levels, which rest on more nights, are the least that it was.
                base = max(total, float(counts @ entry.rows["base_us"]))
                head = base + float(counts @ (entry.rows["head_us"] - entry.rows["base_us"]))
            yield WorkloadChange(
                workload=own.workload.name,
                backend=own.backend,
                device=self._timeline.line.device,
                per=own.workload.per,
                base_us=base or total or None,
                head_us=head,
                ratio=head / base if base and head else None,
                verdict=_VERDICTS[entry.way],
                calls=whole(own.workload.calls),
                calls_measured=whole(max(measured, counts.sum() * abs(entry.way))),
                calls_broken=0 if entry.way else whole(counts.sum()),
                left_out_us=0
                if entry.way
                else float(counts @ np.nan_to_num(entry.rows["base_us"])),
            )

    def _at_base(self, own: Members, entry: Entry) -> tuple[float, float]:
        """The cost on the night before the change, and of how many calls."""
        totals = self._totals.get((own.workload.name, own.backend), np.zeros((0, 3)))
        if not len(night := totals[totals[:, 0] == entry.base]):
            return 0, 0
        _, time_us, calls = night[-1 if entry.head > entry.base else 0].tolist()
        return time_us, calls
