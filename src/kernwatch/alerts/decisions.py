"""A decision covers what its author saw: those kernels, about those commits, up to that level.

Whatever else a change holds is an open alert of its own. Confirmations and notifications cover
by the same rule.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from kernwatch.alerts import notices
from kernwatch.alerts.anchors import LineAnchors, PlacedAnchor
from kernwatch.alerts.entries import NEVER, Entry, Overlap, beyond
from kernwatch.alerts.findings import STAYING_NIGHTS, Findings
from kernwatch.alerts.parts import Parts
from kernwatch.alerts.recovery import closed_on, tolerance
from kernwatch.alerts.timeline import Timeline
from kernwatch.analysis.arrays import Array
from kernwatch.model.alert import ACTIVE_STATES, Alert, Confirmation, Triage

LATE_MOVE, LATE_SHARE = 0.1, 0.25
"""Further runs show a family's weaker members. Up to this move and share, they are no news."""
RUNS_AFTER_FIX = 2
NEWS = 0.1
"""By what share an alert that was sent must grow to be sent again."""


@dataclass
class _Claim:
    """A decision, with the rows that it still holds for."""

    decision: Triage
    placed: PlacedAnchor
    found: Overlap
    rows: Array

    def was_the_machine(self, now: Alert) -> bool:
        """To live with a slow machine is not to accept a regression."""
        return (self.placed.anchor.shown.kind, now.kind) == ("machine", "regression")


class Decisions:
    def __init__(
        self, timeline: Timeline, findings: Findings, anchors: LineAnchors, parts: Parts
    ) -> None:
        self._timeline, self._anchors, self._parts = timeline, anchors, parts
        self._last_ran: Array = findings.series["last_night"].to_numpy()
        self._last_run_key = int(timeline.runs["run_key"].max())

    def apply(self, entry: Entry) -> list[Entry]:
        """The alerts that a change makes, each in its state."""
        found = self._as_found(entry)
        if not (claims := self._claims(entry)):
            return [found]
        holding = [claim for claim in claims if self._holds(claim, entry, found.alert)]
        parts = self._split(entry, holding) if holding else [(entry, None)]
        return [self._in_state(part, claim) for part, claim in parts]

    def _claims(self, entry: Entry) -> list[_Claim]:
        """The one that counts least comes first. A branch's own count above its parent's."""
        ranked = [
            ((placed.own, rank), _Claim(decision, placed, found, found.shared))
            for placed, found in self._anchors.touching(entry)
            for rank, decision in placed.decisions
        ]
        claims = [claim for _, claim in sorted(ranked, key=lambda pair: pair[0])]
        for at, older in enumerate(claims):
            for newer in (claim.found for claim in claims[at + 1 :]):
                own = older.found
                common = np.minimum(own.high, newer.high) - np.maximum(own.low, newer.low)
                smaller = np.minimum(own.high - own.low, newer.high - newer.low)
                older.rows = older.rows & ~(newer.shared & (common > smaller / 2))
        return claims

    def _holds(self, claim: _Claim, entry: Entry, now: Alert) -> bool:
        state, placed = claim.decision.state, claim.placed
        if state == "open" or not claim.rows.any():
            return False
        if claim.was_the_machine(now):
            return state in ACTIVE_STATES
        if state == "false_alarm":
            return placed.anchor.shown.confirmed or not now.confirmed
        if state == "fixed":
            # A fix on the parent is none on the branch.
            return placed.own and not self._outlasts(entry.only(claim.rows), placed.last)
        return True

    def _outlasts(self, entry: Entry, fixed_on: int) -> bool:
        """Whether later commits still show it. Failing those, more nights of the same one do."""
        timeline = self._timeline
        if closed_on(entry, self._last_ran, timeline.last) is not None:
            return False
        later = np.flatnonzero(timeline.commits[fixed_on:] != timeline.commits[fixed_on:][:1])
        due = fixed_on + min([*later[RUNS_AFTER_FIX - 1 : RUNS_AFTER_FIX], STAYING_NIGHTS])
        ran = self._last_ran[entry.rows["series"]] if entry.way else timeline.last
        return bool(((entry.rows["back"] == NEVER) & (ran >= due)).any())

    def _split(self, entry: Entry, claims: list[_Claim]) -> list[tuple[Entry, _Claim | None]]:
        high = np.max([np.where(claim.rows, claim.found.high, 0) for claim in claims], axis=0)
        layers = np.sum([claim.rows for claim in claims], axis=0)
        further = beyond(entry, layers > 0, high, self._anchors.smallest)
        new = _new_kernels(entry, layers > 0)
        cut = further | (layers > 1)
        if not (cut | new).any() and len({claim.decision.state for claim in claims}) == 1:
            return [(_up_to(entry, high), claims[-1])]
        largest = max(claims, key=lambda claim: claim.rows.sum())
        largest.rows = largest.rows | ((layers == 0) & ~new)
        parts: list[tuple[Entry, _Claim | None]] = [
            (self._decided(entry, claim, cut), claim) for claim in claims
        ]
        if new.any():
            parts.append((self._parts.describe(entry.only(new), cause=entry.alert.cause), None))
        if further.any():
            parts.append((self._excess(entry, claims, high, further), None))
        return parts

    def _decided(self, entry: Entry, claim: _Claim, cut: Array) -> Entry:
        """Where the change has gone on, this stays as it was seen."""
        draft, seen = replace(entry, rows=entry.rows.copy()), claim.placed
        if (cut := cut & claim.rows).any():
            draft.rows["base_us"][cut] = entry.level(claim.found.low)[cut]
            draft.rows["head_us"][cut] = entry.level(claim.found.high)[cut]
            if 0 <= seen.base < seen.head <= self._timeline.last:
                alert = replace(entry.alert, drift=seen.anchor.shown.drift)
                draft = replace(draft, alert=alert, base=seen.base, head=seen.head)
        cause = (seen.anchor.shown if cut.any() else entry.alert).cause
        return self._parts.describe(draft.only(claim.rows), cause=cause)

    def _excess(self, entry: Entry, claims: list[_Claim], high: Array, further: Array) -> Entry:
        """Measured from the decided level, and dated from the decided night."""
        newest = max(
            (claim for claim in claims if (claim.rows & further).any()),
            key=lambda claim: claim.placed.head,
        )
        draft = replace(entry, rows=entry.rows.copy())
        draft.rows["base_us"] = entry.level(high)
        draft.rows["left"] -= high
        draft = draft.only(further)
        is_back = draft.rows["left"] <= tolerance(draft, self._anchors.smallest)
        draft.rows["back"][is_back] = draft.rows["back"][is_back].clip(max=self._timeline.last)
        if entry.alert.drift and entry.base < newest.placed.head < entry.head:
            draft = replace(draft, base=newest.placed.head)
        elif step := self._parts.step_after(draft, min(newest.placed.head, self._timeline.last)):
            draft = replace(draft, base=int(step[0]), head=int(step[1]))
        is_seen_again = entry.alert.drift or draft.head < self._timeline.last
        alert = replace(entry.alert, confirmed=entry.alert.confirmed and is_seen_again)
        part = self._parts.describe(replace(draft, alert=alert), cause=None)
        return part.with_remark(notices.beyond_decision(newest.decision))

    def _in_state(self, entry: Entry, claim: _Claim | None) -> Entry:
        entry, claims = self._as_found(entry), self._claims(entry)
        # A fix on the parent says nothing here.
        claims = [own for own in claims if own.placed.own or own.decision.state != "fixed"]
        entry.decisions = [own.decision for own in claims]
        if not (newest := claim or next(reversed(claims), None)):
            return entry
        decision, alert = newest.decision, entry.alert
        alert = replace(alert, note=decision.note, link=decision.link)
        if claim and (alert.state == "open" or decision.state not in ACTIVE_STATES):
            alert = replace(alert, state=decision.state)
        entry = replace(entry, alert=alert, decided_as=decision.alert if claim else "")
        if claim or alert.state != "open":
            return entry
        if newest.was_the_machine(alert) and decision.state != "open":
            return entry.with_remark(notices.no_longer_machine(decision))
        if decision.state in ("false_alarm", "fixed"):
            entry = replace(entry, overruled=decision.time)
            return entry.with_remark(notices.overruled(decision))
        return entry

    def _as_found(self, entry: Entry) -> Entry:
        """Open or recovered, by its results and by running its binaries again."""
        night = closed_on(entry, self._last_ran, self._timeline.last)
        alert = replace(
            entry.alert,
            state="open" if night is None else "recovered",
            recovered_count=int((entry.rows["back"] < NEVER).sum()),
            recovered_at=None if night is None else self._timeline.commits[night],
        )
        tries = [one for _, one in sorted(self._tries(entry), key=lambda pair: pair[0])]
        entry = replace(entry, alert=alert, confirmations=tries, has_passed=night is not None)
        if not tries:
            return entry
        # The newest try that found a cause counts.
        found = next((one for one in reversed(tries) if one.cause != "unknown"), tries[-1])
        if found.cause == "unknown":
            return entry.with_evidence(*notices.run_again(found))
        has_later_runs = self._last_run_key > found.last_run_key
        if found.cause == "noise" and night is None and alert.confirmed and has_later_runs:
            return entry.with_evidence(*notices.run_again(found), notices.SHOWN_AGAIN)
        moved = "regression" if entry.way > 0 else "improvement"
        alert = replace(
            alert,
            kind="machine" if found.cause == "machine" else moved,
            state="recovered" if found.cause == "noise" else alert.state,
            confirmed=found.cause != "noise",
            cause=found.cause,
            evidence=[*notices.run_again(found), *alert.evidence],
            blames_commits=found.cause == "code" and alert.code_blames_commits,
        )
        return replace(entry, alert=alert, has_passed=alert.state == "recovered")

    def _tries(self, entry: Entry) -> Iterator[tuple[int, Confirmation]]:
        """Clearing two binaries says nothing of another two, of other kernels, or of growth."""
        for placed, found in self._anchors.touching(entry):
            for rank, one in placed.confirmations:
                grown = beyond(entry, found.shared, found.high, self._anchors.smallest)
                is_whole = not (grown | _new_kernels(entry, found.shared)).any()
                if one.cause == "code" or (is_whole and placed.head == entry.head):
                    yield rank, one

    def sent_to(
        self, entry: Entry, channel: str, ended: str | None
    ) -> list[tuple[PlacedAnchor, Overlap]]:
        """As what it is now, since it was last opened. `ended` is when it was sent as recovered."""
        return [
            (placed, found)
            for placed, found in self._anchors.touching(entry)
            if placed.was_sent(channel)
            and entry.alert.kind in (placed.anchor.shown.kind, "machine")
            and not notices.is_before(placed.anchor.time, entry.overruled)
            and not notices.is_before(placed.anchor.time, ended or "")
        ]

    def was_sent(self, entry: Entry, channel: str, ended: str | None) -> bool:
        """Whether the channel has had all of it."""
        if not (sent := [found for _, found in self.sent_to(entry, channel, ended)]):
            return False
        known = np.any([found.shared for found in sent], axis=0)
        high = np.max([np.where(found.shared, found.high, 0) for found in sent], axis=0)
        grown = beyond(entry, known, high, self._anchors.smallest)
        grown &= entry.size - high > np.log1p(NEWS)
        return not ((grown | _new_kernels(entry, known)) & (entry.rows["back"] == NEVER)).any()


def _new_kernels(entry: Entry, known: Array) -> Array:
    """Those that were not seen, unless they are a few that moved only a little."""
    late = ~known & (entry.size < np.log1p(LATE_MOVE))
    return np.asarray(~known & ~late if late.sum() <= LATE_SHARE * known.sum() else ~known)


def _up_to(entry: Entry, high: Array) -> Entry:
    return replace(entry, seen_us=entry.level(np.minimum(high, entry.size)))
