"""`kernwatch alerts`"""

from operator import itemgetter
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.cli.compare import KERNEL_COLUMNS
from kernwatch.cli.options import Format, Reading, Selecting
from kernwatch.cli.output import Columns, Record, print_records, print_table, printable, say
from kernwatch.model.alert import Alert
from kernwatch.model.metric import count_of, format_time

if TYPE_CHECKING:
    from kernwatch.history.runs import Scope
    from kernwatch.store.database import Store


def _commits(alert: Record) -> str:
    base, head = alert["base_commit"][:8], alert["commit"][:8]
    return str(head if base == head else f"{base}..{head}")


ALERT_COLUMNS: Columns = {
    "id": itemgetter("id"),
    "kind": itemgetter("kind"),
    "state": lambda alert: alert["state"] + ", unconfirmed" * (not alert["confirmed"]),
    "since": lambda alert: alert["date"][:10],
    "commits": _commits,
    "cause": itemgetter("cause"),
    ">lost": lambda alert: format_time(lost) if (lost := alert["time_lost_us"]) > 0 else None,
    "title": itemgetter("title"),
    "in the code": itemgetter("explanation"),
}


def alerts(
    selecting: Selecting,
    reading: Reading,
    alert_id: Annotated[
        str | None, Argument(metavar="[ID]", help="Show this alert, with its evidence and kernels.")
    ] = None,
    every: Annotated[bool, Option("--all", help="Add the closed alerts.")] = False,
    output_format: Format = "table",
) -> None:
    """List the open and acknowledged alerts, up to date with everything stored."""
    from kernwatch.alerts.listing import alert_records, get_alert, list_alerts

    store, scope = reading.open()
    store.require_history()
    if alert_id:
        found = [get_alert(store, alert_id)]
    else:
        found = list_alerts(store, scope, selecting.parse(), include_closed=every)
    if output_format != "table":
        print_records(alert_records(store, found), output_format, ALERT_COLUMNS)
    elif alert_id:
        _print_one(store, found[0])
    else:
        columns = dict(ALERT_COLUMNS)
        for name in ("device", "project"):
            if len({getattr(alert, name) for alert in found}) > 1:
                columns = {"id": columns["id"], name: itemgetter(name), **columns}
        print_records([vars(alert) for alert in found], output_format, columns)
        say(_closing(store, scope, len(found), every))


def _closing(store: "Store", scope: "Scope", count: int, every: bool) -> str:
    from kernwatch.alerts.listing import list_alerts
    from kernwatch.history.runs import list_runs

    runs = list_runs(store, scope)
    if runs.empty:
        return "There are no runs, and so no alerts."
    noun = "alert" if every else "open alert"
    text = f"{count_of(count, noun)}; `kernwatch alerts ID` shows one." if count else f"No {noun}s."
    if not count and len(runs) == 1:
        text += " One run has nothing to be compared with."
    anywhere = list_alerts(store, scope, every_branch=True)
    if branches := {a.branch for a in anywhere} - {a.branch for a in list_alerts(store, scope)}:
        text += f" --branch shows those of {', '.join(sorted(branches)[:5])}."
    return f"{text} The newest run is of {runs['date'].max():%Y-%m-%d %H:%M} UTC."


def _print_one(store: "Store", alert: Alert) -> None:
    from kernwatch.alerts.listing import alert_records, follow_ups, triage_history

    (record,) = alert_records(store, [alert])
    place = f"{alert.project} {alert.branch} {_commits(record)} on {alert.device}"
    facts = f"{alert.kind}, {ALERT_COLUMNS['state'](record)}; cause: {alert.cause}"
    lines = [alert.title, f"{facts}; {place}", "", *alert.evidence]
    if alert.recovered_count:
        lines.append(f"{alert.recovered_count:,} of {alert.kernel_count:,} kernels have recovered.")
    for decision in triage_history(store, alert):
        told = " ".join(filter(None, (decision.note, decision.link)))
        lines.append(f"{decision.time[:16]} UTC, {decision.state}" + (told and f": {told}"))
    if record["reproduce"]:
        lines += ["", f"To run the first kernel again: {record['reproduce']}"]
    lines += [f"{purpose}: {command}" for purpose, command in follow_ups(store, alert).items()]
    print(printable("\n".join([*lines, record["url"], ""])))
    print_table(record["kernels"], KERNEL_COLUMNS)
