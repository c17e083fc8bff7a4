"""The alerts that are still to be confirmed, or sent to a channel."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta

from kernwatch.alerts.current import current_alerts
from kernwatch.alerts.listing import anchor_now, get_alert, list_alerts
from kernwatch.alerts.notices import is_before
from kernwatch.alerts.sent import endings_of, last_sent
from kernwatch.errors import NotFoundError
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Alert, Confirmation
from kernwatch.model.metric import TIME
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.events import add_confirmation, add_sent, read_receipts

_RECENT = timedelta(days=14)


def record_confirmation(
    store: Store, alert: Alert, cause: str, evidence: list[str], *, settings: Settings
) -> None:
    anchor = anchor_now(store, alert, settings=settings)
    newest = int(current_alerts(store, settings=settings).history.runs["run_key"].max())
    confirmation = Confirmation(alert.id, alert.run, anchor.time, cause, evidence, newest)
    add_confirmation(store, confirmation, anchor)


def new_suspects(
    store: Store, scope: Scope, runs: Collection[str], *, settings: Settings
) -> list[Alert]:
    """Open slowdowns that nobody ran again: those that began in `runs`, and any unconfirmed."""
    current = current_alerts(store, settings=settings)

    def is_untried(alert: Alert) -> bool:
        own, entry = current.find(alert.id, alert.line) or (None, None)
        if own is None or entry is None or own.timeline.line.kind != "measured":
            return False
        # A drift ends on a later run each night.
        return not any(alert.drift or one.run == alert.run for one in entry.confirmations)

    return [
        alert
        for alert in list_alerts(store, scope, settings=settings)
        if alert.state == "open"
        and alert.metric == TIME.name
        and not alert.found_in
        and (alert.ratio or 0) > 1
        and (alert.run in runs or not alert.confirmed)
        and is_untried(alert)
    ]


def unsent_alerts(
    store: Store, scope: Scope, channel: str, *, settings: Settings, owners: Collection[str] = ()
) -> list[Alert]:
    """The open ones, and the acknowledged ones of `owners`, the most pressing first.

    Whoever acknowledged an alert has seen it, but may not be its owner.
    """
    current, receipts = current_alerts(store, settings=settings), read_receipts(store, channel)
    decided = {decision.alert: decision.time for decision in current.facts.decisions}
    ended = last_sent(current, endings_of(channel))

    def was_sent(alert: Alert) -> bool:
        if alert.kind != "stale" and (found := current.find(alert.id, alert.line)):
            return found[0].decisions.was_sent(found[1], channel, ended.get(alert.id))
        overruled = decided[alert.id] if alert.remark else ""
        return any(
            (one.alert, one.channel) == (alert.id, channel) and not is_before(one.time, overruled)
            for one in current.facts.notifications
        )

    alerts = [
        alert
        for alert in list_alerts(store, scope, settings=settings)
        if alert.state == "open" or any(name in owners for name in alert.owners)
        if alert.id not in receipts and not was_sent(alert)
    ]
    dates = {alert.id: datetime.fromisoformat(alert.date) for alert in alerts}
    newest = max(dates.values(), default=datetime.min)
    # A first digest of a long history must not bury last night under the worst of all years.
    return sorted(alerts, key=lambda a: (a.kind != "stale", newest - dates[a.id] > _RECENT))


def record_sent(store: Store, channel: str, *, settings: Settings) -> None:
    """Stores what the channel's receipts say."""
    anchors = []
    for name in sorted(receipts := read_receipts(store, channel)):
        with suppress(NotFoundError):
            alert = get_alert(store, name, settings=settings)
            anchors.append(anchor_now(store, alert, settings=settings))
    if receipts:
        add_sent(store, channel, anchors)
