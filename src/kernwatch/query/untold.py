"""The alerts that a channel has not heard of."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from kernwatch.model.alert import Alert
from kernwatch.query.alerts import list_alerts
from kernwatch.query.alerts_update import current_alerts
from kernwatch.query.runs import Scope
from kernwatch.store.database import Store
from kernwatch.store.notifications import read_sent

_RECENT = timedelta(days=14)


def untold_alerts(store: Store, scope: Scope, channel: str) -> list[Alert]:
    """The open ones, the most pressing first. Whoever triaged an alert has seen it."""
    alerts = [alert for alert in list_alerts(store, scope) if alert.state == "open"]
    told = _with_regrouped(read_sent(store, channel), current_alerts(store).alerts)
    alerts = [alert for alert in alerts if alert.id not in told]
    dates = {alert.id: datetime.fromisoformat(alert.date) for alert in alerts}
    newest = max(dates.values(), default=datetime.min)
    # A first digest of a long history must not bury last night under the worst of all years.
    return sorted(alerts, key=lambda a: (a.kind != "stale", newest - dates[a.id] > _RECENT))


def with_merged(store: Store, alerts: Iterable[Alert]) -> set[str]:
    """Their ids, and those of alerts merged into these, which more data may set apart again."""
    ids = {alert.id for alert in alerts}
    merged = {alert.id for alert in current_alerts(store).alerts if alert.merged_into in ids}
    return ids | merged


def _with_regrouped(sent: set[str], alerts: list[Alert]) -> set[str]:
    """An alert that took over a told one's kernels, or some of them, is the same news."""
    steps = [(alert.id, alert.merged_into) for alert in alerts if alert.merged_into]
    steps += [(alert.split_from, alert.id) for alert in alerts if alert.split_from]
    told = set(sent)
    while heirs := {heir for source, heir in steps if source in told} - told:
        told |= heirs
    return told
