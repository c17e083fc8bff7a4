"""`kernwatch notify`"""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from kernwatch.cli.options import Reading, make_context
from kernwatch.cli.output import print_json, say
from kernwatch.model.metric import count_of
from kernwatch.settings import load_settings

if TYPE_CHECKING:
    from kernwatch.history.runs import Scope
    from kernwatch.store.database import Store

Style = Literal["slack", "workflow", "json"]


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
    from kernwatch.workflows.notify import Notify, notify

    context = make_context(reading.db)
    webhook = address if url is None else url
    request = Notify(reading.scope(context.settings), webhook, style, unconfirmed, dry_run)
    notified = notify(request, context)
    if dry_run and notified.alerts:
        for message in notified.messages:
            print_json(message)
        say(f"{count_of(len(notified.alerts), 'new alert')} would be sent. This was a dry run.")


def require_webhook() -> None:
    from kernwatch.workflows import notify

    notify.require_webhook(load_settings())


def send_digest(store: "Store", scope: "Scope") -> None:
    from kernwatch.workflows import notify

    notify.send_digest(store, scope, make_context())


def send_failure(message: str) -> None:
    from kernwatch.workflows import notify

    notify.send_failure(message, make_context())
