"""Alerts, always up to date with everything stored, and their triage."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pandas as pd

from kernwatch.alerts.inheriting import DISMISSED
from kernwatch.alerts.stale import filled_gap, stale_alerts
from kernwatch.alerts.update import current_alerts
from kernwatch.alerts.wording import UNCONFIRMED, outcome, title_with_cause
from kernwatch.analysis.cause import suspects_of
from kernwatch.analysis.differences import with_own_tools
from kernwatch.analysis.grid import SERIES
from kernwatch.analysis.pairs import Pairs
from kernwatch.errors import InputError, NotFoundError, unknown
from kernwatch.history.branches import load_history
from kernwatch.history.results import load_sides, require_known_names, select_rows, with_records
from kernwatch.history.runs import Scope, in_scope, list_runs, main_branches
from kernwatch.history.series import Series, problem_series
from kernwatch.model.alert import (
    ACTIVE_STATES,
    KINDS,
    TRIAGE_STATES,
    Alert,
    Confirmation,
    Triage,
)
from kernwatch.model.run import now
from kernwatch.model.selection import Selection
from kernwatch.settings import Settings
from kernwatch.store import events
from kernwatch.store.database import Store

MAX_NOTE = 10_000
MAX_LINK = 2_000
# The decisions that hold on a branch too. A fix on its parent is none on the branch.
_PASSED_ON = (*ACTIVE_STATES, *DISMISSED)


def list_alerts(
    store: Store,
    scope: Scope,
    selection: Selection | None = None,
    *,
    settings: Settings,
    include_closed: bool = False,
    every_branch: bool = False,
    today: datetime | None = None,
) -> list[Alert]:
    """Open and acknowledged alerts first, by kind and then by time lost.

    Unless `scope` names a branch, these are the alerts of each project's main branch.
    """
    all_runs = list_runs(store, Scope())
    runs = in_scope(all_runs, scope)
    if not (scope.branch or every_branch):
        runs = main_branches(runs)
    places = set(runs[["project", "branch", "device"]].itertuples(index=False, name=None))
    every, hidden = _with_states(store, all_runs, settings, today)
    alerts = [
        alert
        for alert in every.values()
        if (alert.project, alert.branch, alert.device) in places
        and (include_closed or alert.state in ACTIVE_STATES)
        and not alert.merged_into
        and alert.id not in hidden
        and (alert.undoes not in every or every[alert.undoes].state == "accepted")
    ]
    # Of several branches, the one that an alert came from shows it.
    origins, listed = current_alerts(store, settings=settings).origins, {a.id for a in alerts}
    alerts = [alert for alert in alerts if listed.isdisjoint(origins.get(alert.id, ()))]
    if selection and selection != Selection():
        with store.read() as connection:
            require_known_names(connection, selection)
        kernels = current_alerts(store, settings=settings).kernels
        selected = set(select_rows(kernels, selection)["alert"])
        alerts = [alert for alert in alerts if alert.id in selected or alert.kind == "stale"]
    return sorted(alerts, key=_rank)


def get_alert(store: Store, alert_id: str, *, settings: Settings) -> Alert:
    """By its id or a unique start of it. A merged alert's id gives the alert that it joined."""
    runs, wanted = list_runs(store, Scope()), alert_id.strip().lower()
    every, _ = _with_states(store, runs, settings)
    matches = [name for name in every if wanted and name.startswith(wanted)]
    if len(matches) > 1:
        listing = ", ".join(sorted(matches)[:12])
        raise InputError(f"{alert_id} fits several alerts: {listing}. Give more of the id.")
    if not matches:
        if gap := filled_gap(runs, alert_id):
            return gap
        raise unknown("alert", alert_id, every, error=NotFoundError)
    alert = every[matches[0]]
    while alert.merged_into:
        alert = every[alert.merged_into]
    return alert


def alert_kernels(store: Store, alerts: list[Alert], *, settings: Settings) -> pd.DataFrame:
    """The kernels of these alerts, the most time lost first.

    The columns are `alert` (its id), `recovered`, problem, record, op, dtype, tags, and the keys of
    a comparison's rows in JSON.
    `base_us` and `head_us` are the levels on the two sides.
    """
    rows = current_alerts(store, settings=settings).kernels
    causes = {alert.id: alert.cause for alert in alerts}
    rows = rows[rows["alert"].isin(causes)].reset_index(drop=True)
    with store.read() as connection:
        return with_records(connection, rows.assign(cause=rows["alert"].map(causes)))


def kernel_history(store: Store, scope: Scope, problem: str, *, settings: Settings) -> list[Series]:
    """A problem's series, with the steps of their alerts, closed ones too."""
    alerts = list_alerts(store, scope, settings=settings, include_closed=True)
    kernels = current_alerts(store, settings=settings).kernels
    return problem_series(store, scope, problem, alerts, kernels, settings.alerts)


def selected_kernels(
    store: Store, alert: Alert, selection: Selection, *, settings: Settings
) -> pd.DataFrame:
    """At least one."""
    with store.read() as connection:
        require_known_names(connection, selection)
    rows = select_rows(alert_kernels(store, [alert], settings=settings), selection)
    if rows.empty:
        where = " in this selection" * (selection != Selection())
        raise InputError(f"The alert {alert.id} has no kernel{where}.")
    return rows


def set_triage(
    store: Store,
    alert_id: str,
    state: str,
    note: str = "",
    link: str = "",
    *,
    settings: Settings,
) -> Alert:
    """Adds a decision to the alert's history. The state `open` takes an earlier one back."""
    state = state.strip().lower().replace("-", "_").replace(" ", "_")
    if state not in TRIAGE_STATES:
        raise unknown("state", state, TRIAGE_STATES)
    if len(note) > MAX_NOTE:
        raise InputError(f"A note holds {MAX_NOTE:,} characters. Shorten it, and link to the rest.")
    if link := link.strip():
        _require_web_address(link)
    alert = get_alert(store, alert_id, settings=settings)
    note = note.encode(errors="replace").decode()
    events.add_triage(store, [Triage(alert.id, now(), state, note, link)])
    return get_alert(store, alert.id, settings=settings)


def all_decisions(store: Store) -> list[Triage]:
    """The oldest first."""
    with store.read() as connection:
        return events.read_triage(connection)


def triage_history(store: Store, alert: Alert, *, settings: Settings) -> list[Triage]:
    """With the decisions about the alerts that it came from, or that were merged into it."""
    known = current_alerts(store, settings=settings)
    merged = (a.id for a in known.alerts if a.merged_into == alert.id)
    names, origins = {alert.id, alert.split_from, *merged}, known.origins.get(alert.id, ())
    return [
        decision
        for decision in all_decisions(store)
        if decision.alert in names or (decision.alert in origins and decision.state in _PASSED_ON)
    ]


def triage_records(store: Store) -> list[dict[str, Any]]:
    """Every decision as alert, time, state, note and link: for exports."""
    return [asdict(decision) for decision in all_decisions(store)]


def _with_states(
    store: Store, runs: pd.DataFrame, settings: Settings, today: datetime | None = None
) -> tuple[dict[str, Alert], set[str]]:
    """Every alert by its id, with confirmations and triage applied; and the displaced ones."""
    ledger, tries = current_alerts(store, settings=settings), defaultdict(list)
    with store.read() as connection:
        hidden_runs = events.read_hidden_names(connection)
        decided = {decision.alert: decision.state for decision in events.read_triage(connection)}
        for confirmation in events.read_confirmations(connection):
            tries[confirmation.alert].append(confirmation)
    hidden, by_id = ledger.displaced, {alert.id: alert for alert in ledger.alerts}
    newest = runs.groupby(["project", "branch", "device"])["run_key"].max().to_dict()
    found = []
    for stored in ledger.alerts:
        if stored.id in hidden:
            why = (
                "has moved"
                if hidden_runs.isdisjoint((stored.run, stored.base_run))
                else "is hidden"
            )
            evidence = [f"Closed: one of its runs {why}.", *stored.evidence]
            found.append(
                replace(stored, state="recovered", blames_commits=False, evidence=evidence)
            )
            continue
        last_run_key = newest.get((stored.project, stored.branch, stored.device), 0)
        origins = [by_id[name] for name in ledger.origins.get(stored.id, ())]
        own_tries = [one for source in (*origins[::-1], stored) for one in tries[source.id]]
        alert = _with_confirmations(stored, own_tries, last_run_key)
        if origins:
            source = origins[-1]
            fact = f"Inherited from {source.branch}, where it is the alert {source.id}."
            undoes = alert.undoes or source.undoes
            alert = replace(alert, evidence=[*alert.evidence, fact], undoes=undoes)
        if alert.cause == "code" != stored.cause and not alert.blames_commits:
            worst = ledger.only({alert.id}).kernels.iloc[0]
            alert = replace(alert, blames_commits=_only_commits(store, alert, worst, settings))
        if alert.state == "open":
            evidence = alert.evidence + [UNCONFIRMED] * (not alert.confirmed)
            alert = replace(
                alert, title=title_with_cause(alert.title, alert.cause), evidence=evidence
            )
        found.append(alert)
    moment = (today or datetime.now(UTC)).astimezone(UTC).replace(tzinfo=None)

    def decision_of(alert: Alert) -> str | None:
        return decided.get(alert.id) or decided.get(alert.split_from or "")

    alerts = {}
    for alert in (*found, *stale_alerts(runs, moment, settings.alerts)):
        inherited = (decision_of(by_id[name]) for name in ledger.origins.get(alert.id, ()))
        passed_on = (state for state in inherited if state in _PASSED_ON)
        state = decision_of(alert) or next(passed_on, None) or "open"
        closed_itself = alert.state == "recovered" and state in ACTIVE_STATES
        alerts[alert.id] = alert if closed_itself else replace(alert, state=state)
    return alerts, hidden


def _with_confirmations(alert: Alert, tries: Sequence[Confirmation], last_run_key: int) -> Alert:
    """The newest try that found a cause counts. `last_run_key` is of the alert's branch."""
    # Clearing two binaries says nothing of another two, should the alert's range have moved.
    tries = [one for one in tries if one.cause == "code" or one.run == alert.run]
    if not tries:
        return alert
    found = next((one for one in reversed(tries) if one.cause != "unknown"), tries[-1])
    again = [f"Run again at {found.time[:16].replace('T', ' ')} UTC: {outcome(found.cause)}."]
    again += found.evidence
    if found.cause == "unknown":
        return replace(alert, evidence=[*alert.evidence, *again])
    lasts = alert.state == "open" and alert.confirmed and last_run_key > found.last_run_key
    if found.cause == "noise" and lasts:
        return replace(alert, evidence=[*alert.evidence, *again, "Later runs show the move again."])
    moved = "regression" if (alert.ratio or 1) > 1 else "improvement"
    return replace(
        alert,
        kind="machine" if found.cause == "machine" else moved,
        state="recovered" if found.cause == "noise" else alert.state,
        confirmed=found.cause != "noise",
        cause=found.cause,
        evidence=[*again, *alert.evidence],
        blames_commits=found.cause == "code" and alert.blames_commits,
    )


def _only_commits(store: Store, alert: Alert, kernel: pd.Series, settings: Settings) -> bool:
    """Whether nothing but the project's commits can have changed the code.

    An alert keeps its differences only as words, so they are read again for its worst kernel.
    """
    if alert.base_commit == alert.commit or not alert.changed:
        return alert.base_commit != alert.commit
    project = load_history(store).projects[alert.project]
    lines = project.lines(alert.branch)
    line = next((own.runs for own in lines if own.key == alert.line), project.runs[:0])
    sides = (line[line["commit"] == commit] for commit in (alert.base_commit, alert.commit))
    with store.read() as connection:
        grid = load_sides(connection, *sides, problem=kernel["problem"])
    grid = with_own_tools(grid, settings.alerts)
    rows = np.flatnonzero((grid.kernels[SERIES] == kernel[SERIES]).all(axis=1))
    differences = Pairs.between(grid, 0, 1).differences(rows) if len(rows) else []
    return len(differences) >= len(alert.changed) and not suspects_of(differences, "code")


def _rank(alert: Alert) -> tuple[bool, int, float, int, str]:
    closed = alert.state not in ACTIVE_STATES
    return closed, KINDS.index(alert.kind), -abs(alert.time_lost_us), -alert.kernel_count, alert.id


def _require_web_address(link: str) -> None:
    try:
        parts = urlsplit(link)
        is_web = parts.scheme in ("http", "https") and bool(parts.netloc)
    except ValueError:
        is_web = False
    if not is_web or len(link) > MAX_LINK or " " in link or not link.isprintable():
        raise InputError(
            f"{link[:80]!r} is not a link. Give an http or https address of at most "
            f"{MAX_LINK:,} characters, or put the text in the note."
        )
