"""Carries a line's alerts from one update to the next, so that their ids and links last."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from kernwatch.alerts.finding import Candidate, Window, candidates, to_alert
from kernwatch.alerts.grouping import NEAR
from kernwatch.analysis.arrays import Array, pick
from kernwatch.analysis.detect.types import Detection
from kernwatch.analysis.differences import Stats, fault_of
from kernwatch.analysis.grid import BUILT, OK, SERIES, Grid, fit_grid, muted
from kernwatch.formats.format1 import variant_in_alert_id
from kernwatch.model.alert import Alert, AlertSettings
from kernwatch.model.kernel import digest

SAME_EVENT = 3
"""By how many nights an alert's range may move and still be the same alert."""
# No noise blurs these.
EXACT = ("broken", "worse")


@dataclass
class Entry:
    """An alert with its kernels, which are indexed by the window's series."""

    alert: Alert
    kernels: pd.DataFrame
    # Its range in the window's points; None if it lies before them, or on a commit that is gone.
    span: tuple[int, int] | None
    verdict: str
    back_at: Array | None = None
    carried: Array | None = None


def overlap(new: Entry, old: Entry) -> int:
    """How many kernels two alerts share, if they report the same move at about the same time."""
    if new.verdict != old.verdict or new.span is None or old.span is None:
        return 0
    # A slowdown soon after a bad night that has closed is a new alert.
    passed = old.alert.state == "recovered" and not old.alert.confirmed
    near = 0 if passed or new.verdict in EXACT else SAME_EVENT
    if new.span[0] - near >= old.span[1] or old.span[0] - near >= new.span[1]:
        return 0
    return len(np.intersect1d(new.kernels.index, old.kernels.index))


def give_ids(fresh: list[Entry], earlier: list[Entry], taken: set[str]) -> None:
    """Each old id goes to the new alert that is most like its owner. The rest get new ids."""
    claims = sorted(_claims(fresh, earlier))
    successors: dict[int, Entry] = {}
    for *_, i, j in claims:
        new, old = fresh[i], earlier[j].alert
        if not new.alert.id and j not in successors:
            successors[j] = new
            new.alert = replace(new.alert, id=old.id, split_from=old.split_from)
    for *_, shared, _, i, j in claims:
        new = fresh[i]
        # A second step of the same kernels is new, and must not inherit the first one's triage.
        again = j in successors and len(
            np.intersect1d(successors[j].kernels.index, new.kernels.index)
        )
        if not (new.alert.id or new.alert.split_from or again) and -2 * shared > len(new.kernels):
            new.alert = replace(new.alert, split_from=earlier[j].alert.id)
    for entry in (entry for entry in fresh if not entry.alert.id):
        # From what it is about, so that a store made again from the same files has the same ids.
        alert, first = entry.alert, entry.kernels.sort_index().iloc[0]
        kernel = first["problem"], first["backend"], variant_in_alert_id(first["variant"])
        name = digest(alert.line, alert.commit, entry.verdict, *kernel, alert.date[:10])
        while name[:10] in taken:
            name = digest(name)
        taken.add(name[:10])
        entry.alert = replace(alert, id=name[:10])


def _claims(fresh: list[Entry], earlier: list[Entry]) -> Iterator[tuple[int, ...]]:
    """Which new alert `i` may have the id of which old one `j`. The better claims sort first."""
    shares = {old.alert.id: [overlap(new, old) for new in fresh] for old in earlier}
    for j, old in enumerate(earlier):
        successor, own = old.alert.merged_into, shares[old.alert.id]
        parted = np.count_nonzero(shares.get(successor or "", [])) > 1
        for i, shared in enumerate(own):
            distance = _distance(fresh[i], old)
            # A merged id leads to its successor, and must not pass to an event on a night nearby.
            if shared and not (successor and distance):
                # Where a merged alert falls apart again, each part has its own id back.
                back = parted and shared == len(old.kernels) == len(fresh[i].kernels)
                minor = 2 * shared < max(own)
                yield not back, bool(successor), minor, distance > 0, -shared, distance, i, j


def _distance(new: Entry, old: Entry) -> int:
    return abs(new.span[1] - old.span[1]) if new.span and old.span else 0


@dataclass(frozen=True)
class Ledger:
    """Alerts, and their kernels as rows of the `alert_kernels` table."""

    alerts: list[Alert]
    kernels: pd.DataFrame

    def reopened(self, ids: Collection[str]) -> "Ledger":
        """With these as they were before any of their kernels came back."""
        again = [
            replace(a, state="open", recovered_count=0, recovered_at=None) if a.id in ids else a
            for a in self.alerts
        ]
        back = self.kernels["recovered"] & ~self.kernels["alert"].isin(ids)
        return Ledger(again, self.kernels.assign(recovered=back))

    def only(self, ids: Collection[str]) -> "Ledger":
        alerts = [alert for alert in self.alerts if alert.id in ids]
        return Ledger(alerts, self.kernels[self.kernels["alert"].isin(ids)])

    @classmethod
    def joined(cls, parts: list["Ledger"]) -> "Ledger":
        frames = [part.kernels for part in parts if len(part.kernels)] or [parts[0].kernels]
        kernels = pd.concat(frames, ignore_index=True)[parts[0].kernels.columns]
        return cls([alert for part in parts for alert in part.alerts], kernels)


def revise(
    old: Ledger, window: Window, settings: AlertSettings, hidden: Mapping[str, str] | None = None
) -> Ledger:
    """The line's alerts, with those of the window's unsettled part worked out afresh.

    `hidden` gives for each hidden run the one that takes its place, if any.
    """
    hidden = hidden or {}
    grid, smallest = window.grid, float(np.log1p(settings.min_change))
    detection = fit_grid(grid, settings)
    kernels = _by_series(old.kernels, window)
    unaffected = _unaffected(old.alerts, kernels, window, detection, smallest, hidden)
    to_recheck = [alert for alert in old.alerts if alert.id not in unaffected]
    known = list(_entries(to_recheck, kernels[~kernels["alert"].isin(unaffected)], window, hidden))
    settled = [entry for entry in known if entry.alert.run in window.settled_runs]
    earlier = [entry for entry in known if entry.alert.run not in window.settled_runs]
    for entry in settled:
        if not entry.alert.merged_into:
            # Nothing revises this verdict later, so one good night is not enough for it.
            _check_recovery(entry, window, detection, smallest, nights=3)

    fresh: list[Entry] = []
    undone: list[tuple[Entry, Entry]] = []
    for found in candidates(window, detection, settings):
        for part, undoes in _apart_from_returns(found, [*settled, *fresh], smallest):
            alert, own = to_alert(window, part)
            entry = Entry(alert, own, _span(alert, window), part.verdict)
            if not any(overlap(entry, other) for other in settled):
                _check_recovery(entry, window, detection, smallest)
                fresh.append(entry)
                undone += [(entry, undoes)] if undoes else []
    give_ids(fresh, earlier, {alert.id for alert in old.alerts})
    for entry, undoes in undone:
        entry.alert = replace(entry.alert, undoes=undoes.alert.id)

    alive = {entry.alert.id for entry in fresh}
    gone = [entry for entry in earlier if entry.alert.id not in alive]
    for entry in gone:
        entry.alert = _withdrawn(entry, fresh, window, settings, hidden)
    return _ledger([*settled, *gone], fresh, old, unaffected, window)


def _by_series(kernels: pd.DataFrame, window: Window) -> pd.DataFrame:
    """Indexed by the window's series; -1 for one that it lacks."""
    keys = kernels[SERIES].fillna("").astype(str)
    series = pd.MultiIndex.from_frame(window.grid.kernels[SERIES].astype(str))
    return kernels.set_axis(series.get_indexer(pd.MultiIndex.from_frame(keys)))


def _unaffected(
    alerts: list[Alert],
    kernels: pd.DataFrame,
    window: Window,
    detection: Detection,
    smallest: float,
    hidden: Mapping[str, str],
) -> set[str]:
    """The ids of the alerts that this window leaves as they are."""
    before = window.settled_runs.difference(window.grid.point_of_run)
    old = {alert.id for alert in alerts if alert.run in before}
    later = {alert.id for alert in alerts if hidden.get(alert.run, alert.run) in window.later_runs}
    # Their return is still being revised.
    old -= {alert.undoes for alert in alerts if alert.run not in window.settled_runs}
    rows = kernels[kernels["alert"].isin(old & {a.id for a in alerts if a.state == "open"})]
    marked = may_have_recovered(window.grid, detection, rows, smallest)
    return later | old.difference(rows.loc[marked, "alert"].unique())


def _entries(
    alerts: list[Alert], rows: pd.DataFrame, window: Window, hidden: Mapping[str, str]
) -> Iterator[Entry]:
    by_alert = dict(list(rows.groupby("alert", sort=False)))
    for alert in alerts:
        kernels = by_alert[alert.id]
        # A lasting change outlives its first run. The id of one that has passed goes to no other.
        passed = alert.state == "recovered" and not alert.confirmed
        placed = alert if passed else replace(alert, run=hidden.get(alert.run, alert.run))
        yield Entry(alert, kernels, _span(placed, window), kernels["verdict"].iloc[0])


def _span(alert: Alert, window: Window) -> tuple[int, int] | None:
    points = window.grid.point_of_run
    if alert.run not in points:
        return None
    return points.get(alert.base_run, points[alert.run] - 1), points[alert.run]


def _check_recovery(
    entry: Entry, window: Window, detection: Detection, smallest: float, nights: int = 1
) -> None:
    after = entry.span[1] if entry.span else -1
    nights = 1 if entry.verdict == "worse" else nights
    found = recovery(window.grid, detection, entry.kernels, after, smallest, nights)
    entry.back_at, entry.carried = found.back_at, found.carried
    if entry.alert.state == "recovered":
        return
    # The next stretch judges a return near this one's end, and must find its alert open.
    horizon = len(window.grid.points) - window.grid.points["run"].isin(window.later_runs).sum()
    soon = found.back & (found.back_at >= horizon) & ~entry.kernels["recovered"].to_numpy(bool)
    if window.later_runs and soon.any():
        return
    entry.kernels = entry.kernels.assign(recovered=found.back)
    last = found.back_at[found.back & (found.back_at < NOT_YET)].max(initial=-1)
    entry.alert = replace(
        entry.alert,
        recovered_at=window.grid.points["commit"].iloc[last] if found.closed else None,
        state="recovered" if found.closed else "open",
        recovered_count=int(entry.kernels["recovered"].sum()),
    )


def _apart_from_returns(
    found: Candidate, earlier: list[Entry], smallest: float
) -> Iterator[tuple[Candidate, Entry | None]]:
    """Splits off the kernels that only came back from an earlier alert, each part with that alert.

    Losing a confirmed improvement is a regression, and no mere return.
    """
    rows, head = found.rows, found.event.head
    for entry in reversed(earlier):
        if {entry.verdict, found.verdict} != {"slower", "faster"} or entry.back_at is None:
            continue
        if entry.alert.kind == "improvement" and entry.alert.confirmed:
            continue
        now = np.abs(entry.back_at - head) <= SAME_EVENT
        if not (now := now & np.isin(entry.kernels.index, rows)).any():
            continue
        kernels = entry.kernels[now]
        past_base = np.log(found.pairs.head_us[kernels.index] / kernels["base_us"].to_numpy())
        past_base -= 0 if entry.carried is None else entry.carried[now]
        slack = np.maximum(tolerance(kernels, smallest), 2 * kernels["noise"].to_numpy())
        returned = kernels.index.to_numpy()[np.abs(past_base) <= np.maximum(slack, smallest)]
        if len(returned):
            yield replace(found, rows=returned), entry
            rows = np.setdiff1d(rows, returned)
    if len(rows):
        yield replace(found, rows=rows), None


def _withdrawn(
    old: Entry,
    fresh: list[Entry],
    window: Window,
    settings: AlertSettings,
    hidden: Collection[str],
) -> Alert:
    """An alert that the data no longer shows. It stays, so that its link still says so."""
    alert, rows = old.alert, old.kernels.index.to_numpy()
    successor = max(fresh, key=lambda new: overlap(new, old), default=None)
    lost_a_run = alert.run in hidden or alert.base_run in hidden
    if (
        successor
        and overlap(successor, old)
        and not (lost_a_run and successor.alert.kind != alert.kind)
    ):
        return replace(alert, merged_into=successor.alert.id)
    if alert.state == "recovered" and not alert.merged_into:
        return replace(alert, recovered_at=None)
    cause = alert.cause
    if lost_a_run:
        why = "Without its hidden run, the results do not show it."
    elif old.span is None:
        why = "Closed: its commit is no longer on the branch."
    elif (rows >= 0).all() and muted(window.grid, settings)[rows].all():
        why = "Closed: its kernels are muted."
    else:
        why = "Closed: later runs did not reproduce it."
        cause = cause if old.verdict in EXACT or cause == "machine" else "noise"
    return replace(
        alert,
        state="recovered",
        confirmed=False,
        cause=cause,
        evidence=[why, *alert.evidence],
        blames_commits=False,
        merged_into=None,
        recovered_at=None,
    )


def _ledger(
    kept: list[Entry], fresh: list[Entry], old: Ledger, unaffected: set[str], window: Window
) -> Ledger:
    """The old alerts that remain keep their order, and the fresh ones follow."""
    revised = {entry.alert.id: entry.alert for entry in kept}
    alerts = [revised.get(a.id, a) for a in old.alerts if a.id in unaffected or a.id in revised]
    alerts += [entry.alert for entry in fresh]
    frames = [Ledger([], entry.kernels.assign(alert=entry.alert.id)) for entry in (*kept, *fresh)]
    kernels = Ledger.joined([old.only(unaffected), *frames]).kernels
    return Ledger([_with_full_shas(alert, window.commit_of_run) for alert in alerts], kernels)


def _with_full_shas(alert: Alert, commits: Mapping[str, str]) -> Alert:
    """A short SHA may have been completed since."""
    base, head = (
        full if (full := commits.get(run, "")).startswith(commit) else commit
        for run, commit in ((alert.base_run, alert.base_commit), (alert.run, alert.commit))
    )
    return replace(alert, base_commit=base, commit=head)


# Whether the kernels of an alert have recovered, and which alerts new runs cannot affect.


REMAINS = 1 / 3
"""A kernel is back once no more than this share of its move remains, and no more than noise."""
NOT_YET = 1 << 30
ABSENT_NIGHTS = 7


@dataclass(frozen=True)
class Recovery:
    back_at: Array
    """For each kernel, the first point at which it was back, or NOT_YET."""
    back: Array
    """Whether it has been back for long enough to count."""
    closed: bool
    carried: Array
    """For each kernel, the log ratio that later shifts of the machine had added at `back_at`."""


def tolerance(kernels: pd.DataFrame, smallest: float) -> Array:
    """How near its old level, as a log ratio, a kernel must be to count as back."""
    size = np.abs(np.log(kernels["ratio"].to_numpy(float)))
    noise = np.maximum(3 * kernels["noise"].to_numpy(float), 2 * smallest)
    return np.asarray(
        np.minimum(np.maximum(REMAINS * size, np.minimum(size / 2, noise / 3)), noise)
    )


def _as_good_as(before: Stats, grid: Grid, stats: Array) -> Array:
    """For each of a kernel's entries in `grid.stats`."""
    known = (code for code in np.unique(stats).tolist() if code)
    return np.isin(stats, [code for code in known if not fault_of(before, grid.stats_of(code))])


def _carried(detection: Detection, rows: Array, after: int) -> Array:
    """By kernel and point, its share of the shifts that the machine has made since `after`."""
    carried = np.zeros((len(rows), detection.levels.shape[1]))
    for shift in (shift for shift in detection.shifts if shift.position > after + NEAR):
        ratios = {change.series: change.ratio for change in shift.changes}
        own = np.log([ratios.get(row, 1.0) for row in rows.tolist()])
        common = np.log(shift.ratio)
        carried[:, shift.position :] += np.where(own / (common or 1) > 0.5, common, 0)[:, None]
    return carried


def recovery(
    grid: Grid,
    detection: Detection,
    kernels: pd.DataFrame,
    after: int,
    smallest: float,
    nights: int = 1,
) -> Recovery:
    """`kernels` is indexed by series, -1 for one that is gone. It takes `nights` to be back."""
    rows, levels = kernels.index.to_numpy(), detection.levels
    status = (
        np.where(rows[:, None] >= 0, grid.status[rows], 0)
        if len(levels)
        else np.zeros((len(rows), 1))
    )
    works = np.isin(status, (OK, BUILT))
    vague, carried = np.zeros(len(rows), bool), np.zeros(works.shape)
    if len(levels) and kernels["ratio"].notna().any():
        move = np.log(kernels["ratio"].to_numpy(float))
        left = np.log(levels[rows] / kernels["base_us"].to_numpy(float)[:, None])
        # A fix cannot take back what the machine has added since.
        carried = _carried(detection, rows, after)
        carried[carried * move[:, None] <= 0] = 0
        works &= (left - carried) * np.sign(move)[:, None] <= tolerance(kernels, smallest)[:, None]
        vague = np.abs(move) < 3 * kernels["noise"].to_numpy(float)
    works[:, : after + 1] = False
    if len(levels) and kernels["verdict"].iloc[0] == "worse":
        for index, (row, before) in enumerate(zip(rows, kernels["base_codegen"], strict=True)):
            works[index] = _as_good_as(json.loads(before), grid, grid.stats[row] * works[index])
    back = works.sum(axis=1) >= nights
    back_at = np.where(works.any(axis=1), works.argmax(axis=1), NOT_YET)
    back |= kernels["recovered"].to_numpy(bool)
    # Once most are back, neither a dropped kernel nor a move near its noise keeps it open.
    gone = ~status[:, -ABSENT_NIGHTS:].any(axis=1)
    closed = (back | gone | vague).all() and back.sum() >= max((~gone).sum() * 0.75, 1)
    return Recovery(back_at, back, bool(closed), pick(carried, works.argmax(axis=1)))


def may_have_recovered(
    grid: Grid, detection: Detection, kernels: pd.DataFrame, smallest: float
) -> Array:
    """Whether each row may have recovered; false positives are allowed.

    `kernels` are the rows of open alerts from before the grid, indexed by series. Years of them
    must not slow each night.
    """
    rows, recovered = kernels.index.to_numpy(), kernels["recovered"].to_numpy(bool)
    if not len(grid.kernels):
        return np.ones(len(rows), bool)
    known, levels = rows >= 0, detection.levels
    extremes = np.array([np.fmin.reduce(levels, axis=1), np.fmax.reduce(levels, axis=1)])[:, rows]
    way = np.sign(np.log(kernels["ratio"].to_numpy(float)))
    nearest = (np.log(extremes / kernels["base_us"].to_numpy(float)) * way).min(axis=0)
    limit = tolerance(kernels, smallest)
    shifted = sum(abs(np.log(shift.ratio)) for shift in detection.shifts)
    works = np.asarray(np.isin(grid.status, (OK, BUILT)).any(axis=1))[rows]
    may_be_back = known & np.where(np.isnan(way), works, nearest <= limit + shifted)
    gone = ~known | ~grid.status[rows, -ABSENT_NIGHTS:].any(axis=1)
    partly_back = kernels.groupby("alert")["recovered"].transform("any").to_numpy(bool)
    return np.asarray((may_be_back & ~recovered) | (gone & partly_back))
