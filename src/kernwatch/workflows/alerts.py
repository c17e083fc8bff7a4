"""Listing alerts, showing one, and recording a decision about it."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from typing import Any

from kernwatch import git
from kernwatch.alerts.current import current_alerts
from kernwatch.alerts.listing import (
    alert_kernels,
    assign,
    full_history,
    get_alert,
    list_alerts,
    set_triage,
    triage_history,
)
from kernwatch.alerts.people import People, parse_name
from kernwatch.errors import InputError
from kernwatch.history.as_of import as_of_alerts
from kernwatch.history.branches import Fork
from kernwatch.history.runs import Scope, in_scope, list_runs
from kernwatch.model.alert import TRIAGE_STATES, Alert, Assignment, Triage
from kernwatch.model.owners import NOBODY
from kernwatch.model.selection import Selection
from kernwatch.report.alert_records import alert_records
from kernwatch.report.links import follow_ups
from kernwatch.report.markdown import alert_markdown
from kernwatch.store.database import Store
from kernwatch.workflows.check_patterns import owner_warnings
from kernwatch.workflows.context import Context


@dataclass(frozen=True)
class ListAlerts:
    scope: Scope = field(default_factory=Scope)
    selection: Selection = field(default_factory=Selection)
    include_closed: bool = False
    people: People = field(default_factory=People)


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
    history: list[Triage | Assignment]
    # Commands, each under its purpose.
    follow_ups: dict[str, str]
    markdown: str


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
    history = full_history(store, alert, settings=settings)
    kernels, runs = alert_kernels(store, [alert], settings=settings), list_runs(store, Scope())
    markdown = alert_markdown(
        alert, kernels, as_of_alerts(store, [alert], settings), settings=settings
    )
    return AlertDetail(alert, record, history, follow_ups(alert, kernels, runs), markdown)


def triage(
    alert_id: str,
    state: str | None,
    context: Context,
    *,
    note: str = "",
    link: str = "",
    by: str | None = None,
    assignee: str | None = None,
) -> tuple[Alert, list[Triage]]:
    """The alert and every decision about it, the oldest first. With no `state`, it adds none.

    `by` is the local user unless it is given. An empty `assignee` is nobody, and None no change.
    """
    if state is None and (link or (note and assignee is None)):
        raise InputError(f"A note or link goes with a state: {', '.join(TRIAGE_STATES)}.")
    if state is None and assignee is None and by:
        raise InputError("Nothing is decided, so there is no one to record. Give a state too.")
    by, assignee = parse_name(by or "") or git.user_name(), assignee and parse_name(assignee)
    store, settings = context.open_store(for_reading=True), context.settings
    if state is None:
        alert = get_alert(store, alert_id, settings=settings)
    else:
        alert = set_triage(store, alert_id, state, note, link, settings=settings, by=by)
        if alert.state == "accepted" and alert.recovered_at:
            context.say(
                f"Warning: {alert.id} had already recovered. It now counts as accepted, not as "
                f"fixed; `kernwatch triage {alert.id} fixed` changes that."
            )
    if assignee is not None:
        name = "" if assignee.casefold() == NOBODY else assignee
        alert = assign(store, alert.id, name, "" if state else note, settings=settings, by=by)
    return alert, triage_history(store, alert, settings=settings)


def history_of(alert: Alert, context: Context) -> list[Triage | Assignment]:
    return full_history(context.open_store(for_reading=True), alert, settings=context.settings)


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
    chosen = request.people.choose(found, settings.owners, include_closed=request.include_closed)
    for warning in owner_warnings(store, settings) if request.people.owner else ():
        context.say(warning)
    return store, scope, chosen
