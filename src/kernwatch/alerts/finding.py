"""Turns the events of a line into alerts, as yet without ids."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC

import numpy as np
import pandas as pd

from kernwatch.alerts.grouping import (
    SIDE_NIGHTS,
    RangeChanges,
    event_pairs,
    failure_events,
    new_code_events,
    timing_events,
)
from kernwatch.alerts.wording import describe, with_explanations
from kernwatch.analysis import cause
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.detect.types import Detection
from kernwatch.analysis.grid import BUILT, FAILED, OK, Grid, muted
from kernwatch.analysis.machine import MachineMove, machine_move
from kernwatch.analysis.pairs import Pairs
from kernwatch.analysis.thresholds import HOST_THRESHOLD
from kernwatch.model.alert import Alert, AlertSettings
from kernwatch.model.run import iso


@dataclass(frozen=True)
class Window:
    """A stretch of a line, mostly its latest."""

    grid: Grid
    settled_runs: frozenset[str]
    """The line's earlier runs, whose alerts are final."""
    commit_of_run: dict[str, str]
    line: str
    project: str
    branch: str
    device: str
    later_runs: frozenset[str] = frozenset()
    """The runs near and past its end, if a later stretch is to judge them."""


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


def candidates(window: Window, detection: Detection, settings: AlertSettings) -> list[Candidate]:
    """In the order of history."""
    grid, smallest = window.grid, float(np.log1p(settings.min_change))
    unmuted, found = ~muted(grid, settings), list[Candidate]()
    settled = grid.points["run"].isin(window.settled_runs | window.later_runs).to_numpy()
    for event in timing_events(grid, detection, smallest):
        if not settled[event.head]:
            found += _of_timing(event_pairs(grid, event, detection.noise), event, unmuted, smallest)
    for event in failure_events(grid):
        if not settled[event.head]:
            found += _of_failure(event_pairs(grid, event, detection.noise), event, unmuted)
    for event in new_code_events(grid):
        if not settled[event.head]:
            found += _of_new_code(event_pairs(grid, event, detection.noise), event, unmuted)
    return sorted(found, key=lambda candidate: candidate.event.head)


def _marks(pairs: Pairs, event: RangeChanges) -> tuple[Array, Array]:
    moved, confirmed = np.zeros((2, len(pairs.move)), bool)
    for change in event.changes:
        moved[change.series], confirmed[change.series] = True, change.confirmed
    return moved, confirmed


def _of_timing(
    pairs: Pairs, event: RangeChanges, unmuted: Array, smallest: float
) -> Iterator[Candidate]:
    grid, (moved, confirmed) = pairs.grid, _marks(pairs, event)
    before = grid.canaries[max(event.base + 1 - SIDE_NIGHTS, 0) : event.base + 1]
    after = grid.canaries[event.head : event.head + SIDE_NIGHTS]
    machine = machine_move(pairs, (after.median() / before.median()).to_frame().T)
    threshold = np.maximum(2 * pairs.noise, smallest)
    causes = cause.causes_of(pairs, moved, confirmed, threshold, machine)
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


def to_alert(window: Window, found: Candidate) -> tuple[Alert, pd.DataFrame]:
    """With its kernels' rows, indexed by series, the most time lost first, or else the largest."""
    grid, pairs, event = window.grid, found.pairs, found.event
    rows = found.rows[np.argsort(-np.abs(pairs.head_us - pairs.base_us)[found.rows], kind="stable")]
    if found.verdict == "worse":
        flops = [record.flops or 0 for record in grid.kernels["record"].iloc[rows]]
        rows = rows[np.argsort(-np.array(flops, float), kind="stable")]
    ran = np.isin(grid.status[:, event.head], (OK, BUILT, *FAILED))
    among = ran if found.verdict in ("broken", "worse") else pairs.timed
    finding = describe(
        cause.change_group(pairs, rows, found.verdict, found.cause, found.machine, among)
    )
    # The range is the narrowest that these kernels show.
    base_at = event.base if event.drift else int(pairs.base_at[rows].max())
    head_at = event.head if event.drift else int(pairs.head_at[rows].min())
    base, head = grid.points.iloc[min(base_at, head_at - 1)], grid.points.iloc[head_at]
    confirmed = bool(2 * found.confirmed[rows].sum() >= len(rows))
    alert = Alert(
        kind=_kind(found),
        confirmed=confirmed,
        cause=found.cause,
        title=finding.title,
        evidence=finding.evidence,
        explanation=finding.explanation,
        project=window.project,
        branch=window.branch,
        device=window.device,
        base_commit=base["commit"],
        commit=head["commit"],
        base_run=base["run"],
        run=head["run"],
        date=iso(head["date"].to_pydatetime().replace(tzinfo=UTC, microsecond=0)),
        changed=finding.changed,
        blames_commits=finding.blames_commits,
        ratio=finding.ratio,
        time_lost_us=finding.time_lost_us,
        kernel_count=len(rows),
        line=window.line,
    )
    if event.drift:
        title = f"{alert.title}, drifting over {event.head - event.base} nights"
        alert = replace(alert, title=title, drift=True)
    table = cause.row_table(pairs, rows, found.verdict, found.cause, found.threshold)
    table = with_explanations(table)
    return alert, table.assign(device=window.device, on_cpu=grid.on_cpu, recovered=False)


def _kind(found: Candidate) -> str:
    if found.verdict in ("broken", "worse"):
        only_built = (found.pairs.base(found.pairs.grid.status)[found.rows] == BUILT).all()
        return "codegen" if only_built else "failure"
    if found.cause == "machine":
        return "machine"
    return "regression" if found.verdict == "slower" else "improvement"
