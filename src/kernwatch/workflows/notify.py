"""Sending alerts to their owners' webhooks or to the general one, and a failed night's error."""

import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kernwatch.alerts.endings import RECOVERED
from kernwatch.alerts.pending import record_sent, unsent_alerts
from kernwatch.alerts.sent import earlier_titles, endings_of, unsent_endings
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.history.as_of import as_of_alerts
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Alert
from kernwatch.model.metric import count_of
from kernwatch.report.alert_records import alert_records
from kernwatch.report.links import page_url
from kernwatch.report.webhook import (
    Message,
    News,
    Webhook,
    failure_message,
    json_digest,
    slack_digest,
    text_digest,
)
from kernwatch.secrecy import redact
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.events import lock_sending, sending
from kernwatch.workflows.context import Context

Style = Literal["slack", "workflow", "json"]

JSON_BATCH = 100
_SLACK_VARIABLE = "SLACK_WEBHOOK_URL"


@dataclass(frozen=True)
class Notify:
    scope: Scope = field(default_factory=Scope)
    # The general webhook. None means the settings', and the style that each address suggests.
    webhook: str | None = field(default=None, repr=False)
    style: Style | None = None
    unconfirmed: bool = False
    dry_run: bool = False


class Post(NamedTuple):
    message: Message
    alerts: list[Alert]
    # Those who share its webhook; none for the general one.
    owners: list[str]
    # `alerts`, `recovered` or `closed`.
    event: str

    @property
    def ended(self) -> bool:
        return self.event != "alerts"

    @property
    def what(self) -> str:
        return count_of(len(self.alerts), f"{self.event} alert" if self.ended else "new alert")

    @property
    def whose(self) -> str:
        return f" for {' and '.join(self.owners)}" if self.owners else ""


@dataclass
class _Route:
    # None only in a dry run.
    webhook: Webhook | None
    owners: list[str] = field(default_factory=list)
    # Whether it gets what no owner's webhook does.
    is_general: bool = False

    @property
    def channel(self) -> str:
        return self.webhook.channel if self.webhook else ""

    def takes(self, alert: Alert, with_webhook: set[str]) -> bool:
        is_covered = alert.owners and with_webhook.issuperset(alert.owners)
        is_left = alert.has_unowned_kernels or not is_covered
        return self.owns(alert) or (self.is_general and is_left)

    def owns(self, alert: Alert) -> bool:
        return not set(self.owners).isdisjoint(alert.owners)


def notify(request: Notify, context: Context) -> list[Post]:
    """What was sent or, in a dry run, would be. Only a dry run needs no webhook."""
    routes = _routes(request, context)
    store = context.open_store(for_reading=True)
    if not request.dry_run:
        return _send(request, context, store, routes)
    return [post for _, post in _posts(request, context, store, routes)]


def send_digest(store: Store, scope: Scope, context: Context) -> list[Post]:
    """The confirmed new alerts of a store that is already open, to the settings' webhooks."""
    return _send(request := Notify(scope), context, store, _routes(request, context))


def send_failure(error: str, context: Context) -> None:
    """Raises nothing of its own, which would hide the error that it reports."""
    try:
        if not (url := _configured_url(context.settings)):
            raise InputError("A failed night has no owner, so set KERNWATCH_WEBHOOK.")
        slack = _style_of(webhook := Webhook(url)) == "slack"
        webhook.post(failure_message(socket.gethostname(), redact(error), slack=slack))
    except KernwatchError as refusal:
        context.say(f"Could not send the failure to the webhook. {refusal}")
    else:
        context.say("Sent the failure to the webhook.")


def require_webhook(settings: Settings, url: str | None = None) -> Webhook | None:
    """The general one, which is needed unless an owner has one.

    Sends nothing, so a long job can check it before it starts.
    """
    if address := (_configured_url(settings) if url is None else url).strip():
        return Webhook(address)
    variables = [owner.webhook_env for owner in settings.owners if owner.webhook_env]
    if url is None and any(map(_address_in, variables)):
        return None
    names = " or ".join(dict.fromkeys(["KERNWATCH_WEBHOOK", *variables]))
    raise InputError(
        f"There is no webhook. Set {names}, or give `kernwatch notify` an address with --webhook."
    )


def _configured_url(settings: Settings) -> str:
    return settings.webhook_url or _address_in(_SLACK_VARIABLE)


def _address_in(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _style_of(webhook: Webhook) -> Style:
    if webhook.is_slack_workflow:
        return "workflow"
    return "slack" if webhook.is_slack or webhook.url == _address_in(_SLACK_VARIABLE) else "json"


def _routes(request: Notify, context: Context) -> list[_Route]:
    """One for each address. An owner's mistake stops nobody else's messages."""
    settings, routes = context.settings, dict[str, _Route]()
    needs_none = request.dry_run and request.webhook is None and not _configured_url(settings)
    general = None if needs_none else require_webhook(settings, request.webhook)
    for name, variable in dict.fromkeys((own.name, own.webhook_env) for own in settings.owners):
        try:
            if url := variable and _address_in(variable):
                routes.setdefault(url, _Route(Webhook(url))).owners.append(name)
            elif variable:
                context.say(f"Warning: {variable} is not set, so {name} has no webhook.")
        except InputError as error:
            context.say(f"Warning: {name} has no webhook, since {variable} is wrong. {error}")
    if general or (request.dry_run and not routes):
        routes.setdefault(general.url if general else "", _Route(general)).is_general = True
    if not routes:
        raise InputError("No webhook can be used. Correct that, or set KERNWATCH_WEBHOOK.")
    return list(routes.values())


def _send(request: Notify, context: Context, store: Store, routes: list[_Route]) -> list[Post]:
    """A webhook that fails gets nothing more this time, and the others get theirs."""
    if not store.exists:
        return []
    store.require_writable()
    settings, sent, failures = context.settings, [], dict[str, str]()
    with lock_sending(store):
        for route, post in _posts(request, context, store, routes):
            if not route.webhook or route.channel in failures:
                continue
            channel = endings_of(route.channel) if post.ended else route.channel
            try:
                with sending(store, channel, [alert.id for alert in post.alerts]):
                    route.webhook.post(post.message)
            except JobError as error:
                failures[route.channel] = f"Could not send {post.what}{post.whose}. {error}"
                continue
            is_json = (request.style or _style_of(route.webhook)) == "json"
            where = "the webhook" if is_json else "Slack"
            context.say(f"Sent {post.what} to {where}{post.whose}.")
            sent.append(post)
        errors = [
            *failures.values(),
            *["The next `kernwatch notify` tries again."] * bool(failures),
        ]
        try:
            for route in routes:
                record_sent(store, route.channel, settings=settings)
                record_sent(store, endings_of(route.channel), settings=settings)
        except JobError as error:
            errors.append(f"{error} What was sent is recorded, and is not sent again.")
    if errors:
        raise JobError(" ".join(errors))
    if sent and settings.base_url == Settings.url:
        context.say(
            f"The links lead to {Settings.url}; set KERNWATCH_URL to the dashboard's address."
        )
    return sent


def _posts(
    request: Notify, context: Context, store: Store, routes: list[_Route]
) -> list[tuple[_Route, Post]]:
    store.require_history()
    settings, scope, posts = context.settings, request.scope, list[tuple[_Route, Post]]()
    with_webhook, held = {name for route in routes for name in route.owners}, set[str]()
    for route in routes:
        unsent = unsent_alerts(store, scope, route.channel, settings=settings, owners=route.owners)
        unsent = [alert for alert in unsent if route.takes(alert, with_webhook)]
        alerts = [alert for alert in unsent if alert.confirmed or request.unconfirmed]
        held |= {alert.id for alert in unsent} - {alert.id for alert in alerts}
        news = News(grown=earlier_titles(store, alerts, route.channel, settings=settings))
        own = [*_batches(request, store, route, alerts, news, settings)]
        if route.owners:
            ended = unsent_endings(store, scope, route.channel, route.owners, settings=settings)
            # An owner's webhook may be the general one too, for which the alert goes on.
            ended = [
                (a, e) for a, e in ended if not (e.is_partial and route.takes(a, with_webhook))
            ]
            for recovered in (False, True):
                alike = [(a, e) for a, e in ended if (e.reason == RECOVERED) == recovered]
                news = News(endings={alert.id: ending for alert, ending in alike})
                own += _batches(request, store, route, [a for a, _ in alike], news, settings)
        posts += [(route, post) for post in own]
    if held:
        context.say(
            f"Holding back {count_of(len(held), 'unconfirmed alert')}, for another run or "
            "`kernwatch confirm` to reproduce. `kernwatch notify --unconfirmed` does not wait."
        )
    if not any(route.is_general for route in routes):
        rest = _Route(None, is_general=True)
        every = unsent_alerts(store, scope, rest.channel, settings=settings)
        if count := sum(rest.takes(alert, with_webhook) for alert in every):
            context.say(
                f"No webhook gets some or all of {count_of(count, 'open alert')}. Set "
                "KERNWATCH_WEBHOOK, which gets what no owner's webhook does."
            )
    if not posts:
        context.say("No new alerts to send.")
    return posts


def _batches(
    request: Notify,
    store: Store,
    route: _Route,
    alerts: list[Alert],
    news: News,
    settings: Settings,
) -> Iterator[Post]:
    """People get one message; a program gets every alert."""
    style = request.style or (_style_of(route.webhook) if route.webhook else "slack")
    news = news._replace(as_of=as_of_alerts(store, alerts, settings)) if alerts else news
    owners = [] if route.is_general else route.owners
    filters = {"owner": owners, "state": "all" if news.endings else None}
    inbox = page_url("alerts", vars(request.scope) | filters, settings=settings)
    if style == "json":
        for start in range(0, len(alerts), JSON_BATCH):
            batch = alerts[start : start + JSON_BATCH]
            records = alert_records(store, batch, settings=settings)
            yield Post(
                json_digest(batch, records, inbox, settings, news), batch, owners, news.event
            )
    elif alerts:
        digest = slack_digest if style == "slack" else text_digest
        yield Post(digest(alerts, inbox, settings, news), alerts, owners, news.event)
