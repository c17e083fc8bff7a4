"""The report on a period."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial

from kernwatch.alerts.current import current_alerts
from kernwatch.alerts.listing import (
    list_alerts,
)
from kernwatch.alerts.people import People
from kernwatch.alerts.period import alerts_of_period, needs_attention, opening_time
from kernwatch.errors import InputError
from kernwatch.history.as_of import as_of_alerts
from kernwatch.history.nights import device_nights
from kernwatch.history.runs import Scope, in_scope, main_branches, tracked
from kernwatch.model.alert import ACTIVE_STATES
from kernwatch.model.run import parse_date
from kernwatch.model.selection import Selection
from kernwatch.report.period import PeriodReport
from kernwatch.workflows.check_patterns import owner_warnings
from kernwatch.workflows.compare import compare_commits
from kernwatch.workflows.context import Context

WEEK = "7d"
_UNITS = {"h": "hours", "d": "days", "w": "weeks"}
_EARLIEST = datetime(1970, 1, 1)


@dataclass(frozen=True)
class ReportRequest:
    # A length such as 7d, which counts back from `until`, or a date.
    since: str = WEEK
    # A date, by default now. A bare day is the period's last.
    until: str | None = None
    scope: Scope = field(default_factory=Scope)
    selection: Selection = field(default_factory=Selection)
    # Only the alerts and the kernels of these owners.
    owner: tuple[str, ...] = ()


def report(request: ReportRequest, context: Context) -> PeriodReport:
    since, until = _period(request)
    store, settings = context.open_store(for_reading=True), context.settings
    store.require_history()
    scope, selection = request.scope.with_default_project(settings.project), request.selection
    people = People(request.owner)
    only = people.kernel_filter(settings.owners)
    alerts = list_alerts(store, scope, selection, settings=settings, include_closed=True)
    current = current_alerts(store, settings=settings)
    history = current.history
    runs = history.in_scope(scope)
    runs = history.reachable(tracked(runs) if scope.branch else main_branches(runs))
    # To accept that a device is overdue is to retire it.
    retired = {
        (alert.project, alert.device)
        for alert in alerts
        if (alert.kind, alert.state, alert.recovered_at) == ("stale", "accepted", None)
    }
    inherited = set(runs["run"]) - set(in_scope(history.runs, scope)["run"])
    compare = partial(compare_commits, store, settings=settings, only=only)
    devices = [
        (own, own.sides and compare(own.scope, selection, *own.sides))
        for own in device_nights(runs, since, until, inherited)
        if own.run_count or (own.scope.project, own.scope.device) not in retired
    ]
    for warning in owner_warnings(store, settings) if only else ():
        context.say(warning)
    improvements = sum(
        own.state in ACTIVE_STATES and opening_time(current, own) < until
        for own in people.choose(alerts, settings.owners)
        if own.kind == "improvement"
    )
    alerts = people.choose(alerts, settings.owners, include_closed=True)
    groups = alerts_of_period(store, alerts, since, until, people, settings=settings)
    shown = [own.alert for group in groups.values() for own in group]
    # To the day for a past period, so that asking twice gives one link.
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    time = max(until.replace(tzinfo=UTC), today)
    return PeriodReport(
        since,
        until,
        groups,
        sum(needs_attention(own.alert) for own in [*groups["opened"], *groups["ageing"]]),
        improvements,
        devices,
        [own for own in settings.alerts.mute if not own.until or own.until >= since.date()],
        has_owners=bool(settings.owners),
        filters={**vars(request.scope), **selection.parameters(), "owner": request.owner},
        as_of=as_of_alerts(store, shown, settings, time),
    )


def _period(request: ReportRequest) -> tuple[datetime, datetime]:
    # To the second, as links and the JSON have it, and after whatever was just decided.
    until = datetime.now(UTC).replace(tzinfo=None, microsecond=0) + timedelta(seconds=1)
    if request.until:
        is_day = bool(re.fullmatch(r"[\d-]+", request.until.strip()))
        until = min(min(_date(request.until), until) + timedelta(is_day), until)
    if length := re.fullmatch(r"(\d{1,4})([hdw])", request.since.strip().lower()):
        since = max(until, _EARLIEST) - timedelta(**{_UNITS[length[2]]: int(length[1])})
    else:
        try:
            since = _date(request.since)
        except InputError:
            raise InputError(
                f"{request.since[:40]!r} is neither a length of time nor a date. Write it like 7d, "
                "36h, 2w or 2025-03-14."
            ) from None
    if max(since, _EARLIEST) >= until:
        raise InputError(
            f"The period from {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M} UTC is empty. Give "
            "an earlier --since, such as 7d."
        )
    return max(since, _EARLIEST), until


def _date(text: str) -> datetime:
    return datetime.fromisoformat(parse_date(text)).replace(tzinfo=None)
