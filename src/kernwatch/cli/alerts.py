"""`kernwatch alerts` and `triage`"""

from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from kernwatch.cli.compare import KERNEL_COLUMNS, workload_lines
from kernwatch.cli.options import Db, Format, Names, Reading, Selecting, make_context
from kernwatch.cli.output import (
    Columns,
    Record,
    as_they_are,
    print_records,
    print_table,
    printable,
    say,
)
from kernwatch.errors import InputError
from kernwatch.model.alert import TRIAGE_STATES, Assignment, Triage
from kernwatch.model.metric import count_of, format_time
from kernwatch.model.owners import NOBODY
from kernwatch.model.workload import ONLY_TRACKED

if TYPE_CHECKING:
    from kernwatch.workflows.alerts import AlertDetail, Inbox

SUSPECTS_IN_TERMINAL = 20


def _commits(alert: Record) -> str:
    base, head = (sha[:8] for sha in alert["bisected"] or (alert["base_commit"], alert["commit"]))
    return str(head if base == head else f"{base}..{head}")


_ALERT_COLUMNS: Columns = {
    **as_they_are("id", "kind"),
    "state": lambda alert: alert["state"] + ", unconfirmed" * (not alert["confirmed"]),
    "since": lambda alert: alert["date"][:10],
    "commits": _commits,
    "cause": itemgetter("cause"),
    "owner": lambda alert: ", ".join(alert["owners"]),
    "assignee": itemgetter("assignee"),
    ">lost": lambda alert: format_time(lost) if (lost := alert["time_lost_us"]) > 0 else None,
    "title": itemgetter("title"),
    "workload": lambda alert: next((own.sentence for own in alert["workloads"]), None),
    "in the code": itemgetter("explanation"),
}
_SUSPECT_COLUMNS: Columns = {
    "commit": lambda row: row["commit"][:8],
    **as_they_are("author", "subject"),
    "pull request": lambda row: row["pull_request_url"] or row["pull_request"],
}


def alerts(
    selecting: Selecting,
    reading: Reading,
    alert_id: Annotated[
        str | None, Argument(metavar="[ID]", help="Show this alert, with its evidence and kernels.")
    ] = None,
    every: Annotated[bool, Option("--all", help="Add the closed alerts.")] = False,
    owner: Annotated[
        Names, Option(metavar="NAME", help="Those with a kernel of this owner's.")
    ] = None,
    unowned: Annotated[
        bool, Option("--unowned", help=f"Those with no owner; the same as --owner {NOBODY}.")
    ] = False,
    assignee: Annotated[
        Names, Option(metavar="NAME", help=f"Those assigned to this person, or to `{NOBODY}`.")
    ] = None,
    issue: Annotated[
        bool, Option("--issue", help="With an ID: print the link to a filled-in bug report.")
    ] = False,
    output_format: Annotated[
        Literal["table", "json", "csv", "markdown", "html"],
        Option("--format", help="Markdown and HTML, a file that works offline, need an ID."),
    ] = "table",
) -> None:
    """List the open and acknowledged alerts, up to date with everything stored."""
    from kernwatch.alerts.people import People
    from kernwatch.workflows import alerts as workflow

    context = make_context(reading.db)
    if alert_id:
        detail = workflow.alert_detail(alert_id, context)
        if issue:
            print(_issue_url(detail))
        elif output_format == "html":
            from kernwatch.workflows.alert_file import alert_html

            print(alert_html(detail.alert.id, context))
        elif output_format == "markdown":
            print(detail.markdown, end="")
        elif output_format == "table":
            _print_alert(detail)
        else:
            print_records([detail.record], output_format, _ALERT_COLUMNS)
        return
    if issue or output_format not in ("table", "json", "csv"):
        flag = "--issue" if issue else f"--format {output_format}"
        raise InputError(f"{flag} is for one alert. Give its id, which `kernwatch alerts` lists.")
    people = People((*(owner or ()), *[NOBODY] * unowned), tuple(assignee or ()))
    scope, selection = reading.scope(context.settings), selecting.parse(context)
    request = workflow.ListAlerts(scope, selection, every, people)
    if output_format == "table":
        noun, which = "alert" if every else "open alert", " for this filter" * (people != People())
        _print_inbox(workflow.inbox(request, context), noun, which)
    else:
        print_records(workflow.alerts(request, context), output_format, _ALERT_COLUMNS)


def _issue_url(detail: "AlertDetail") -> str:
    from kernwatch.report.issue import OF_THE_CODE

    alert = detail.alert
    if url := detail.record["issue_url"]:
        return str(url)
    if alert.kind not in OF_THE_CODE:
        raise InputError(f"The alert {alert.id} is of the kind {alert.kind}, so it is no bug.")
    raise InputError(
        f"The repository of {alert.project} is not known. Store a run with --repo DIR, a checkout "
        "that has a remote, or set KERNWATCH_SOURCE_URL."
    )


def _print_inbox(inbox: "Inbox", noun: str, which: str) -> None:
    rows = [vars(alert) for alert in inbox.alerts]
    varying = (
        name for name in ("project", "branch", "device") if len({row[name] for row in rows}) > 1
    )
    print_records(rows, "table", {**as_they_are("id", *varying), **_ALERT_COLUMNS})
    if not inbox.run_count:
        say("There are no runs, and so no alerts.")
        return
    text = f"{count_of(len(rows), noun)}{which}; `kernwatch alerts ID` shows one."
    if not rows:
        text = f"No {noun}s{which}."
        text += " One run has nothing to be compared with." * (inbox.run_count == 1)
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
    from kernwatch.report import suspects

    alert, record = detail.alert, detail.record
    place = f"{alert.project} {alert.branch} {_commits(vars(alert))} on {alert.device}"
    place = "; ".join([place, *suspects.people(alert)])
    facts = f"{alert.kind}, {_ALERT_COLUMNS['state'](record)}; cause: {alert.cause}"
    lines = [alert.title, f"{facts}; {place}", *workload_lines(alert.workloads)]
    lines += ["", *alert.evidence]
    if alert.recovered_count:
        lines.append(f"{alert.recovered_count:,} of {alert.kernel_count:,} kernels have recovered.")
    print(printable("\n".join([*lines, *map(_history_line, detail.history)])))
    if alert.suspects:
        print(f"\n{suspects.heading(alert)}:")
        print_table(record["suspects"][:SUSPECTS_IN_TERMINAL], _SUSPECT_COLUMNS)
        if rest := suspects.left_out(alert, SUSPECTS_IN_TERMINAL):
            ends = "..".join(sha[:12] for sha in suspects.ends(alert))
            print(printable(f"{rest} `git log --first-parent {ends}` lists them all."))
    lines = [""] * bool(alert.suspects or record["reproduce"])
    if record["reproduce"]:
        lines.append(f"To run the first kernel again: {record['reproduce']}")
    lines += [f"{purpose}: {command}" for purpose, command in detail.follow_ups.items()]
    if record["issue_url"]:
        lines.append(f"To open an issue: kernwatch alerts {alert.id} --issue")
    print(printable("\n".join([*lines, record["url"], ""])))
    print_table(record["kernels"], KERNEL_COLUMNS)


def _history_line(one: Triage | Assignment) -> str:
    remark = " ".join(filter(None, (one.note, one.link if isinstance(one, Triage) else "")))
    by = one.by and f" by {one.by}"
    return f"{one.time[:16]} UTC, {_what(one)}{by}" + (remark and f": {remark}")


def _what(one: Triage | Assignment) -> str:
    return one.state if isinstance(one, Triage) else f"assigned to {one.assignee or 'nobody'}"


_DECISION_COLUMNS: Columns = {
    "time (UTC)": lambda row: row["time"][:19].replace("T", " "),
    **as_they_are("state", "by", "note", "link"),
}


def triage(
    alert_id: Annotated[str, Argument(metavar="ID", help="An alert's id, or the start of it.")],
    state: Annotated[
        str | None, Argument(metavar="[STATE]", help=f"One of {', '.join(TRIAGE_STATES)}.")
    ] = None,
    note: Annotated[str, Option(metavar="TEXT", help="Why.")] = "",
    link: Annotated[str, Option(metavar="URL", help="The issue or the pull request.")] = "",
    by: Annotated[
        str | None,
        Option(metavar="NAME", help="Who decides. [default: git's or the system's user]"),
    ] = None,
    assign: Annotated[
        str | None, Option(metavar="NAME", help=f"Assign it to this person, or to `{NOBODY}`.")
    ] = None,
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """Record a decision about an alert or assign it, and show all its decisions."""
    from kernwatch.workflows.alerts import history_of, triage

    context = make_context(db)
    alert, decisions = triage(
        alert_id, state, context, note=note, link=link, by=by, assignee=assign
    )
    records = [vars(decision) for decision in decisions]
    if output_format == "table":
        history = history_of(alert, context)
        records = [{"link": "", **vars(one), "state": _what(one)} for one in history]
    print_records(records, output_format, _DECISION_COLUMNS)
    assigned = alert.assignee and f", and assigned to {alert.assignee}"
    say(f"{alert.id} is {alert.state}{assigned}: {alert.title}")
