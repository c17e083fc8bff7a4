"""What a channel has been sent before: which alerts have grown since, and which have ended."""

from collections.abc import Collection
from datetime import datetime
from functools import cache

from kernwatch.alerts.current import CurrentAlerts, current_alerts
from kernwatch.alerts.endings import Ending, ending_of, kernels_shown
from kernwatch.alerts.listing import get_alert, places_in
from kernwatch.alerts.people import kernels_of
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Alert
from kernwatch.model.owners import owner_of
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


def unsent_endings(
    store: Store, scope: Scope, channel: str, owners: Collection[str], *, settings: Settings
) -> list[tuple[Alert, Ending]]:
    """Those that the channel last had as open, and that no longer affect the owners' kernels."""
    current, receipts = current_alerts(store, settings=settings), endings_of(channel)
    ended, found = last_sent(current, receipts), dict[str, tuple[Alert, Ending]]()
    places, known = places_in(current, scope), read_receipts(store, receipts)

    def is_owed(name: str, sent: str) -> bool:
        return name not in known and (name not in ended or _moment(ended[name]) < _moment(sent))

    @cache
    def is_theirs(problem: str, backend: str) -> bool:
        return owner_of(settings.owners, problem, backend) in owners

    for name, sent in last_sent(current, channel).items():
        # An overdue run has no anchor, and no owner.
        if not is_owed(name, sent) or name not in current.facts.by_id:
            continue
        entry = (current.find(name) or (None, None))[1]
        kernels = kernels_of(current, entry.alert) if entry else []
        backs = [back for problem, backend, back in kernels if is_theirs(problem, backend)]
        if entry and not entry.has_passed and not all(backs):
            continue
        if not ((shown := kernels_shown(current, name, is_theirs)) or backs):
            continue
        alert = get_alert(store, name, settings=settings)
        is_news = alert.kind != "improvement" and alert.state != "false_alarm"
        is_here = (alert.project, alert.branch, alert.device) in places
        if is_news and is_here and is_owed(alert.id, sent):
            back_at = backs[-1] or alert.recovered_at if backs else None
            reason, sentences, _ = ending_of(current, alert, shown, back_at)
            if is_partial := bool(entry and not entry.has_passed):
                rest = " and ".join(alert.owners + ["unowned kernels"] * alert.has_unowned_kernels)
                sentences = [*sentences, f"That is of your kernels. It goes on for {rest}."]
            found[alert.id] = alert, Ending(reason, sentences, is_partial)
    return list(found.values())


def _moment(time: str) -> datetime:
    return datetime.fromisoformat(time)
