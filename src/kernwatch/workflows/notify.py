"""Sending new alerts, and a failed night's error, to a webhook."""

import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from kernwatch.alerts.pending import record_sent, unsent_alerts
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.history.runs import Scope
from kernwatch.model.alert import Alert
from kernwatch.model.metric import count_of
from kernwatch.report.links import page_url
from kernwatch.report.records import alert_records
from kernwatch.report.webhook import (
    Message,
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
    # None means the settings' webhook, and the style that its address suggests.
    webhook: str | None = field(default=None, repr=False)
    style: Style | None = None
    unconfirmed: bool = False
    dry_run: bool = False


@dataclass(frozen=True)
class Notified:
    """What was sent or, in a dry run, would be."""

    alerts: list[Alert]
    messages: list[Message]


def notify(request: Notify, context: Context) -> Notified:
    """Each alert goes to each webhook once. Only a dry run needs no webhook."""
    settings, webhook = context.settings, None
    if not request.dry_run or request.webhook is not None or _configured_url(settings):
        webhook = require_webhook(settings, request.webhook)
    style = request.style or (_style_of(webhook) if webhook else "slack")
    store = context.open_store(for_reading=True)
    if webhook and not request.dry_run:
        return _send(request, context, store, webhook, style)
    alerts = _new_alerts(request, context, store, webhook.channel if webhook else "")
    batches = _batches(store, request.scope, alerts, style, settings)
    return Notified(alerts, [message for _, message in batches])


def send_digest(store: Store, scope: Scope, context: Context) -> Notified:
    """The confirmed new alerts of a store that is already open, to the settings' webhook."""
    webhook = require_webhook(context.settings)
    return _send(Notify(scope), context, store, webhook, _style_of(webhook))


def send_failure(error: str, context: Context) -> None:
    """Raises nothing of its own, which would hide the error that it reports."""
    try:
        webhook = require_webhook(context.settings)
        slack = _style_of(webhook) == "slack"
        webhook.post(failure_message(socket.gethostname(), redact(error), slack=slack))
    except KernwatchError as refusal:
        context.say(f"Could not send the failure to the webhook. {refusal}")
    else:
        context.say("Sent the failure to the webhook.")


def require_webhook(settings: Settings, url: str | None = None) -> Webhook:
    """Sends nothing, so a long job can check it before it starts."""
    if url := (_configured_url(settings) if url is None else url).strip():
        return Webhook(url)
    raise InputError(
        "There is no webhook. Set KERNWATCH_WEBHOOK, or give `kernwatch notify` an address with "
        "--webhook."
    )


def _configured_url(settings: Settings) -> str:
    return settings.webhook_url or os.environ.get(_SLACK_VARIABLE, "")


def _style_of(webhook: Webhook) -> Style:
    if webhook.is_slack_workflow:
        return "workflow"
    named_slack = webhook.url == os.environ.get(_SLACK_VARIABLE, "").strip()
    return "slack" if webhook.is_slack or named_slack else "json"


def _send(
    request: Notify, context: Context, store: Store, webhook: Webhook, style: Style
) -> Notified:
    if not store.exists:
        return Notified([], [])
    store.require_writable()
    settings, messages = context.settings, []
    with lock_sending(store):
        alerts = _new_alerts(request, context, store, webhook.channel)
        for batch, message in _batches(store, request.scope, alerts, style, settings):
            count = count_of(len(batch), "new alert")
            with sending(store, webhook.channel, [alert.id for alert in batch]):
                try:
                    webhook.post(message)
                except JobError as error:
                    again = "The next `kernwatch notify` tries again."
                    raise JobError(f"Could not send {count}. {error} {again}") from None
            context.say(f"Sent {count} to {'the webhook' if style == 'json' else 'Slack'}.")
            messages.append(message)
        try:
            record_sent(store, webhook.channel, settings=settings)
        except JobError as error:
            raise JobError(f"{error} What was sent is recorded, and is not sent again.") from error
    if alerts and settings.base_url == Settings.url:
        context.say(
            f"The links lead to {Settings.url}; set KERNWATCH_URL to the dashboard's address."
        )
    return Notified(alerts, messages)


def _new_alerts(request: Notify, context: Context, store: Store, channel: str) -> list[Alert]:
    store.require_history()
    unsent = unsent_alerts(store, request.scope, channel, settings=context.settings)
    alerts = [alert for alert in unsent if alert.confirmed or request.unconfirmed]
    if held := len(unsent) - len(alerts):
        context.say(
            f"Holding back {count_of(held, 'unconfirmed alert')}, for another run or "
            "`kernwatch confirm` to reproduce. `kernwatch notify --unconfirmed` does not wait."
        )
    if not alerts:
        context.say("No new alerts to send.")
    return alerts


def _batches(
    store: Store, scope: Scope, alerts: list[Alert], style: Style, settings: Settings
) -> Iterator[tuple[list[Alert], Message]]:
    """Each message with its alerts. People get one message; a program gets every alert."""
    inbox = page_url("alerts", vars(scope), settings=settings)
    if style == "json":
        for start in range(0, len(alerts), JSON_BATCH):
            batch = alerts[start : start + JSON_BATCH]
            records = alert_records(store, batch, settings=settings)
            yield batch, json_digest(batch, records, inbox, settings)
    elif alerts:
        yield alerts, (slack_digest if style == "slack" else text_digest)(alerts, inbox, settings)
