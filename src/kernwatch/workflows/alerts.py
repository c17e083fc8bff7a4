"""Listing alerts, showing one, and recording a decision about it."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from kernwatch.alerts.current import current_alerts
from kernwatch.alerts.listing import (
    alert_kernels,
    get_alert,
    list_alerts,
    set_triage,
    triage_history,
)
from kernwatch.errors import InputError
from kernwatch.history.branches import Fork
from kernwatch.history.runs import Scope, in_scope, list_runs
from kernwatch.model.alert import TRIAGE_STATES, Alert, Triage
from kernwatch.model.selection import Selection
from kernwatch.report.links import follow_ups
from kernwatch.report.records import alert_records
from kernwatch.store.database import Store
from kernwatch.workflows.context import Context


@dataclass(frozen=True)
class ListAlerts:
    scope: Scope = field(default_factory=Scope)
    selection: Selection = field(default_factory=Selection)
    include_closed: bool = False


@dataclass(frozen=True)
class Inbox:
    """Alerts without their kernels, and what shows whether an empty list is good news."""

    alerts: list[Alert]
    run_count: int
    newest_run: datetime | None
    # Those that have open alerts which the scope leaves out.
    other_branches: list[str]
    # Whether the branch inherits nothing, for lack of evidence.
    unknown_fork: bool


@dataclass(frozen=True)
class AlertDetail:
    alert: Alert
    # As in the JSON of `kernwatch alerts`.
    record: dict[str, Any]
    decisions: list[Triage]
    # Commands, each under its purpose.
    follow_ups: dict[str, str]


def alerts(request: ListAlerts, context: Context) -> list[dict[str, Any]]:
    """The JSON of `kernwatch alerts`."""
    store, _, found = _list(request, context)
    return alert_records(store, found, settings=context.settings)


def inbox(request: ListAlerts, context: Context) -> Inbox:
    store, scope, found = _list(request, context)
    history = current_alerts(store, settings=context.settings).history
    runs, own = history.in_scope(scope), in_scope(history.runs, scope)
    places = set(zip(own["project"], own["branch"], strict=True)) if scope.branch else set()
    forks = (history.projects[project].fork(branch) for project, branch in places)
    listed = partial(
        list_alerts, store, scope, settings=context.settings, include_closed=request.include_closed
    )
    shown, every = ({a.branch for a in listed(every_branch=wide)} for wide in (False, True))
    newest = None if own.empty else own["date"].max()
    return Inbox(found, len(runs), newest, sorted(every - shown), Fork(None, None) in forks)


def alert_detail(alert_id: str, context: Context) -> AlertDetail:
    store, settings = _open(context), context.settings
    alert = get_alert(store, alert_id, settings=settings)
    (record,) = alert_records(store, [alert], settings=settings)
    decisions = triage_history(store, alert, settings=settings)
    kernels, runs = alert_kernels(store, [alert], settings=settings), list_runs(store, Scope())
    return AlertDetail(alert, record, decisions, follow_ups(alert, kernels, runs))


def triage(
    alert_id: str, state: str | None, context: Context, *, note: str = "", link: str = ""
) -> tuple[Alert, list[Triage]]:
    """The alert and every decision about it, the oldest first. With no `state`, it adds none."""
    if state is None and (note or link):
        raise InputError(f"A note or link goes with a state: {', '.join(TRIAGE_STATES)}.")
    store, settings = context.open_store(for_reading=True), context.settings
    if state is None:
        alert = get_alert(store, alert_id, settings=settings)
    else:
        alert = set_triage(store, alert_id, state, note, link, settings=settings)
    return alert, triage_history(store, alert, settings=settings)


def _open(context: Context) -> Store:
    store = context.open_store(for_reading=True)
    store.require_history()
    return store


def _list(request: ListAlerts, context: Context) -> tuple[Store, Scope, list[Alert]]:
    store, settings = _open(context), context.settings
    scope = request.scope.with_default_project(settings.project)
    found = list_alerts(
        store, scope, request.selection, settings=settings, include_closed=request.include_closed
    )
    return store, scope, found
