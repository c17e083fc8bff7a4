"""The report on a period, and the file of one alert."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from kernwatch.alerts.current import current_alerts
from kernwatch.alerts.listing import (
    alert_kernels,
    get_alert,
    kernel_history,
    list_alerts,
    triage_history,
)
from kernwatch.alerts.period import alerts_of_period, needs_attention
from kernwatch.errors import InputError
from kernwatch.history.nights import device_nights
from kernwatch.history.runs import Scope, main_branches, tracked
from kernwatch.model.metric import TIME
from kernwatch.model.run import parse_date
from kernwatch.model.selection import Selection
from kernwatch.report.documents import alert_document
from kernwatch.report.offline import offline_html
from kernwatch.report.period import PeriodReport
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


def report(request: ReportRequest, context: Context) -> PeriodReport:
    since, until = _period(request)
    store, settings = context.open_store(for_reading=True), context.settings
    store.require_history()
    scope, selection = request.scope.with_default_project(settings.project), request.selection
    alerts = list_alerts(store, scope, selection, settings=settings, include_closed=True)
    history = current_alerts(store, settings=settings).history
    runs = history.in_scope(scope)
    runs = history.reachable(tracked(runs) if scope.branch else main_branches(runs))
    # To accept that a device is overdue is to retire it.
    retired = {
        (alert.project, alert.device)
        for alert in alerts
        if (alert.kind, alert.state, alert.recovered_at) == ("stale", "accepted", None)
    }
    devices = [
        (
            own,
            own.sides
            and compare_commits(store, own.scope, selection, *own.sides, settings=settings),
        )
        for own in device_nights(runs, since, until)
        if own.run_count or (own.scope.project, own.scope.device) not in retired
    ]
    groups = alerts_of_period(store, alerts, since, until, settings=settings)
    return PeriodReport(
        since,
        until,
        groups,
        sum(needs_attention(own.alert) for own in [*groups["opened"], *groups["ageing"]]),
        devices,
        [own for own in settings.alerts.mute if not own.until or own.until >= since.date()],
        has_owners=bool(settings.owners),
        filters={**vars(request.scope), **selection.parameters()},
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


def alert_html(alert_id: str, context: Context) -> str:
    store, settings = context.open_store(for_reading=True), context.settings
    store.require_history()
    alert = get_alert(store, alert_id, settings=settings)
    kernels, worst = alert_kernels(store, [alert], settings=settings), None
    if alert.metric == TIME.name and len(kernels):
        first, scope = kernels.iloc[0], Scope(alert.project, alert.branch, alert.device)
        every = kernel_history(store, scope, first["problem"], settings=settings)
        wanted = first["backend"], first["variant"], first["clock"]
        own = (one for one in every if (one.backend, one.variant, one.clock) == wanted)
        worst = next((one for one in own if alert.commit in set(one.points["commit"])), None)
    decisions = triage_history(store, alert, settings=settings)
    return offline_html(alert_document(alert, kernels, decisions, worst))
