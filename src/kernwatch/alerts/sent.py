"""What a channel has been sent before: which alerts have grown since, and which have ended."""

from contextlib import suppress
from datetime import datetime

from kernwatch.alerts.current import CurrentAlerts, current_alerts
from kernwatch.alerts.listing import get_alert, places_in
from kernwatch.errors import NotFoundError
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Alert
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.events import read_receipts


def endings_of(channel: str) -> str:
    """The channel under which a webhook's messages about recoveries are recorded."""
    return f"{channel}-ended"


def last_sent(current: CurrentAlerts, channel: str) -> dict[str, str]:
    """By alert id, the time."""
    own = (one for one in current.facts.notifications if one.channel == channel)
    return {one.alert: one.time for one in sorted(own, key=lambda one: _moment(one.time))}


def earlier_titles(
    store: Store, alerts: list[Alert], channel: str, *, settings: Settings
) -> dict[str, str]:
    """For those of the unsent alerts that have grown: by id, the title that the channel had."""
    current, titles = current_alerts(store, settings=settings), {}
    ended = last_sent(current, endings_of(channel))
    for alert in (alert for alert in alerts if alert.kind != "stale"):
        own, entry = current.find(alert.id, alert.line) or (None, None)
        if own and entry and (sent := own.decisions.sent_to(entry, channel, ended.get(alert.id))):
            titles[alert.id] = sent[-1][0].anchor.shown.title
    return titles


def unsent_endings(store: Store, scope: Scope, channel: str, *, settings: Settings) -> list[Alert]:
    """Those that the channel last had as open, and that the results no longer show."""
    current, receipts = current_alerts(store, settings=settings), endings_of(channel)
    ended, found = last_sent(current, receipts), dict[str, Alert]()
    places, known = places_in(current, scope), read_receipts(store, receipts)

    def is_owed(name: str, sent: str) -> bool:
        return name not in known and (name not in ended or _moment(ended[name]) < _moment(sent))

    for name, sent in last_sent(current, channel).items():
        if not is_owed(name, sent) or _is_still_there(current, name):
            continue
        with suppress(NotFoundError):
            alert = get_alert(store, name, settings=settings)
            is_news = alert.kind != "improvement" and alert.state != "false_alarm"
            is_over = alert.kind != "stale" or alert.recovered_at
            is_here = (alert.project, alert.branch, alert.device) in places
            if is_news and is_over and is_here and is_owed(alert.id, sent):
                found[alert.id] = alert
    return list(found.values())


def _is_still_there(current: CurrentAlerts, name: str) -> bool:
    found = name in current.facts.by_id and current.find(name)
    return bool(found and not found[1].has_passed)


def _moment(time: str) -> datetime:
    return datetime.fromisoformat(time)
