"""Keeps the stored alerts in step with the stored results."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from os import W_OK, access
from pathlib import Path

import pandas as pd

from kernwatch.alerts.finding import Window
from kernwatch.alerts.ledger import Ledger, revise
from kernwatch.analysis.differences import with_own_tools
from kernwatch.errors import JobError
from kernwatch.history.results import load_grid
from kernwatch.history.runs import Line, Scope, list_lines, list_runs
from kernwatch.model.alert import AlertSettings
from kernwatch.model.kernel import digest
from kernwatch.settings import Settings
from kernwatch.store import alerts as stored
from kernwatch.store.alerts import Cover
from kernwatch.store.database import Store
from kernwatch.store.events import read_hidden_runs

# Raise this when the rules change, so that stored alerts are worked out again.
RULES = 3
REVISED_NIGHTS = 60
"""New results may revise the alerts of this many nights before them."""
CONTEXT_NIGHTS = 40
"""The nights before those, read only to know levels and noise."""
STRETCH_RESULTS = 1_800_000
"""About how many new results are worked through at a time."""

_KEPT_STORES = 4
_kept: dict[Path, tuple[object, Ledger]] = {}
_one_at_a_time = threading.Lock()


def update_alerts(store: Store, *, settings: Settings) -> None:
    """Call it after storing results, so that the next reader need not wait for the work."""
    current_alerts(store, settings=settings)


def current_alerts(store: Store, *, settings: Settings) -> Ledger:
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


def _update(store: Store, settings: AlertSettings) -> Ledger:
    with store.read() as connection:
        covered, ledger = stored.read_covers(connection), Ledger(*stored.read_alerts(connection))
        hidden = read_hidden_runs(connection)
    rules = digest(RULES, settings.min_change, settings.mute, settings.own_tools)
    revised, covers = {}, {}
    for line in list_lines(store, list_runs(store, Scope())):
        marks = line.runs[["run_key", "kernels", "commit"]].itertuples(index=False)
        cover = Cover(rules, [f"{key}:{count}:{commit}" for key, count, commit in marks])
        if covered.get(line.key) != cover:
            first = _first_difference(covered.get(line.key), cover)
            own = ledger.only({alert.id for alert in ledger.alerts if alert.line == line.key})
            replacements = _replacements(line, hidden)
            for window in _windows(store, line, first, settings):
                own = revise(own, window, settings, replacements)
                del window  # Before the next is loaded.
            revised[line.key], covers[line.key] = own, cover
    if not revised:
        return ledger
    if access(store.path, W_OK):
        # A store that cannot be written still gets its answer; only the work is not saved.
        with suppress(JobError), store.write() as connection:
            if stored.read_covers(connection) == covered:
                for key, own in revised.items():
                    stored.write_line(connection, key, own.alerts, own.kernels, covers[key])
    untouched = ledger.only({alert.id for alert in ledger.alerts if alert.line not in revised})
    return Ledger.joined([untouched, *revised.values()])


def _first_difference(old: Cover | None, new: Cover) -> int:
    if old is None or old.rules != new.rules:
        return 0
    same = [a == b for a, b in zip(old.runs, new.runs, strict=False)]
    return min([*same, False].index(False), len(new.runs) - 1)


def _replacements(line: Line, hidden: pd.DataFrame) -> dict[str, str]:
    """For each hidden run, the line's first from its night on; else the empty name."""
    runs, names = line.runs, {}
    for run, position, date in hidden[["run", "position", "date"]].itertuples(index=False):
        same_commit = (runs["position"] == position) & (runs["date"] >= date.floor("D"))
        names[run] = next(iter(runs.loc[same_commit | (runs["position"] > position), "run"]), "")
    return names


def _windows(store: Store, line: Line, first_new: int, settings: AlertSettings) -> Iterator[Window]:
    """One, unless years are new, as after an import: those go in stretches, which bounds memory."""
    runs: pd.DataFrame = line.runs
    night = runs.groupby(["position", runs["date"].dt.floor("D")]).ngroup()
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
