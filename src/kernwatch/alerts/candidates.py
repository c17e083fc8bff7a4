"""Turns the events of a block into alerts, as yet without ids."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC

import numpy as np
import pandas as pd

from kernwatch.alerts.entries import SAME_EVENT
from kernwatch.alerts.failures import failure_events, new_code_events
from kernwatch.alerts.grouping import SIDE_NIGHTS, RangeChanges, event_pairs, timing_events
from kernwatch.alerts.timeline import NightBlock
from kernwatch.alerts.wording import describe, with_explanations
from kernwatch.analysis import cause
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.detect.levels import MIN_RUN
from kernwatch.analysis.detect.types import Detection
from kernwatch.analysis.grid import BUILT, FAILED, NOT_RUN, OK, Grid, min_changes, muted
from kernwatch.analysis.machine import MachineMove, machine_move
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.thresholds import HOST_THRESHOLD
from kernwatch.model.alert import Alert
from kernwatch.model.alert_settings import AlertSettings
from kernwatch.model.run import iso


@dataclass(frozen=True)
class Window:
    """What is read for a block. `nights` has the line's night for each point of the grid."""

    block: NightBlock
    runs: pd.DataFrame
    grid: Grid
    nights: Array
    detection: Detection


@dataclass(frozen=True)
class Candidate:
    """The series `rows` of an event. The other arrays have an entry for every series."""

    event: RangeChanges
    pairs: Pairs
    machine: MachineMove
    rows: Array
    verdict: str
    cause: str
    confirmed: Array
    threshold: Array

    @property
    def range(self) -> tuple[int, int]:
        """The narrowest that its kernels show."""
        if self.event.drift:
            return self.event.base, self.event.head
        head = int(self.pairs.head_at[self.rows].min())
        return min(int(self.pairs.base_at[self.rows].max()), head - 1), head

    @property
    def alert_verdict(self) -> str:
        ran = self.pairs.head(self.pairs.grid.status)[self.rows] != NOT_RUN
        return "removed" if self.verdict == "broken" and not ran.any() else self.verdict


def candidates(window: Window, settings: AlertSettings) -> list[Candidate]:
    """In the order of history, from just before the block on."""
    grid, smallest = window.grid, np.log1p(min_changes(window.grid.kernels, settings))
    unmuted, found, noise = ~muted(grid, settings), list[Candidate](), window.detection.noise
    first = window.nights.searchsorted(window.block.start - SAME_EVENT)
    for event in timing_events(grid, window.detection, smallest):
        if event.head >= first:
            found += _of_timing(event_pairs(grid, event, noise), event, unmuted, smallest)
    for event in failure_events(grid, window.runs):
        if event.head >= first:
            found += _of_failure(event_pairs(grid, event, noise), event, unmuted)
    for event in new_code_events(grid):
        if event.head >= first:
            found += _of_new_code(event_pairs(grid, event, noise), event, unmuted)
    return sorted(found, key=lambda candidate: candidate.event.head)


def _marks(pairs: Pairs, event: RangeChanges) -> tuple[Array, Array]:
    moved, confirmed = np.zeros((2, len(pairs.move)), bool)
    for change in event.changes:
        moved[change.series], confirmed[change.series] = True, change.confirmed
    return moved, confirmed


def _of_timing(
    pairs: Pairs, event: RangeChanges, unmuted: Array, smallest: Array
) -> Iterator[Candidate]:
    grid, (moved, confirmed) = pairs.grid, _marks(pairs, event)
    before = grid.canaries[max(event.base + 1 - SIDE_NIGHTS, 0) : event.base + 1]
    after = grid.canaries[event.head : event.head + SIDE_NIGHTS]
    machine = machine_move(pairs, (after.median() / before.median()).to_frame().T)
    threshold = np.maximum(2 * pairs.noise, smallest)
    lasting = confirmed | (np.isfinite(grid.time[:, event.head :]).sum(axis=1) >= MIN_RUN)
    causes = cause.causes_of(pairs, moved, lasting, threshold, machine)
    # One night on a host's clock proves little, and nothing of code that did not change.
    weak = (np.abs(pairs.move) < HOST_THRESHOLD) | np.isin(causes, ("noise", "machine"))
    reported = np.flatnonzero(moved & unmuted & ~(grid.jittery & ~confirmed & weak))
    verdicts = np.where(pairs.move > 0, "slower", "faster")
    for rows in cause.groups_of(pairs, reported, verdicts, causes):
        verdict, why = str(verdicts[rows[0]]), str(causes[rows[0]])
        if (verdict, why) != ("faster", "noise"):
            yield Candidate(event, pairs, machine, rows, verdict, why, confirmed, threshold)


def _of_failure(pairs: Pairs, event: RangeChanges, unmuted: Array) -> Iterator[Candidate]:
    failed, again = _marks(pairs, event)
    causes, verdicts = cause.failure_causes(pairs), np.full(len(failed), "broken")
    machine = MachineMove(np.zeros(len(failed)))
    for rows in cause.groups_of(pairs, np.flatnonzero(failed & unmuted), verdicts, causes):
        why, confirmed = str(causes[rows[0]]), again | (causes == "code")
        yield Candidate(event, pairs, machine, rows, "broken", why, confirmed, pairs.move)


def _of_new_code(pairs: Pairs, event: RangeChanges, unmuted: Array) -> Iterator[Candidate]:
    """Compilers are deterministic, so one build is proof."""
    changed, _ = _marks(pairs, event)
    worse = np.flatnonzero(changed & unmuted & (pairs.faults != ""))
    verdicts, causes = (np.full(len(changed), word) for word in ("worse", "code"))
    machine = MachineMove(np.zeros(len(changed)))
    for rows in cause.groups_of(pairs, worse, verdicts, causes):
        yield Candidate(event, pairs, machine, rows, "worse", "code", changed, pairs.move)


def between_sides(
    pairs: Pairs, rows: Array, like: Alert, smallest: Array
) -> tuple[Candidate, Array]:
    """For series that are known to have changed between points 0 and 1, with each one's cause."""
    moved, canaries = np.isin(np.arange(len(pairs.move)), rows), pairs.grid.canaries
    machine = machine_move(pairs, (canaries.iloc[1] / canaries.iloc[0]).to_frame().T)
    threshold, confirmed = np.maximum(2 * pairs.noise, smallest), moved & like.confirmed
    event = RangeChanges(0, 1, [], drift=like.drift)
    verdict = "broken" if like.verdict == "removed" else like.verdict
    found = Candidate(event, pairs, machine, rows, verdict, like.cause, confirmed, threshold)
    return found, cause.causes_of(pairs, moved, confirmed, threshold, machine)


def to_alert(nights: Array, found: Candidate) -> Alert:
    """It names no line, since a branch shares its parent's."""
    pairs, event, rows, grid = found.pairs, found.event, _worst_first(found), found.pairs.grid
    among = pairs.timed
    if found.verdict in ("broken", "worse"):
        among = np.isin(grid.status[:, event.head], (OK, BUILT, *FAILED))
        among &= (grid.kernels["problem"] != grid.kernels["op"]).to_numpy()  # An unreadable file.
        among[rows] = True
    group = cause.change_group(pairs, rows, found.verdict, found.cause, found.machine, among)
    confirmed = bool(2 * found.confirmed[rows].sum() >= len(rows))
    alert = alert_of(group, grid, nights, found.range, confirmed, event.drift)
    blames_commits = alert.blames_commits and found.alert_verdict != "removed"
    return replace(alert, verdict=found.alert_verdict, blames_commits=blames_commits)


def alert_of(
    group: cause.ChangeGroup,
    grid: Grid,
    nights: Array,
    points: tuple[int, int],
    confirmed: bool,
    drift: bool,
) -> Alert:
    by_code = replace(group, cause="code", suspects=cause.suspects_of(group.differences, "code"))
    finding, (base_at, head_at) = describe(group), points
    base, head = grid.points.iloc[base_at], grid.points.iloc[head_at]
    drifting = f", drifting over {nights[head_at] - nights[base_at]} nights"
    return Alert(
        kind=_kind(group, grid),
        verdict=group.verdict,
        metric=group.metric_name,
        confirmed=confirmed,
        cause=group.cause,
        title=finding.title + drifting * drift,
        evidence=finding.evidence,
        explanation=finding.explanation,
        base_commit=base["commit"],
        commit=head["commit"],
        base_run=base["run"],
        run=head["run"],
        date=iso(head["date"].to_pydatetime().replace(tzinfo=UTC, microsecond=0)),
        changed=finding.changed,
        blames_commits=finding.blames_commits,
        code_blames_commits=by_code.blames_commits,
        drift=drift,
        ratio=finding.ratio,
        time_lost_us=finding.time_lost_us,
        kernel_count=group.kernel_count,
    )


def to_table(found: Candidate) -> pd.DataFrame:
    """Its kernels, indexed by the grid's series."""
    rows = _worst_first(found)
    return with_explanations(
        cause.row_table(found.pairs, rows, found.verdict, found.cause, found.threshold)
    )


def _worst_first(found: Candidate) -> Array:
    """By the time lost, or else by size."""
    pairs, rows = found.pairs, np.sort(found.rows)
    weights = np.abs(pairs.head_us - pairs.base_us)[rows]
    if found.verdict == "worse":
        weights = np.array(
            [own.flops or 0 for own in pairs.grid.kernels["record"].iloc[rows]], float
        )
    return np.asarray(rows[np.argsort(-weights, kind="stable")])


def _kind(group: cause.ChangeGroup, grid: Grid) -> str:
    if group.verdict in ("broken", "worse"):
        return "failure" if grid.measured or grid.imported else "codegen"
    if group.cause == "machine":
        return "machine"
    return "regression" if group.verdict == "slower" else "improvement"
