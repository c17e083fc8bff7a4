"""Keeps the stored alerts in step with the stored results."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import W_OK, access
from pathlib import Path

import numpy as np
import pandas as pd

from kernwatch.alerts.finding import Window
from kernwatch.alerts.inheriting import DISMISSED, find_origins, open_at_fork, with_copies
from kernwatch.alerts.ledger import Ledger, revise
from kernwatch.analysis.arrays import Array
from kernwatch.analysis.differences import with_own_tools
from kernwatch.errors import JobError
from kernwatch.history.branches import Line, load_history
from kernwatch.history.results import load_grid
from kernwatch.model.alert import Alert, AlertSettings
from kernwatch.model.kernel import digest
from kernwatch.settings import Settings
from kernwatch.store import alerts as stored
from kernwatch.store.alerts import Cover
from kernwatch.store.database import Store
from kernwatch.store.events import read_hidden_runs, read_triage

# Raise this when the rules change, so that stored alerts are worked out again.
RULES = 4
REVISED_NIGHTS = 60
"""New results may revise the alerts of this many nights before them."""
CONTEXT_NIGHTS = 40
"""The nights before those, read only to know levels and noise."""
STRETCH_RESULTS = 1_800_000
"""About how many new results are worked through at a time."""


@dataclass(frozen=True)
class CurrentAlerts(Ledger):
    # For an alert from before its branch's fork, the same one on each branch that it came from.
    origins: Mapping[str, list[str]]
    # Those with a run that is hidden, or that a correction has moved.
    displaced: set[str]


_KEPT_STORES = 4
_kept: dict[Path, tuple[object, CurrentAlerts]] = {}
_one_at_a_time = threading.Lock()


def update_alerts(store: Store, *, settings: Settings) -> None:
    """Call it after storing results, so that the next reader need not wait for the work."""
    current_alerts(store, settings=settings)


def current_alerts(store: Store, *, settings: Settings) -> CurrentAlerts:
    """The alerts of every line, before triage. Shared between callers: do not change it."""
    rules = settings.alerts
    with _one_at_a_time:
        # Saving changes the revision, so the pass after it finds nothing to do and is kept.
        key = store.revision, rules
        if store.path not in _kept or _kept[store.path][0] != key:
            _kept.pop(store.path, None)
            _kept[store.path] = key, _update(store, rules)
            for path in list(_kept)[:-_KEPT_STORES]:
                del _kept[path]
        return _kept[store.path][1]


def _update(store: Store, settings: AlertSettings) -> CurrentAlerts:
    with store.read() as connection:
        covered, ledger = stored.read_covers(connection), Ledger(*stored.read_alerts(connection))
        hidden, decisions = read_hidden_runs(connection), read_triage(connection)
    decided = {decision.alert: decision.state for decision in decisions}
    dismissed = {name for name, state in decided.items() if state in DISMISSED}
    taken_back = {one.alert for one in decisions if one.state in DISMISSED} - dismissed
    rules = digest(RULES, settings.min_change, settings.mute, settings.own_tools)
    history, by_line = load_history(store), defaultdict[str, list[Alert]](list)
    for alert in ledger.alerts:
        by_line[alert.line].append(alert)
    lines = {line.key: line for line in history.lines()}
    revised: dict[str, Ledger] = {}
    covers = {}
    for key, line in lines.items():
        # A branch takes over its parent's older alerts, and works out only the nights near its own.
        start, nights = int(line.runs["inherited"].argmin()), _nights(line.runs)
        settled, read = nights.searchsorted(
            nights[start] - np.array([REVISED_NIGHTS, REVISED_NIGHTS + CONTEXT_NIGHTS])
        )
        parent = next((lines[own] for own in line.parent_keys if own in lines), None)
        old = open_at_fork(by_line[parent.key], line, parent, settled) if parent and settled else []
        inherited = _marks(line.runs[read:start]), [(a.id, a.run, a.id in taken_back) for a in old]
        cover = Cover(digest(rules, inherited) if start else rules, _marks(line.runs[start:]))
        if covered.get(key) == cover:
            continue
        first = start + _first_difference(covered.get(key), cover)
        own = ledger.only({alert.id for alert in by_line[key]})
        if _lost_a_run(covered.get(key), cover):
            own = _without_later_recovery(own, line.runs[: nights.searchsorted(nights[first] - 2)])
        if parent and first == start:
            copied = revised.get(parent.key, ledger).only({alert.id for alert in old})
            own = with_copies(own, copied, line, settled, dismissed)
        replacements = _replacements(line, hidden, history.runs, own)
        for window in _windows(store, line, first, settings):
            own = revise(own, window, settings, replacements)
            del window  # Before the next is loaded.
        revised[key], covers[key], by_line[key] = own, cover, own.alerts
    # A line that is gone may come back, and is then worked out afresh.
    for key in (key for key, cover in covered.items() if key not in lines and cover.runs):
        revised[key], covers[key] = ledger.only({a.id for a in by_line[key]}), Cover("", [])
    if revised:
        _save(store, covered, revised, covers)
        untouched = ledger.only({alert.id for alert in ledger.alerts if alert.line not in revised})
        ledger = Ledger.joined([untouched, *revised.values()])
    displaced = _displaced(by_line, lines, history.runs)
    origins = find_origins(ledger, lines, displaced)
    return CurrentAlerts(ledger.alerts, ledger.kernels, origins, displaced)


def _save(
    store: Store, before: dict[str, Cover], revised: dict[str, Ledger], covers: dict[str, Cover]
) -> None:
    """A store that cannot be written still gets its answer; only the work is not saved."""
    if access(store.path, W_OK):
        with suppress(JobError), store.write() as connection:
            if stored.read_covers(connection) == before:
                for key, own in revised.items():
                    stored.write_line(connection, key, own.alerts, own.kernels, covers[key])


def _days(runs: pd.DataFrame) -> Array:
    return np.asarray(runs["date"].to_numpy().astype("datetime64[D]"))


def _nights(runs: pd.DataFrame) -> Array:
    """The night of each of a line's runs, from 0."""
    new = np.diff(runs["position"].to_numpy()) | np.diff(_days(runs).astype(int))
    return np.append(0, np.cumsum(new != 0))


def _marks(runs: pd.DataFrame) -> list[str]:
    columns = runs["run_key"], runs["commit"], _days(runs), runs["kernels"]
    return [*map("{}:{}:{}:{}".format, *(column.tolist() for column in columns))]


def _lost_a_run(old: Cover | None, new: Cover) -> bool:
    """Whether one has left or moved, and has not merely grown."""
    before, now = ([mark.rpartition(":")[0] for mark in own.runs] for own in (old or new, new))
    kept = set(before)
    return before != [mark for mark in now if mark in kept]


def _without_later_recovery(own: Ledger, earlier: pd.DataFrame) -> Ledger:
    """Only what the `earlier` runs showed to be back stays so; the rest is checked again."""
    known = set(earlier["commit"])
    partly = {a.id for a in own.alerts if a.state == "open" and a.recovered_count}
    since = {
        a.id for a in own.alerts if a.confirmed and a.recovered_at and a.recovered_at not in known
    }
    return own.reopened(partly | since)


def _displaced(
    by_line: Mapping[str, list[Alert]], lines: Mapping[str, Line], runs: pd.DataFrame
) -> set[str]:
    """A run that a force-push dropped is still its branch's, and its alerts stay listed."""
    names = ["project", "branch", "device", "commit"]
    rows = runs[names].assign(day=_days(runs).astype(str)).itertuples()
    labels = dict(zip(runs["run"].tolist(), rows, strict=True))

    def stays(alert: Alert, on_line: set[str]) -> bool:
        if not (on_line and alert.base_run in labels and alert.run in labels):
            return False
        base, head = labels[alert.base_run], labels[alert.run]
        place = alert.project, alert.branch, alert.device
        off_line = (labels[run] for run in {alert.base_run, alert.run} - on_line)
        return all((own.project, own.branch, own.device) == place for own in off_line) and (
            alert.state == "open"
            or (
                base.commit.startswith(alert.base_commit)
                and head.commit.startswith(alert.commit)
                and head.day == alert.date[:10]
                and base.Index < head.Index
            )
        )

    found = set()
    for key, alerts in by_line.items():
        on_line = set(lines[key].runs["run"].tolist()) if alerts and key in lines else set()
        found |= {alert.id for alert in alerts if not stays(alert, on_line)}
    return found


def _first_difference(old: Cover | None, new: Cover) -> int:
    if old is None or old.rules != new.rules:
        return 0
    same = [a == b for a, b in zip(old.runs, new.runs, strict=False)]
    return min([*same, False].index(False), len(new.runs) - 1)


def _replacements(
    line: Line, hidden: pd.DataFrame, every: pd.DataFrame, own: Ledger
) -> dict[str, str]:
    """For each run that is hidden or moved away, the line's first from its night on; else ""."""
    runs, names = line.runs, {}
    moved = every[every["run"].isin({alert.run for alert in own.alerts} - set(runs["run"]))]
    moved = moved[
        (moved["branch"] != line.branch)
        | (moved["device"] != line.device)
        | (moved["project"] != line.project)
    ]
    for gone in (hidden, moved):
        for run, project, position, date in gone[["run", "project", "position", "date"]].itertuples(
            index=False
        ):
            later = runs["date"] >= date.floor("D")
            if project == line.project:
                later = later & (runs["position"] == position) | (runs["position"] > position)
            names[run] = next(iter(runs.loc[later, "run"]), "")
    return names


def _windows(store: Store, line: Line, first_new: int, settings: AlertSettings) -> Iterator[Window]:
    """One, unless years are new, as after an import: those go in stretches, which bounds memory."""
    runs: pd.DataFrame = line.runs
    night = pd.Series(_nights(runs), runs.index)
    results_before = runs["kernels"].groupby(night).sum().cumsum()
    first, nights = int(night.iloc[first_new]), len(results_before)
    while first < nights:
        fitting = int(results_before.searchsorted(results_before[first] + STRETCH_RESULTS)) + 1
        start, stop = first - REVISED_NIGHTS, max(fitting, first + REVISED_NIGHTS)
        # A change near the end of a stretch is left to the next, which sees what follows it.
        judged = stop - REVISED_NIGHTS // 2 if stop < nights else nights
        read = runs[night.between(start - CONTEXT_NIGHTS, stop - 1)]
        yield Window(
            grid=with_own_tools(load_grid(store, read), settings),
            settled_runs=frozenset(runs.loc[night < start, "run"]),
            later_runs=frozenset(runs.loc[night >= judged, "run"]),
            commit_of_run=dict(zip(runs["run"], runs["commit"], strict=True)),
            line=line.key,
            project=line.project,
            branch=line.branch,
            device=line.device,
        )
        first = stop
