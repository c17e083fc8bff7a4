"""What has been said about alerts, and where on a line each of those facts now lies."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from kernwatch.alerts.entries import SAME_EVENT, Entry, Overlap, empty_rows, overlap
from kernwatch.alerts.findings import Findings
from kernwatch.alerts.timeline import Timeline
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.grid import SERIES
from kernwatch.history.branches import Line
from kernwatch.model.alert import (
    CAUSES,
    TRIAGE_STATES,
    Alert,
    Anchor,
    AnchorKernel,
    Confirmation,
    Triage,
)
from kernwatch.store import anchors, events
from kernwatch.store.database import Connection
from kernwatch.store.logbook import Notification, OfAlert


class Facts:
    """A store's decisions and other facts about alerts, with their anchors."""

    # Whether the runs are those of an earlier time, so that a fact may be newer than all of them.
    is_past = False

    def __init__(self, connection: Connection, runs: pd.DataFrame, lines: Mapping[str, Line]):
        self._lines = lines
        # An import may bring any state or cause.
        self.decisions = [d for d in events.read_triage(connection) if d.state in TRIAGE_STATES]
        self.notifications = events.read_notifications(connection)
        self.assignments = events.read_assignments(connection)
        self.bisections = events.read_bisections(connection)
        self.anchors = [a for a in anchors.read_anchors(connection) if a.shown.kind != "stale"]
        # The newest of each id.
        self.by_id = {anchor.alert: anchor for anchor in self.anchors}
        any_hidden = events.read_hidden_names(connection)  # A far cheaper query.
        self.hidden = events.read_hidden_runs(connection) if any_hidden else runs.iloc[:0]
        self.runs = pd.concat([runs, self.hidden[runs.columns]] if len(self.hidden) else [runs])
        self.runs = self.runs.set_index("run")
        self._said = defaultdict[tuple[str, str], list[tuple[int, OfAlert]]](list)
        confirmations = [c for c in events.read_confirmations(connection) if c.cause in CAUSES]
        facts: list[OfAlert] = [*self.decisions, *confirmations, *self.notifications]
        facts += [*self.assignments, *self.bisections]
        for rank, fact in enumerate(facts):
            self._said[fact.alert, fact.time].append((rank, fact))

    def said(self, anchor: Anchor) -> list[tuple[int, OfAlert]]:
        """Its facts, each with a rank that is higher for the one that counts."""
        return self._said.get((anchor.alert, anchor.time), [])

    @cached_property
    def _owners(self) -> dict[str, str]:
        own = (
            (key, line.runs["run"][~line.runs["inherited"]]) for key, line in self._lines.items()
        )
        return {run: key for key, runs in own for run in runs.tolist()}

    def home(self, anchor: Anchor) -> str:
        """The key of its line. It follows its runs when `amend` moves them all."""
        alert = anchor.shown
        owners = [self._owners.get(run) for run in (alert.run, alert.base_run)]
        line = self._lines.get(alert.line)
        if line and not {line.key, *line.parent_keys}.isdisjoint(owners):
            return line.key
        newest = self._lines.get(self._owners.get(anchor.last_run, ""))
        if newest and owners[0] in newest.parent_keys:
            return newest.key
        return owners[0] or alert.line


@dataclass(eq=False)
class PlacedAnchor:
    """An anchor on a line. `last` is the newest night that there was then."""

    anchor: Anchor
    base: int
    head: int
    last: int
    # False for one of another branch, about runs that this line shares.
    own: bool
    of_parent: bool
    said: list[tuple[int, OfAlert]]
    series: Mapping[tuple[str, ...], int]

    @cached_property
    def entry(self) -> Entry:
        kernels = [one for one in anchors.unpack(self.anchor) if one[:4] in self.series]
        rows = empty_rows(len(kernels))
        rows["series"] = [self.series[kernel[:4]] for kernel in kernels]
        for name in ("base_us", "head_us"):
            rows[name] = [getattr(kernel, name) or np.nan for kernel in kernels]
        return Entry(self.anchor.shown, self.base, self.head, rows)

    @property
    def decisions(self) -> list[tuple[int, Triage]]:
        holds = self.own or self.of_parent
        return [(rank, one) for rank, one in self.said if holds and isinstance(one, Triage)]

    @property
    def confirmations(self) -> list[tuple[int, Confirmation]]:
        holds = self.own or self.of_parent
        return [(rank, one) for rank, one in self.said if holds and isinstance(one, Confirmation)]

    def was_sent(self, channel: str) -> bool:
        return any(isinstance(one, Notification) and one.channel == channel for _, one in self.said)


class LineAnchors:
    """The anchors that bear on one line."""

    def __init__(self, facts: Facts, timeline: Timeline, findings: Findings, smallest: Array):
        self._facts, self._timeline, self.smallest = facts, timeline, smallest
        names = zip(*(findings.series[name].tolist() for name in SERIES), strict=True)
        self._series = {name: place for place, name in enumerate(names)}
        self.placed = list(self._place_all())
        ranges = [(one.base, max(one.head, one.base + 1)) for one in self.placed]
        self._base, self._head = np.array(ranges, int).reshape(-1, 2).T
        self._has_facts = np.array([bool(one.said) for one in self.placed], bool)
        self._any_facts = self._has_facts.any()

    def touching(self, entry: Entry) -> Iterator[tuple[PlacedAnchor, Overlap]]:
        """The anchors of facts that are about some of its kernels."""
        if not self._any_facts:
            return
        near = (self._base < entry.head + SAME_EVENT + 1) & (self._head > entry.base - SAME_EVENT)
        for at in np.flatnonzero(near & self._has_facts).tolist():
            one = self.placed[at]
            is_alike = one.anchor.shown.verdict == entry.alert.verdict
            if is_alike and (found := overlap(entry, one.entry, self.smallest)):
                yield one, found

    def _place_all(self) -> Iterator[PlacedAnchor]:
        timeline, line = self._timeline, self._timeline.line
        for anchor in self._facts.anchors:
            alert, home, said = anchor.shown, self._facts.home(anchor), self._facts.said(anchor)
            if home != line.key and not (said and alert.run in timeline.night_of):
                continue
            base = self._night(alert.base_run, alert.base_commit, alert.date, later=False)
            head = self._night(alert.run, alert.commit, alert.date, later=True)
            last = self._night(anchor.last_run, "", anchor.time, later=False)
            if last is None and self._facts.is_past:
                last = timeline.last
            if base is not None and head is not None and head < base and self._is_redated(alert):
                head = base + 1
            if head is not None:
                base = head - 1 if base is None else min(base, head)
                nights = base, head, head if last is None else max(last, head)
                origin = home == line.key, home in line.parent_keys
                yield PlacedAnchor(anchor, *nights, *origin, said, self._series)

    def _is_redated(self, alert: Alert) -> bool:
        runs = self._facts.runs
        return alert.run in runs.index and str(runs.at[alert.run, "date"])[:10] != alert.date[:10]

    def _night(self, run: str, commit: str, date: str, *, later: bool) -> int | None:
        """A run may be hidden or moved, or have another name in this store."""
        timeline, runs = self._timeline, self._facts.runs
        if run in timeline.night_of:
            return timeline.night_of[run]
        if run in runs.index and runs.at[run, "project"] == timeline.line.project:
            return timeline.night_near(runs.at[run, "position"], runs.at[run, "date"], later=later)
        alike = timeline.runs[timeline.runs["commit"].str.startswith(commit or " ")]
        if alike.empty:
            return None
        days = np.abs(alike["date"].to_numpy("datetime64[s]") - np.datetime64(date[:19]))
        return timeline.night_of[alike["run"].iloc[days.argmin()]]


def anchor_of(entry: Entry, timeline: Timeline, findings: Findings, time: str) -> Anchor:
    def known(value: object, digits: int) -> object:
        if not isinstance(value, float):
            return value
        return float(f"{value:.{digits}g}") if math.isfinite(value) else None

    names = findings.series[SERIES].iloc[entry.rows["series"]].to_numpy().tolist()
    values = entry.rows[list(AnchorKernel._fields[len(SERIES) :])].tolist()
    kernels = (
        AnchorKernel(*name, *map(known, own, (6, 6, 2, 2, 0, 0)))
        for name, own in zip(names, values, strict=True)
    )
    alert = replace(entry.alert, state="open", note="", link="")
    return Anchor(alert.id, time, alert, str(timeline.names[-1]), anchors.pack(kernels))
