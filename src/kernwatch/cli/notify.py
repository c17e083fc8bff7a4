"""`kernwatch notify`"""

import os
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from kernwatch.cli.options import Reading
from kernwatch.cli.output import print_json, say
from kernwatch.errors import InputError, JobError, KernwatchError
from kernwatch.model.alert import Alert
from kernwatch.model.metric import count_of
from kernwatch.secrecy import redact
from kernwatch.settings import Settings, load_settings

if TYPE_CHECKING:
    from kernwatch.history.runs import Scope
    from kernwatch.report.webhook import Webhook
    from kernwatch.store.database import Store

Style = Literal["slack", "workflow", "json"]

JSON_BATCH = 100
_SLACK_VARIABLE = "SLACK_WEBHOOK_URL"


def notify(
    reading: Reading,
    address: Annotated[str | None, Argument(metavar="[URL]", help="The same as --webhook.")] = None,
    url: Annotated[
        str | None,
        Option("--webhook", metavar="URL", help="Where to post; also KERNWATCH_WEBHOOK."),
    ] = None,
    style: Annotated[
        Style | None,
        Option(help="Slack's blocks, a Slack workflow's text, or JSON. [default: by the address]"),
    ] = None,
    unconfirmed: Annotated[
        bool, Option("--unconfirmed", help="Do not wait until an alert is confirmed.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be sent.")] = False,
) -> None:
    """Post the new alerts to Slack or another webhook, each once.

    An alert is sent when it is confirmed, and again later if the sending failed. An overdue
    collector is an alert too.
    """
    url = address if url is None else url
    webhook = None if dry_run and url is None and not _configured() else _webhook(url)
    style = style or (_style_of(webhook) if webhook else "slack")
    store, scope = reading.open()
    if webhook and not dry_run:
        _send(store, scope, webhook, style, unconfirmed=unconfirmed)
    elif alerts := _news(store, scope, webhook.channel if webhook else "", unconfirmed):
        for _, message in _messages(store, scope, alerts, style):
            print_json(message)
        say(f"{count_of(len(alerts), 'new alert')} would be sent. This was a dry run.")


def require_webhook() -> None:
    """Asked before a long job, so that it does not end with nobody to tell."""
    _webhook()


def send_digest(store: "Store", scope: "Scope") -> None:
    webhook = _webhook()
    _send(store, scope, webhook, _style_of(webhook), unconfirmed=False)


def send_failure(message: str) -> None:
    """It raises nothing of its own, which would hide the error that it tells of."""
    from kernwatch.report.webhook import failure_message

    try:
        webhook = _webhook()
        slack = _style_of(webhook) == "slack"
        webhook.post(failure_message(socket.gethostname(), redact(message), slack=slack))
    except KernwatchError as error:
        say(f"The webhook was not told of the failure. {error}")
    else:
        say("Told the webhook of the failure.")


def _configured() -> str:
    return load_settings().webhook_url or os.environ.get(_SLACK_VARIABLE, "")


def _webhook(flag: str | None = None) -> "Webhook":
    from kernwatch.report.webhook import Webhook

    if url := (_configured() if flag is None else flag).strip():
        return Webhook(url)
    raise InputError(
        "There is no webhook. Set KERNWATCH_WEBHOOK, or give `kernwatch notify` an address with "
        "--webhook."
    )


def _style_of(webhook: "Webhook") -> Style:
    if webhook.is_slack_workflow:
        return "workflow"
    named_slack = webhook.url == os.environ.get(_SLACK_VARIABLE, "").strip()
    return "slack" if webhook.is_slack or named_slack else "json"


def _send(
    store: "Store", scope: "Scope", webhook: "Webhook", style: Style, *, unconfirmed: bool
) -> None:
    from kernwatch.alerts.pending import with_merged
    from kernwatch.store.events import senders_turn, sending, store_receipts

    if not store.exists:
        return
    store.require_writable()
    with senders_turn(store):
        alerts = _news(store, scope, webhook.channel, unconfirmed)
        for told, message in _messages(store, scope, alerts, style) if alerts else ():
            count = count_of(len(told), "new alert")
            with sending(store, webhook.channel, with_merged(store, told)):
                try:
                    webhook.post(message)
                except JobError as error:
                    again = "The next `kernwatch notify` tries again."
                    raise JobError(f"Could not send {count}. {error} {again}") from None
            say(f"Sent {count} to {'the webhook' if style == 'json' else 'Slack'}.")
        try:
            store_receipts(store, webhook.channel)
        except JobError as error:
            raise JobError(f"{error} What was sent is noted, and is not sent again.") from error
    if alerts and load_settings().base_url == Settings.url:
        say(f"The links lead to {Settings.url}; set KERNWATCH_URL to the dashboard's address.")


def _news(store: "Store", scope: "Scope", channel: str, unconfirmed: bool) -> list[Alert]:
    from kernwatch.alerts.pending import unsent_alerts

    store.require_history()
    untold = unsent_alerts(store, scope, channel)
    alerts = [alert for alert in untold if alert.confirmed or unconfirmed]
    if waiting := len(untold) - len(alerts):
        say(
            f"Holding back {count_of(waiting, 'unconfirmed alert')}, for another run or "
            "`kernwatch confirm` to bear out. `kernwatch notify --unconfirmed` does not wait."
        )
    if not alerts:
        say("No new alerts to send.")
    return alerts


def _messages(
    store: "Store", scope: "Scope", alerts: list[Alert], style: Style
) -> Iterator[tuple[list[Alert], dict[str, Any]]]:
    """Each with the alerts that it tells of. People get one message; a program gets every alert."""
    from kernwatch.alerts.listing import alert_records
    from kernwatch.report.links import page_url
    from kernwatch.report.webhook import json_digest, slack_digest, text_digest

    inbox = page_url("alerts", vars(scope))
    if style != "json":
        yield alerts, (slack_digest if style == "slack" else text_digest)(alerts, inbox)
        return
    for start in range(0, len(alerts), JSON_BATCH):
        batch = alerts[start : start + JSON_BATCH]
        yield batch, json_digest(batch, alert_records(store, batch), inbox)
