"""A store's alerts as they are now. Working them out writes nothing to it."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd

from kernwatch.alerts import notices
from kernwatch.alerts.anchors import Facts, LineAnchors, anchor_of
from kernwatch.alerts.cache import FindingsCache
from kernwatch.alerts.creep import crept
from kernwatch.alerts.decisions import Decisions
from kernwatch.alerts.entries import NEVER, ROW, Entry, overlap
from kernwatch.alerts.findings import DESCRIBED, since_fork
from kernwatch.alerts.ids import Ids
from kernwatch.alerts.parts import Parts
from kernwatch.alerts.timeline import Timeline
from kernwatch.alerts.workload_costs import LineWorkloads
from kernwatch.analysis.grid import min_changes
from kernwatch.history.branches import Line, shared_history
from kernwatch.model.alert import Anchor, Triage
from kernwatch.model.workload import Workload
from kernwatch.settings import Settings
from kernwatch.store import checksums
from kernwatch.store.database import Store
from kernwatch.store.workloads import read_workloads

_KEPT_STORES = 4
_kept: dict[tuple[Path, str], "CurrentAlerts"] = {}
_one_at_a_time = threading.RLock()


class LineAlerts:
    """`entries` are in the order of history. `listed` leaves out the mere returns."""

    def __init__(
        self, timeline: Timeline, facts: Facts, cache: FindingsCache, workloads: list[Workload]
    ) -> None:
        line, settings = timeline.line, cache.settings
        self.timeline, self.findings = timeline, cache.of_line(timeline)
        smallest = np.log1p(min_changes(self.findings.series, settings))
        self.anchors = LineAnchors(facts, timeline, self.findings, smallest)
        parts = Parts(timeline, self.findings, cache)
        self.decisions = Decisions(timeline, self.findings, self.anchors, parts)
        found = zip(self.findings.entries, since_fork(self.findings, timeline.fork), strict=True)
        made = [self.decisions.apply(entry) if is_news else [] for entry, is_news in found]
        self.entries = [entry for own in made for entry in own]
        # Coming back from a level that was accepted is a change in its own right.
        self.listed = [
            entry
            for entry in self.entries
            if not entry.undoes
            or any(e.alert.state == "accepted" for place in entry.undoes for e in made[place])
        ]
        drifts = list(crept(self.listed, timeline, self.findings, settings))
        for draft in drifts:
            own = self.decisions.apply(parts.describe(draft, cause=None))
            self.entries += (own := [entry.with_evidence(notices.CREPT) for entry in own])
            self.listed += own
        reported = [*self.findings.entries, *drifts]
        self.workloads = LineWorkloads(workloads, timeline, self.findings, reported, cache)
        small = replace(self.findings, entries=self.workloads.drafts)
        for draft in compress(small.entries, since_fork(small, timeline.fork)):
            own = self.decisions.apply(parts.describe(draft, cause=None))
            self.entries += (own := [_found_in(entry, draft.alert.found_in) for entry in own])
            self.listed += own
        for entry in self.entries:
            entry.alert = replace(
                entry.alert,
                project=line.project,
                branch=line.branch,
                device=line.device,
                line=line.key,
            )
        self.ids = Ids(timeline, self.findings, self.entries)
        self.ids.give(self.anchors, facts.by_id)
        # For an alert from before the fork, each branch above that has it, with its id there.
        self.origins: dict[Entry, list[tuple[str, str]]] = defaultdict(list)

    def inherit(self, parent: "LineAlerts") -> None:
        """Call it for each line above this one, the nearest first."""
        by_run, places = defaultdict(list), self.findings.places(parent.findings.series)
        for entry in parent.entries:
            if (night := self.timeline.night_of.get(entry.alert.run)) is not None:
                by_run[night].append(entry)
        for entry in (entry for entry in self.listed if entry.head <= self.timeline.fork):
            for other in (e for at in (0, -1, 1, -2, 2) for e in by_run[entry.head + at]):
                rows = other.rows.copy()
                rows["series"] = places[rows["series"]]
                found = overlap(entry, replace(other, rows=rows), self.anchors.smallest)
                if found and found.shared.mean() >= 0.75:
                    self.origins[entry].append((other.alert.branch, other.alert.id))
                    break

    def anchor(self, entry: Entry, time: str) -> Anchor:
        return anchor_of(entry, self.timeline, self.findings, time)

    def history(self, entry: Entry, decisions: list[Triage]) -> list[Triage]:
        """Of a store's `decisions`, those about its kernels or about an id that leads to it."""
        leads = self.ids.leads
        return [d for d in decisions if d in entry.decisions or leads.get(d.alert) is entry]

    def kernels(self, entries: list[Entry], problem: str | None = None) -> pd.DataFrame:
        """Those that have not recovered come first in each alert, and then the worst.

        `calls` are those in the workload that the alert costs most, by which the worst is chosen.
        """
        counts, series = [len(entry.rows) for entry in entries], self.findings.series
        rows = np.concatenate([np.zeros(0, ROW), *(entry.rows for entry in entries)], dtype=ROW)
        of = np.repeat(np.arange(len(entries)), counts)
        # Kernels that share one move show their own times, of which some are no slower.
        shared = np.isfinite(rows["measured_us"])
        rows["head_us"][shared] = rows["measured_us"][shared]
        calls = np.concatenate([[], *map(self.workloads.calls, entries)])
        lost = np.nan_to_num(rows["head_us"] - rows["base_us"], nan=1)
        weight = np.nan_to_num(calls) * np.where(shared, lost, np.abs(lost))
        order = np.lexsort((-weight, rows["back"] < NEVER, of))
        if problem is not None:
            order = order[(series["problem"] == problem).to_numpy()[rows["series"][order]]]
        rows, alerts = rows[order], [entry.alert for entry in entries]
        table = series[DESCRIBED].iloc[rows["series"]].reset_index(drop=True)
        texts = {name: rows[name] for name in ("reason", "explanation", "worse_code", "checked")}
        texts["clock"] = np.array([clock or None for clock in table["clock"]], object)
        for name in ("alert", "verdict", "cause", "metric"):
            key = "id" if name == "alert" else name
            texts[name] = np.array([getattr(alert, key) for alert in alerts], object)[of[order]]
        texts["verdict"][(shared & (lost < 0))[order]] = "same"
        return table.assign(
            **{name: pd.Series(own, dtype=object) for name, own in texts.items()},
            **{name: rows[name] for name in ("base_us", "head_us", "noise", "threshold")},
            short_history=rows["short_history"],
            tags=table["tags"].map(list),
            ratio=rows["head_us"] / rows["base_us"],
            calls=calls[order],
            recovered=rows["back"] < NEVER,
            device=self.timeline.line.device,
            on_cpu=(self.timeline.runs["target"] == "cpu").any(),
        )


def _found_in(entry: Entry, workload: str) -> Entry:
    alert = entry.alert
    title = notices.small_slowdowns(alert.title, workload)
    alert = replace(alert, found_in=workload, title=title)
    return replace(entry, alert=alert).with_evidence(notices.ADDED_UP)


class CurrentAlerts:
    """Each line is worked out when it is first asked for. Shared between callers."""

    def __init__(self, cache: FindingsCache) -> None:
        self.settings, self.cache, self.revision = cache.settings, cache, cache.store.revision
        with cache.store.read() as connection:
            self.history = shared_history(cache.store, connection)
            self.lines = {line.key: line for line in self.history.lines()}
            self.facts = Facts(connection, self.history.runs, self.lines)
            self.facts.is_past = bool(cache.store.mark)
            self._workloads = read_workloads(connection)
            self._checksums = checksums.of_any_version(connection)
        self._done: dict[str, LineAlerts] = {}

    def of(self, line: Line) -> LineAlerts:
        with _one_at_a_time:
            if line.key not in self._done:
                parents = [self.of(self.lines[k]) for k in line.parent_keys if k in self.lines]
                timeline = Timeline(line, self._checksums)
                own = LineAlerts(timeline, self.facts, self.cache, self._workloads)
                for parent in parents:
                    own.inherit(parent)
                self._done[line.key] = own
            return self._done[line.key]

    def every_line(self) -> Iterator[LineAlerts]:
        return map(self.of, self.lines.values())

    @cached_property
    def leads(self) -> dict[str, tuple[LineAlerts, Entry]]:
        return {
            name: (own, entry) for own in self.every_line() for name, entry in own.ids.leads.items()
        }

    def find(self, alert_id: str, line: str = "") -> tuple[LineAlerts, Entry] | None:
        """For a whole id. Its line, if that is known, is the only one that is worked out."""
        if anchor := self.facts.by_id.get(alert_id):
            line = self.facts.home(anchor)
        if not line:
            return self.leads.get(alert_id)
        own = self.of(self.lines[line]) if line in self.lines else None
        return (own, own.ids.leads[alert_id]) if own and alert_id in own.ids.leads else None

    def guess(self, ids: Iterable[str]) -> dict[str, tuple[LineAlerts, Entry]]:
        wanted, found = set(ids), dict[str, tuple[LineAlerts, Entry]]()
        for own in self.every_line():
            if left := wanted - found.keys():
                found |= {name: (own, entry) for name, entry in own.ids.guess(left).items()}
        return found


def current_alerts(store: Store, *, settings: Settings) -> CurrentAlerts:
    with _one_at_a_time:
        kept = _kept.pop(key := (store.path, store.mark), None)
        if kept is None or not kept.cache.is_for(settings.alerts):
            kept = CurrentAlerts(FindingsCache(store, settings.alerts))
        elif kept.revision != store.revision:
            kept.cache.store = store
            kept = CurrentAlerts(kept.cache)
        _kept[key] = kept
        # Links to earlier times make room first.
        others = sorted(list(_kept)[:-1], key=lambda other: not other[1])
        for other in others[: 1 - _KEPT_STORES]:
            del _kept[other]
        return kept
