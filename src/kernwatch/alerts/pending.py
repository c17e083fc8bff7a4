"""The alerts that are still to be confirmed, or sent to a channel."""

from collections.abc import Collection, Iterable
from datetime import datetime, timedelta

from kernwatch.alerts.listing import list_alerts
from kernwatch.alerts.update import CurrentAlerts, current_alerts
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.alert import Alert, Confirmation
from kernwatch.model.run import now
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.events import add_confirmation, read_confirmations, read_sent

_RECENT = timedelta(days=14)


def record_confirmation(store: Store, alert: Alert, cause: str, evidence: list[str]) -> None:
    newest = int(list_runs(store, Scope())["run_key"].max())
    add_confirmation(store, Confirmation(alert.id, alert.run, now(), cause, evidence, newest))


def new_suspects(
    store: Store, scope: Scope, runs: Collection[str], *, settings: Settings
) -> list[Alert]:
    """Open slowdowns that nobody ran again: those that began in `runs`, and any unconfirmed."""
    slower = [
        alert
        for alert in list_alerts(store, scope, settings=settings)
        if alert.state == "open"
        and (alert.ratio or 0) > 1
        and (alert.run in runs or not alert.confirmed)
    ]
    if not slower:
        return []
    with store.read() as connection:
        tried = {(one.alert, one.run) for one in read_confirmations(connection)}
    known = list_runs(store, scope)
    measured = set(known.loc[known["kind"] == "measured", "run"])
    return [a for a in slower if a.run in measured and (a.id, a.run) not in tried]


def unsent_alerts(store: Store, scope: Scope, channel: str, *, settings: Settings) -> list[Alert]:
    """The open ones, the most pressing first. Whoever triaged an alert has seen it."""
    alerts = [
        alert for alert in list_alerts(store, scope, settings=settings) if alert.state == "open"
    ]
    sent = _with_regrouped(read_sent(store, channel), current_alerts(store, settings=settings))
    alerts = [alert for alert in alerts if alert.id not in sent]
    dates = {alert.id: datetime.fromisoformat(alert.date) for alert in alerts}
    newest = max(dates.values(), default=datetime.min)
    # A first digest of a long history must not bury last night under the worst of all years.
    return sorted(alerts, key=lambda a: (a.kind != "stale", newest - dates[a.id] > _RECENT))


def with_merged(store: Store, alerts: Iterable[Alert], *, settings: Settings) -> set[str]:
    """Their ids, and those of alerts merged into these, which more data may set apart again."""
    ids = {alert.id for alert in alerts}
    merged = {
        alert.id
        for alert in current_alerts(store, settings=settings).alerts
        if alert.merged_into in ids
    }
    return ids | merged


def _with_regrouped(sent: set[str], known: CurrentAlerts) -> set[str]:
    """An alert counts as sent if it took over any of a sent one's kernels, or is it on a branch."""
    alerts = known.alerts
    steps = [(alert.id, alert.merged_into) for alert in alerts if alert.merged_into]
    steps += [(alert.split_from, alert.id) for alert in alerts if alert.split_from]
    for name, origins in known.origins.items():
        steps += [step for origin in origins for step in ((origin, name), (name, origin))]
    sent = set(sent)
    while added := {target for source, target in steps if source in sent} - sent:
        sent |= added
    return sent
