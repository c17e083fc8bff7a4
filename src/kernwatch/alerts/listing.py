"""Listing alerts, finding one by its id, and recording a decision about it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from heapq import merge
from typing import Any
from urllib.parse import urlsplit

import pandas as pd

from kernwatch.alerts import ids, notices
from kernwatch.alerts.closed import closed_alert, closed_kernels
from kernwatch.alerts.current import CurrentAlerts, LineAlerts, current_alerts
from kernwatch.alerts.entries import Entry
from kernwatch.alerts.metric_changes import with_values
from kernwatch.alerts.people import facts_about, with_people
from kernwatch.alerts.stale import filled_gap, stale_alerts
from kernwatch.alerts.suspects import with_suspects
from kernwatch.alerts.update import update_alerts
from kernwatch.alerts.wording import UNCONFIRMED, title_with_cause
from kernwatch.errors import InputError, JobError, NotFoundError, unknown
from kernwatch.history.branches import Line
from kernwatch.history.results import require_known_names, select_rows, with_records
from kernwatch.history.runs import Scope, in_scope, main_branches
from kernwatch.history.series import Series, problem_series
from kernwatch.model.alert import (
    ACTIVE_STATES,
    SHOWN_KINDS,
    TRIAGE_STATES,
    Alert,
    Anchor,
    Assignment,
    Triage,
    shown_kind,
)
from kernwatch.model.run import now
from kernwatch.model.selection import Selection
from kernwatch.settings import Settings
from kernwatch.store import anchors, events
from kernwatch.store.database import Store
from kernwatch.store.queries import known_metrics

MAX_NOTE = 10_000
MAX_LINK = 2_000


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
    """Open and acknowledged alerts first, by kind, by cost to a workload, and by time lost.

    Unless `scope` names a branch, these are the alerts of each project's main branch.
    """
    current = current_alerts(store, settings=settings)
    places = places_in(current, scope, every_branch=every_branch)
    if selection := selection if selection != Selection() else None:
        with store.read() as connection:
            require_known_names(connection, selection)
    stale = _stale(current, today or store.clock)
    alerts = [a for a in stale if (a.project, a.branch, a.device) in places]
    # Of several branches, the one that an alert came from shows it.
    listed: set[str] = set()
    for line in current.lines.values():
        if (line.project, line.branch, line.device) in places:
            own = current.of(line)
            entries = [e for e in own.listed if include_closed or e.alert.state in ACTIVE_STATES]
            entries = [
                e for e in entries if listed.isdisjoint(dict(own.origins.get(e, ())).values())
            ]
            listed.update(entry.alert.id for entry in entries)
            if selection:
                chosen = own.findings.series.index.isin(
                    select_rows(own.findings.series, selection).index
                )
                entries = [entry for entry in entries if chosen[entry.rows["series"]].any()]
            alerts += [_shown(own, entry) for entry in entries]
    alerts = sorted((a for a in alerts if include_closed or a.state in ACTIVE_STATES), key=_rank)
    return with_suspects(store, current, with_people(current, alerts, settings.owners))


def places_in(
    current: CurrentAlerts, scope: Scope, *, every_branch: bool = False
) -> set[tuple[str, ...]]:
    """Each project, branch and device."""
    runs = in_scope(current.history.runs, scope)
    if not (scope.branch or every_branch):
        runs = main_branches(runs)
    return set(runs[["project", "branch", "device"]].drop_duplicates().itertuples(index=False))


def get_alert(store: Store, alert_id: str, *, settings: Settings) -> Alert:
    """By any id that it has had, or a unique start of one."""
    current = current_alerts(store, settings=settings)
    found = with_people(current, [_find(current, alert_id, store.clock)], settings.owners)
    return with_suspects(store, current, found)[0]


def _find(current: CurrentAlerts, alert_id: str, today: datetime | None) -> Alert:
    wanted = alert_id.strip().lower()
    if wanted in current.facts.by_id:
        return _by_id(current, wanted)
    stale = {alert.id: alert for alert in _stale(current, today)}
    names = {*stale, *current.leads, *current.facts.by_id}
    fitting = (name for name in sorted(names) if wanted and name.startswith(wanted))
    matches = {(a := stale.get(name) or _by_id(current, name)).id: a for name in fitting}
    if len(matches) > 1:
        listing = ", ".join(sorted(matches)[:12])
        raise InputError(f"{alert_id} fits several alerts: {listing}. Give more of the id.")
    if matches:
        return matches.popitem()[1]
    if re.fullmatch(f"[0-9a-f]{{{ids.LENGTH}}}", wanted):
        if gap := filled_gap(current.history.runs, wanted):
            return gap
        if found := current.guess([wanted]):
            return _shown(*found[wanted])
    raise unknown("alert", alert_id, names, error=NotFoundError)


def _by_id(current: CurrentAlerts, name: str) -> Alert:
    found = current.find(name)
    return _shown(*found) if found else closed_alert(current, current.facts.by_id[name])


def _shown(own: LineAlerts, entry: Entry) -> Alert:
    alert = entry.alert
    if origins := own.origins.get(entry):
        branch, name = origins[-1]
        alert = entry.with_evidence(notices.inherited(branch, name)).alert
    alert = replace(alert, workloads=own.workloads.costs(entry))
    if alert.state == "recovered" or alert.recovered_at:
        return alert
    evidence = alert.evidence + [UNCONFIRMED] * (not alert.confirmed)
    return replace(alert, title=title_with_cause(alert.title, alert.cause), evidence=evidence)


def _stale(current: CurrentAlerts, today: datetime | None) -> list[Alert]:
    moment = (today or datetime.now(UTC)).astimezone(UTC).replace(tzinfo=None)
    runs, decisions = current.history.runs, current.facts.decisions
    return list(stale_alerts(runs, moment, current.settings, decisions))


def alert_kernels(store: Store, alerts: list[Alert], *, settings: Settings) -> pd.DataFrame:
    """The kernels of these alerts: of each, the worst that has not recovered comes first.

    The columns are `alert` (its id), `recovered`, problem, record, op, dtype, tags, and the keys of
    a comparison's rows in JSON.
    `base_us` and `head_us` are the levels on the two sides; of another `metric`, `base_value` and
    `head_value` are.
    """
    current, by_line, closed = current_alerts(store, settings=settings), defaultdict(list), []
    for alert in (alert for alert in alerts if alert.kind != "stale"):
        if found := current.find(alert.id, alert.line):
            by_line[found[0]].append(found[1])
        else:
            closed.append(closed_kernels(current, alert))
    tables = [*(own.kernels(entries) for own, entries in by_line.items()), *closed]
    rows = pd.concat(tables or [closed_kernels(current, Alert())], ignore_index=True)
    with store.read() as connection:
        rows = with_records(connection, rows).dropna(subset="record")
        rows = with_values(rows, known_metrics(connection))
    records = rows["record"].tolist()
    return rows.assign(op=[own.op for own in records], dtype=[own.dtype for own in records])


def kernel_history(
    store: Store, scope: Scope, problem: str, *, settings: Settings, around: Sequence[str] = ()
) -> list[Series]:
    """A problem's series, with the steps of their alerts, closed ones too."""
    current = current_alerts(store, settings=settings)

    def alerts_on(line: Line) -> tuple[list[Alert], pd.DataFrame]:
        own = current.of(current.lines[line.key]) if line.key in current.lines else None
        if own is None:
            return [], closed_kernels(current, Alert())
        of_times = [entry for entry in own.listed if not entry.is_of_metric]
        return [entry.alert for entry in of_times], own.kernels(of_times, problem)

    return problem_series(
        store, current.history, scope, problem, alerts_on, settings.alerts, around
    )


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
    by: str = "",
) -> Alert:
    """Adds a decision to the alert's history. The state `open` takes an earlier one back."""
    state = state.strip().lower().replace("-", "_").replace(" ", "_")
    if state not in TRIAGE_STATES:
        raise unknown("state", state, TRIAGE_STATES)
    note = _checked_note(note)
    if link := link.strip():
        _require_web_address(link)
    alert = get_alert(store, alert_id, settings=settings)
    if state in ACTIVE_STATES and not _is_there(store, alert, settings):
        raise InputError(
            f"The alert {alert.id} cannot be {state}, because it has recovered: the results no "
            "longer show it. If that changes, an alert opens by itself."
        )
    return add_decision(store, alert, state, note, link, settings=settings, by=by)


def assign(
    store: Store, alert_id: str, assignee: str, note: str, *, settings: Settings, by: str
) -> Alert:
    """An empty `assignee` is nobody."""
    note, alert = _checked_note(note), get_alert(store, alert_id, settings=settings)
    if assignee == alert.assignee and not note:
        return alert
    anchor = anchor_now(store, alert, settings=settings)
    events.add_fact(store, Assignment(alert.id, anchor.time, assignee, note, by), anchor)
    return get_alert(store, alert.id, settings=settings)


def _checked_note(note: str) -> str:
    if len(note) > MAX_NOTE:
        raise InputError(f"A note holds {MAX_NOTE:,} characters. Shorten it, and link to the rest.")
    return note.encode(errors="replace").decode()


def _is_there(store: Store, alert: Alert, settings: Settings) -> bool:
    """Whether the results show it, whatever was decided."""
    current = current_alerts(store, settings=settings)
    if alert.kind == "stale":
        return alert.recovered_at is None
    found = current.find(alert.id, alert.line)
    return found is not None and not found[1].has_passed


def add_decision(
    store: Store, alert: Alert, state: str, note: str, link: str, *, settings: Settings, by: str
) -> Alert:
    anchor = anchor_now(store, alert, settings=settings)
    decision = Triage(alert.id, anchor.time, state, _checked_note(note), link, by)
    events.add_triage(store, [decision], [anchor])
    with suppress(JobError):  # The decision is stored, and the next writer records new ids.
        update_alerts(store, settings=settings)
    return get_alert(store, alert.id, settings=settings)


def anchor_now(store: Store, alert: Alert, *, settings: Settings) -> Anchor:
    """What someone who is shown the alert now has seen."""
    current = current_alerts(store, settings=settings)
    if alert.kind != "stale" and (found := current.find(alert.id, alert.line)):
        return replace(found[0].anchor(found[1], now()), alert=alert.id)
    without_kernels = Anchor(alert.id, "", alert, alert.run, anchors.pack([]))
    return replace(current.facts.by_id.get(alert.id, without_kernels), time=now())


def all_decisions(store: Store) -> list[Triage]:
    """The oldest first."""
    with store.read() as connection:
        return events.read_triage(connection)


def triage_history(store: Store, alert: Alert, *, settings: Settings) -> list[Triage]:
    """With the decisions that were made under another id, or on the branch that it came from."""
    current = current_alerts(store, settings=settings)
    if alert.kind != "stale" and (found := current.find(alert.id, alert.line)):
        return found[0].history(found[1], current.facts.decisions)
    return [decision for decision in current.facts.decisions if decision.alert == alert.id]


def full_history(store: Store, alert: Alert, *, settings: Settings) -> list[Triage | Assignment]:
    """Its decisions and assignments, the oldest first."""
    current = current_alerts(store, settings=settings)
    decisions: Sequence[Triage | Assignment] = triage_history(store, alert, settings=settings)
    assignments = facts_about(current, alert, current.facts.assignments)
    return list(merge(decisions, assignments, key=lambda one: datetime.fromisoformat(one.time)))


def triage_records(store: Store) -> list[dict[str, Any]]:
    """Every decision as alert, time, state, note, link and by: for exports."""
    return [asdict(decision) for decision in all_decisions(store)]


def _rank(alert: Alert) -> tuple[bool, int, float, float, int, str]:
    closed, kind = alert.state not in ACTIVE_STATES, shown_kind(alert)
    weight = max((change.weight for change in alert.workloads), default=0)
    count = alert.kernel_count - alert.recovered_count * (kind == "broken_build")
    return closed, SHOWN_KINDS.index(kind), -weight, -abs(alert.time_lost_us), -count, alert.id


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
