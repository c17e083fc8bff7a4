"""The alerts that lie between the two sides of a comparison, in the history of its head."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernwatch.alerts.current import CurrentAlerts, LineAlerts, current_alerts
from kernwatch.alerts.entries import Entry
from kernwatch.alerts.metric_changes import to_values
from kernwatch.alerts.timeline import Timeline
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.decided import KnownStep, Symptom
from kernwatch.analysis.differences import fault_of
from kernwatch.analysis.earlier_results import with_unreadable_files
from kernwatch.analysis.gate import ACCEPTED
from kernwatch.analysis.grid import Grid
from kernwatch.history.baselines import Match
from kernwatch.history.branches import Project, ancestors
from kernwatch.history.results import load_grid
from kernwatch.history.runs import ALIKE, tracked
from kernwatch.model.alert import Alert, Triage
from kernwatch.settings import Settings
from kernwatch.store.database import Store


@dataclass(frozen=True)
class KnownAlert:
    alert: Alert
    # The newest, if there is one.
    decision: Triage | None
    # Where `alert` has the id of the branch that it comes from: that branch, and its id here.
    origin: str = ""
    own_id: str = ""


class _Span(NamedTuple):
    """The nights after `start` and up to `end` are in the head, and not in the base."""

    timeline: Timeline
    start: int
    end: int
    # False for a head that only descends from `end`, as a pull request does.
    ends_at_head: bool


class KnownAlerts:
    """`alerts` gains each alert that `steps` has named, by its id."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self.alerts: dict[str, KnownAlert] = {}

    def steps(self, match: Match, grid: Grid) -> list[KnownStep]:
        """`grid` has the two sides. With no night between them, no alerts are worked out."""
        current = current_alerts(self._store, settings=self._settings)
        project = current.history.projects[match.head["project"].iloc[-1]]
        span = _span(project, match)
        if span is None or span.start >= span.end:
            return []
        own = current.of(span.timeline.line)
        places, steps = grid.rows_of(own.findings.series), list[KnownStep]()
        for entry in sorted(own.listed, key=lambda entry: entry.head):
            if entry.alert.verdict in ("slower", "broken", "worse") and entry.head > span.start:
                origin, name = _shown_id(current, own, entry)
                alert, decision = (
                    replace(entry.alert, id=name),
                    next(reversed(entry.decisions), None),
                )
                if found := list(self._steps_of(own, entry, alert, span, grid, places)):
                    self.alerts[alert.id] = KnownAlert(alert, decision, origin, entry.alert.id)
                    steps += found
        return steps

    def _steps_of(
        self, own: LineAlerts, entry: Entry, alert: Alert, span: _Span, grid: Grid, places: Array
    ) -> Iterator[KnownStep]:
        night, size = entry.head, entry.size
        if alert.state == ACCEPTED:
            night, size = _as_accepted(own, entry)
        has_begun = alert.drift and entry.base < span.end and span.ends_at_head
        rows = places[entry.rows["series"]]
        kept = (rows >= 0) & (entry.rows["back"] > span.end)
        if night <= span.start or not (night <= span.end or has_begun) or not kept.any():
            return
        before, after = entry.rows["base_us"], entry.level(size)
        if entry.is_of_metric:
            metric = next(one for one in grid.metrics if one.name == alert.metric)
            before, after = to_values(before, metric), to_values(after, metric)
        alike = np.ones(len(rows), bool)
        if not entry.way:
            alike[kept] = self._fails_alike(own.timeline, entry, grid, rows[kept])
        values = before, after, np.nan_to_num(entry.rows["noise"]), alike
        for row, *levels in zip(*(one[kept].tolist() for one in (rows, *values)), strict=True):
            symptom = Symptom(row, alert.metric, alert.verdict)
            yield KnownStep(symptom, alert.id, alert.state, alert.kind == "machine", *levels)

    def _fails_alike(self, timeline: Timeline, entry: Entry, grid: Grid, rows: Array) -> list[bool]:
        """To accept that a kernel does not build is not to accept a wrong answer from it."""
        runs = timeline.runs[timeline.between(entry.base, entry.head + 1)]
        then = with_unreadable_files(load_grid(self._store, runs))
        point = then.point_of_run.get(entry.alert.run, -1)

        def is_alike(old: int, new: int) -> bool:
            if entry.alert.verdict == "broken":
                return bool(then.status[old, point] == grid.status[new, 1])
            sides = then.stats_of(then.stats[old, point]), grid.stats_of(grid.stats[new, 1])
            return bool(sides[0]) and not fault_of(*sides)

        pairs = zip(then.rows_of(grid.kernels.iloc[rows]), rows, strict=True)
        return [old >= 0 and is_alike(old, new) for old, new in pairs]


def _as_accepted(own: LineAlerts, entry: Entry) -> tuple[int, Array]:
    """The night by which the accepted change was complete, and each kernel's move as accepted.

    A level is known better now than it was then, so within its noise the present one counts.
    """
    nights, size = [], np.zeros(len(entry.rows))
    for placed, found in own.anchors.touching(entry):
        if any(decision.state == ACCEPTED for _, decision in placed.decisions):
            seen = found.high + np.nan_to_num(entry.rows["noise"])
            size = np.maximum(size, np.where(found.shared, np.minimum(seen, entry.size), 0))
            nights.append(placed.head)
    return max(nights) if entry.alert.drift and nights else entry.head, size


def _shown_id(current: CurrentAlerts, own: LineAlerts, entry: Entry) -> tuple[str, str]:
    """An inherited alert goes by the id that people know, as long as both are in one state.

    Gives the other branch that the id is of, if any, and the id.
    """
    for branch, name in reversed(own.origins.get(entry, [])):
        for key in (key for key in own.timeline.line.parent_keys if key in current.lines):
            other = current.of(current.lines[key]).ids.leads.get(name)
            if other and (other.alert.state, other.alert.note) == (
                entry.alert.state,
                entry.alert.note,
            ):
                return branch, name
    return "", entry.alert.id


def _span(project: Project, match: Match) -> _Span | None:
    if match.base.empty:
        return None
    of_base = pd.concat([match.earlier["run"], match.base["run"]])
    for runs, is_head in _measured_history(project, match.head):
        branches = set(runs["branch"])
        lines = (line for n in project.branch_names if n in branches for line in project.lines(n))
        for line in lines:
            if line.runs["run"].isin(runs["run"]).any():
                timeline = Timeline(line, {})
                start, end = (
                    max(timeline.night_of.get(run, -1) for run in names)
                    for names in (of_base, runs["run"])
                )
                return _Span(timeline, start, end, is_head)
    return None


def _measured_history(project: Project, head: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, bool]]:
    """The head's runs on a branch, and then those of each ancestor that was measured alike."""
    yield tracked(head), True
    runs = tracked(project.runs)
    runs = runs[(runs[ALIKE] == head[ALIKE].iloc[0]).all(axis=1)]
    measured = set(runs["commit"])
    fork = next(reversed(head["merge_base"].dropna().tolist()), head["commit"].iloc[-1])
    for commit in ancestors(fork, project.parents):
        if commit in measured:
            yield runs[runs["commit"] == commit], False
