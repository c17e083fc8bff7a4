"""`kernwatch alerts` and `triage`"""

from operator import itemgetter
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kernwatch.cli.compare import KERNEL_COLUMNS, workload_lines
from kernwatch.cli.options import Db, Format, Reading, Selecting, make_context
from kernwatch.cli.output import (
    Columns,
    Record,
    as_they_are,
    print_records,
    print_table,
    printable,
    say,
)
from kernwatch.model.alert import TRIAGE_STATES
from kernwatch.model.metric import count_of, format_time
from kernwatch.model.workload import ONLY_TRACKED

if TYPE_CHECKING:
    from kernwatch.workflows.alerts import AlertDetail, Inbox


def _commits(alert: Record) -> str:
    base, head = alert["base_commit"][:8], alert["commit"][:8]
    return str(head if base == head else f"{base}..{head}")


_ALERT_COLUMNS: Columns = {
    **as_they_are("id", "kind"),
    "state": lambda alert: alert["state"] + ", unconfirmed" * (not alert["confirmed"]),
    "since": lambda alert: alert["date"][:10],
    "commits": _commits,
    "cause": itemgetter("cause"),
    ">lost": lambda alert: format_time(lost) if (lost := alert["time_lost_us"]) > 0 else None,
    "title": itemgetter("title"),
    "workload": lambda alert: next((own.sentence for own in alert["workloads"]), None),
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
    from kernwatch.workflows import alerts as workflow

    context = make_context(reading.db)
    if alert_id:
        detail = workflow.alert_detail(alert_id, context)
        if output_format == "table":
            _print_alert(detail)
        else:
            print_records([detail.record], output_format, _ALERT_COLUMNS)
        return
    request = workflow.ListAlerts(reading.scope(context.settings), selecting.parse(context), every)
    if output_format == "table":
        _print_inbox(workflow.inbox(request, context), "alert" if every else "open alert")
    else:
        print_records(workflow.alerts(request, context), output_format, _ALERT_COLUMNS)


def _print_inbox(inbox: "Inbox", noun: str) -> None:
    rows = [vars(alert) for alert in inbox.alerts]
    varying = (
        name for name in ("project", "branch", "device") if len({row[name] for row in rows}) > 1
    )
    print_records(rows, "table", {**as_they_are("id", *varying), **_ALERT_COLUMNS})
    if not inbox.run_count:
        say("There are no runs, and so no alerts.")
        return
    text = f"{count_of(len(rows), noun)}; `kernwatch alerts ID` shows one."
    if not rows:
        text = f"No {noun}s." + " One run has nothing to be compared with." * (inbox.run_count == 1)
    if any(alert.workloads for alert in inbox.alerts):
        text += f" {ONLY_TRACKED}"
    if inbox.unknown_fork:
        text += (
            " The branch's fork is unknown, so it inherits no history; --repo on a run shows it."
        )
    if inbox.other_branches:
        text += f" --branch shows those of {', '.join(inbox.other_branches[:5])}."
    say(f"{text} The newest run is of {inbox.newest_run:%Y-%m-%d %H:%M} UTC.")


def _print_alert(detail: "AlertDetail") -> None:
    alert, record = detail.alert, detail.record
    place = f"{alert.project} {alert.branch} {_commits(record)} on {alert.device}"
    facts = f"{alert.kind}, {_ALERT_COLUMNS['state'](record)}; cause: {alert.cause}"
    lines = [alert.title, f"{facts}; {place}", *workload_lines(alert.workloads)]
    lines += ["", *alert.evidence]
    if alert.recovered_count:
        lines.append(f"{alert.recovered_count:,} of {alert.kernel_count:,} kernels have recovered.")
    for decision in detail.decisions:
        remark = " ".join(filter(None, (decision.note, decision.link)))
        lines.append(f"{decision.time[:16]} UTC, {decision.state}" + (remark and f": {remark}"))
    if record["reproduce"]:
        lines += ["", f"To run the first kernel again: {record['reproduce']}"]
    lines += [f"{purpose}: {command}" for purpose, command in detail.follow_ups.items()]
    print(printable("\n".join([*lines, record["url"], ""])))
    print_table(record["kernels"], KERNEL_COLUMNS)


_DECISION_COLUMNS: Columns = {
    "time (UTC)": lambda row: row["time"][:19].replace("T", " "),
    **as_they_are("state", "note", "link"),
}


def triage(
    alert_id: Annotated[str, Argument(metavar="ID", help="An alert's id, or the start of it.")],
    state: Annotated[
        str | None, Argument(metavar="[STATE]", help=f"One of {', '.join(TRIAGE_STATES)}.")
    ] = None,
    note: Annotated[str, Option(metavar="TEXT", help="Why.")] = "",
    link: Annotated[str, Option(metavar="URL", help="The issue or the pull request.")] = "",
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """Record a decision about an alert, and show all that were made about it."""
    from kernwatch.workflows.alerts import triage

    alert, decisions = triage(alert_id, state, make_context(db), note=note, link=link)
    print_records([vars(decision) for decision in decisions], output_format, _DECISION_COLUMNS)
    say(f"{alert.id} is {alert.state}: {alert.title}")
