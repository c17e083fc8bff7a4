"""What happened to the alerts in a period. Their states are those of today."""

from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby

import pandas as pd

from kernwatch.alerts.current import CurrentAlerts, current_alerts
from kernwatch.alerts.endings import ending_of, kernels_shown
from kernwatch.alerts.listing import triage_history
from kernwatch.alerts.notices import CLOSED_IN_BRIEF
from kernwatch.alerts.people import People
from kernwatch.alerts.stale import end_of_gap
from kernwatch.history.compare import KernelFilter
from kernwatch.model.alert import ACTIVE_STATES, Alert, Triage
from kernwatch.settings import Settings
from kernwatch.store.database import Store

GROUPS = ("opened", "fixed", "accepted", "false_alarms", "closed", "ageing")
_NO_FIX = {"improvement": "the gain was lost", "stale": "runs came again"}
_CLOSED_AS = {
    "fixed": "fixed",
    "recovered": "fixed",
    "accepted": "accepted",
    "false_alarm": "false_alarms",
}


@dataclass(frozen=True)
class DatedAlert:
    alert: Alert
    # When it opened; or, among the closed ones, when it closed. In UTC, with no zone.
    time: datetime
    # The one that put it in its state.
    decision: Triage | None
    # What the state `recovered` means here, unless it is a plain recovery.
    remark: str = ""


def needs_attention(alert: Alert) -> bool:
    return alert.state in ACTIVE_STATES and alert.kind != "improvement"


def alerts_of_period(
    store: Store,
    alerts: list[Alert],
    since: datetime,
    until: datetime,
    people: People,
    *,
    settings: Settings,
) -> dict[str, list[DatedAlert]]:
    """By GROUPS. One that opened and closed within the period is in two of them."""
    current = current_alerts(store, settings=settings)
    groups: dict[str, list[DatedAlert]] = {name: [] for name in GROUPS}
    nights = current.history.runs.groupby(["project", "device", "commit"])["date"].agg(list)
    only = people.kernel_filter(settings.owners)
    for alert in alerts:
        opened, decision, remark = opening_time(current, alert), None, ""
        if alert.state in ACTIVE_STATES and (back := people.recovered_in(alert, settings.owners)):
            remark = f"recovered for {' and '.join(back)}; still open for others"
            alert = replace(alert, state="recovered", recovered_at=alert.recovered_owners[back[0]])
        if alert.state not in ("open", "recovered"):
            decision = _deciding(triage_history(store, alert, settings=settings), alert.state)
        closed = _time(decision.time) if decision else _recovery_time(current, nights, alert)
        group = _CLOSED_AS.get(alert.state) if closed and since <= closed < until else None
        if group and alert.state == "recovered" and (why := _no_fix(current, alert, only)):
            group, remark = "closed", f"closed: {why}"
        if since <= opened < until:
            groups["opened"].append(DatedAlert(alert, opened, decision, remark))
        elif opened < since and needs_attention(alert):
            groups["ageing"].append(DatedAlert(alert, opened, decision))
        if group and closed:
            groups[group].append(DatedAlert(alert, closed, decision, remark))
    groups["ageing"].sort(key=lambda one: one.time)
    return groups


def opening_time(current: CurrentAlerts, alert: Alert) -> datetime:
    """A drift's `date` moves as it grows, so it opens on its first night, as first recorded."""
    if not (found := alert.drift and current.find(alert.id, alert.line)):
        return _time(alert.date)
    own, entry = found
    placed = (one for one in own.anchors.placed if own.ids.leads.get(one.anchor.alert) is entry)
    first = min(placed, key=lambda one: _time(one.anchor.time), default=None)
    night = min((first or entry).base + 1, entry.head)
    dates = own.timeline.runs["date"][own.timeline.between(night, night + 1)]
    return min(_time(alert.date), dates.min().to_pydatetime())


def _no_fix(current: CurrentAlerts, alert: Alert, only: KernelFilter | None) -> str:
    """For an alert in the state `recovered`, why that is no fix. Empty if it is one."""
    if alert.kind in _NO_FIX:
        return _NO_FIX[alert.kind]
    ending = ending_of(current, alert, kernels_shown(current, alert.id, only), alert.recovered_at)
    return CLOSED_IN_BRIEF.get(ending.reason, "")


def _deciding(history: list[Triage], state: str) -> Triage | None:
    """A further note by the same person, such as a bisection's, does not decide it again."""
    streaks = groupby(history, key=lambda one: (one.alert, one.state, one.by))
    firsts = [next(own) for _, own in streaks]
    return next((one for one in reversed(firsts) if one.state == state), None)


def _recovery_time(current: CurrentAlerts, nights: pd.Series, alert: Alert) -> datetime | None:
    if alert.state != "recovered":
        return None
    if alert.kind == "stale":
        return end_of_gap(current.history.runs, alert)
    if alert.recovered_at:
        times = nights.get((alert.project, alert.device, alert.recovered_at), [])
        later = (time.to_pydatetime() for time in times if time > _time(alert.date))
        return min(later, default=_time(alert.date))
    found = current.find(alert.id, alert.line)
    return max((_time(one.time) for one in found[1].confirmations), default=None) if found else None


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=None)
