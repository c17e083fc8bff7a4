"""What a branch's alerts owe to the branch that it forked from.

A branch has its own copy of each alert from before its fork, since either side may fix it alone.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from kernwatch.alerts.ledger import Ledger
from kernwatch.analysis.grid import SERIES
from kernwatch.history.branches import Line
from kernwatch.model.alert import Alert
from kernwatch.model.kernel import digest

DISMISSED = ("accepted", "false_alarm")
# The share of an alert's kernels that its origin must have.
_SHARED = 0.75


def _positions(line: Line, column: str) -> dict[str, int]:
    return dict(zip(line.runs[column].tolist(), line.runs["position"].tolist(), strict=True))


def open_at_fork(alerts: list[Alert], line: Line, parent: Line, count: int) -> list[Alert]:
    """Of the parent's alerts, the bad news that began in the line's first `count` runs."""
    early, later = set(line.runs["run"][:count].tolist()), parent.runs["position"] > line.fork
    after_fork = set(parent.runs["commit"][later].tolist())
    return [
        alert
        for alert in alerts
        if alert.run in early
        and alert.kind != "improvement"
        and not (alert.merged_into or alert.undoes)
        and (alert.state == "open" or (alert.confirmed and alert.recovered_at in after_fork))
    ]


def with_copies(own: Ledger, old: Ledger, line: Line, count: int, dismissed: set[str]) -> Ledger:
    """With open copies of the parent's `old` alerts in place of those in its first `count` runs."""
    early = set(line.runs["run"][:count].tolist())
    # Where the line has found one itself, the id and its decisions stay.
    found = {(a.run, a.title): a.id for a in own.alerts if a.run in early and not a.merged_into}
    names = {
        alert.id: found.pop((alert.run, alert.title), "") or digest(line.key, alert.id)[:10]
        for alert in old.alerts
    }
    # Years of accepted changes are not worth a copy on every branch.
    present = {alert.id for alert in own.alerts}
    names = {name: copy for name, copy in names.items() if name not in dismissed or copy in present}
    old = old.only(names).reopened(names)
    copies = [
        replace(a, id=names[a.id], split_from=None, line=line.key, branch=line.branch)
        for a in old.alerts
    ]
    ids = {alert.id for alert in own.alerts if alert.run not in early} - set(names.values())
    known = {None, *ids, *names.values()}
    kept = own.only({a.id for a in own.alerts if a.id in ids and a.merged_into in known})
    kernels = old.kernels.assign(alert=old.kernels["alert"].map(names))
    return Ledger.joined([kept, Ledger(copies, kernels)])


def find_origins(
    ledger: Ledger, lines: Mapping[str, Line], left_out: Collection[str]
) -> dict[str, list[str]]:
    """For each alert from before its line's fork, the same on its parents, nearest first."""
    if not (forked := [line for line in lines.values() if line.lineage]):
        return {}
    by_line = defaultdict(list)
    for alert in ledger.alerts:
        if not (alert.merged_into or alert.id in left_out):
            by_line[alert.line].append(alert)
    rows = ledger.kernels
    series = rows.groupby([*SERIES, "verdict"], dropna=False).ngroup().to_numpy()
    members = {name: series[own] for name, own in rows.groupby("alert").indices.items()}
    ranges = {}
    origins = defaultdict[str, list[str]](list)
    for line in (line for line in forked if by_line[line.key]):
        at = _positions(line, "run")
        shared = [a for a in by_line[line.key] if at.get(a.run, line.fork + 1) <= line.fork]
        for key in (key for key in line.parent_keys if by_line[key]):
            if key not in ranges:
                there = _positions(lines[key], "run")
                ends = [(there.get(a.base_run, -1), there.get(a.run, -1)) for a in by_line[key]]
                ranges[key] = np.array(ends).T
            first, last = ranges[key]
            for alert in shared:
                near = (first <= at[alert.run]) & (last >= at.get(alert.base_run, at[alert.run]))
                candidates = [by_line[key][index] for index in np.flatnonzero(near)]
                # One on a neighbouring night may be another step of the same kernels.
                candidates.sort(key=lambda a: (a.commit != alert.commit, not a.confirmed))
                own = members[alert.id]
                origins[alert.id] += [
                    other.id
                    for other in candidates
                    if np.isin(own, members[other.id]).mean() >= _SHARED and _within(alert, other)
                ][:1]
    return {name: own for name, own in origins.items() if own}


def _within(alert: Alert, other: Alert) -> bool:
    """A branch's own slowdown just after the fork must not pass for the one that it inherits."""
    size, known = (abs(np.log(one.ratio or 1)) for one in (alert, other))
    return bool(size <= 1.25 * known + 0.02)
