"""Ids are labels. A recorded one leads to the alert that overlaps its anchors most."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from kernwatch.alerts.anchors import LineAnchors, PlacedAnchor
from kernwatch.alerts.entries import SAME_EVENT, Entry, gap, overlap
from kernwatch.alerts.findings import Findings
from kernwatch.alerts.timeline import Timeline
from kernwatch.analysis.arrays import Array
from kernwatch.formats.format1 import variant_in_alert_id
from kernwatch.model.kernel import digest

LENGTH = 10
_MOST_GUESSES = 200_000


class Ids:
    """Gives a line's entries their ids. `leads` has every recorded id that leads to one of them."""

    def __init__(self, timeline: Timeline, findings: Findings, entries: list[Entry]) -> None:
        self._timeline, self._entries = timeline, entries
        kernels = findings.series[["backend", "problem", "variant", "clock"]]
        self._kernels = kernels.to_numpy()
        self._rank = np.argsort(kernels.sort_values(list(kernels)).index.to_numpy())
        self._ranges = np.array([(entry.base, entry.head) for entry in entries]).reshape(-1, 2).T
        self.leads: dict[str, Entry] = {}

    def give(self, anchors: LineAnchors, recorded: Collection[str]) -> None:
        by_id, decided, new = defaultdict(list), defaultdict(list), {}
        for placed in (placed for placed in anchors.placed if placed.own):
            by_id[placed.anchor.alert].append(placed)
        for entry in self._entries:
            alert, first = entry.alert, self._rank[entry.rows["series"]].argmin()
            name = self._id(entry, entry.rows["series"][first], alert.commit, alert.date)
            while name in new:
                name = digest(name)[:LENGTH]
            new[name] = entry
            decided[entry.decided_as].append(entry)
        claims = {}
        for name, own in by_id.items():
            among = decided[name] or ([new[name]] if name in new else [])
            # Its other anchors are of format 1's alerts that split off it, or that it merged into.
            shown = [one for one in own if one.anchor.shown.id == name]
            if claim := self._best(shown or own, among, anchors.smallest):
                (overlaps, shared), self.leads[name] = claim
                is_decided = self.leads[name].decided_as == name
                claims[name] = overlaps, is_decided, bool(shown), shared, own[-1].anchor.time
        given = {self.leads[name]: name for name in sorted(claims, key=claims.__getitem__)}
        for name, entry in new.items():
            while entry not in given and (name in recorded or name in self.leads):
                name = digest(name)[:LENGTH]
            entry.alert = replace(entry.alert, id=given.get(entry, name))
            self.leads[entry.alert.id] = entry

    def _id(self, entry: Entry, series: int, commit: str, date: str) -> str:
        """From what it is about, so that a store made again from the same files has the same."""
        backend, problem, variant, _ = self._kernels[series]
        about = commit, entry.alert.verdict, problem, backend, variant_in_alert_id(variant)
        metric = [entry.alert.metric] * entry.is_of_metric
        return digest(self._timeline.line.key, *about, date[:10], *metric)[:LENGTH]

    def _best(
        self, anchors: list[PlacedAnchor], among: list[Entry], smallest: Array
    ) -> tuple[tuple[bool, int], Entry] | None:
        """Whether their ranges overlap and how many kernels they share, and the entry.

        `among` are the entries that have a claim to the id whatever the anchors say.
        """
        if len(among) == 1 and len(among[0].rows) == anchors[-1].anchor.shown.kernel_count:
            return (True, len(among[0].rows)), among[0]
        scores, (base, head) = [], self._ranges
        is_decided = any(own.decided_as == anchors[0].anchor.alert for own in among)
        for placed in reversed(anchors):
            near = (base <= placed.head + SAME_EVENT) & (head >= placed.base - SAME_EVENT)
            entries = [self._entries[at] for at in np.flatnonzero(near)]
            for entry in among if is_decided else entries:
                if found := overlap(entry, placed.entry, smallest):
                    scores.append(((gap(entry, placed.entry) <= 0, int(found.shared.sum())), entry))
        scores += [((False, 0), entry) for entry in among]
        return max(scores, key=lambda score: score[0], default=None)

    def guess(self, names: Collection[str]) -> dict[str, Entry]:
        """For ids that no writer recorded: those that a reader saw, or another store gave.

        Such an id names a kernel and a night, so the alerts' kernels and nights are tried.
        """
        tried = islice(self._all(), _MOST_GUESSES)
        found = sorted((one for one in tried if one[1] in names), key=lambda one: -one[0])
        return {name: entry for _, name, entry in found}

    def _all(self) -> Iterator[tuple[int, str, Entry]]:
        """Each with how far its night is from the entry's."""
        timeline, runs = self._timeline, self._timeline.runs
        nights = [*zip(timeline.nights, runs["commit"], runs["date"].astype(str), strict=True)]
        started = runs["started"].to_numpy()
        for entry in reversed(self._entries):
            near = timeline.between(entry.base + 1 - SAME_EVENT, entry.head + SAME_EVENT + 1)
            # Before a backfill, it began at the first later night that had been measured.
            first = timeline.between(entry.head, entry.head).start
            earliest = np.minimum.accumulate(started[first:])
            heads = first + 1 + np.flatnonzero(earliest[1:] < earliest[:-1])[:SAME_EVENT]
            for night, commit, date in {*nights[near], *(nights[at] for at in heads)}:
                for series in entry.rows["series"]:
                    yield abs(night - entry.head), self._id(entry, series, commit, date), entry
