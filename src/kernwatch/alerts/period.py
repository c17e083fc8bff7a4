"""What happened to the alerts in a period. Their states are those of today."""

from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

import pandas as pd

from kernwatch.alerts.current import CurrentAlerts, current_alerts
from kernwatch.alerts.listing import triage_history
from kernwatch.model.alert import ACTIVE_STATES, Alert, Triage
from kernwatch.settings import Settings
from kernwatch.store.database import Store

GROUPS = ("opened", "fixed", "accepted", "false_alarms", "ageing")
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


def needs_attention(alert: Alert) -> bool:
    return alert.state in ACTIVE_STATES and alert.kind != "improvement"


def alerts_of_period(
    store: Store, alerts: list[Alert], since: datetime, until: datetime, *, settings: Settings
) -> dict[str, list[DatedAlert]]:
    """By GROUPS. One that opened and closed within the period is in two of them."""
    current = current_alerts(store, settings=settings)
    groups: dict[str, list[DatedAlert]] = {name: [] for name in GROUPS}
    nights = current.history.runs.groupby(["project", "device", "commit"])["date"].agg(list)
    for alert in alerts:
        opened, decision = _time(alert.date), None
        if alert.state not in ("open", "recovered"):
            decision = _deciding(triage_history(store, alert, settings=settings), alert.state)
        if since <= opened < until:
            groups["opened"].append(DatedAlert(alert, opened, decision))
        elif opened < since and needs_attention(alert):
            groups["ageing"].append(DatedAlert(alert, opened, decision))
        closed = _time(decision.time) if decision else _recovery_time(current, nights, alert)
        if alert.state in _CLOSED_AS and closed and since <= closed < until:
            groups[_CLOSED_AS[alert.state]].append(DatedAlert(alert, closed, decision))
    groups["ageing"].sort(key=lambda one: one.time)
    return groups


def _deciding(history: list[Triage], state: str) -> Triage | None:
    """A further note by the same person, such as a bisection's, does not decide it again."""
    streaks = groupby(history, key=lambda one: (one.alert, one.state, one.by))
    firsts = [next(own) for _, own in streaks]
    return next((one for one in reversed(firsts) if one.state == state), None)


def _recovery_time(current: CurrentAlerts, nights: pd.Series, alert: Alert) -> datetime | None:
    """A lost improvement is no fix, and the end of a gap between runs is none either."""
    if alert.state != "recovered" or alert.kind in ("improvement", "stale"):
        return None
    if alert.recovered_at:
        times = nights.get((alert.project, alert.device, alert.recovered_at), [])
        later = (time.to_pydatetime() for time in times if time > _time(alert.date))
        return min(later, default=_time(alert.date))
    found = current.find(alert.id, alert.line)
    return max((_time(one.time) for one in found[1].confirmations), default=None) if found else None


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=None)
