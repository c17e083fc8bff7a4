"""The commands that read: runs, results, compare, alerts, triage, roofline and detect."""

import os
import sys
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from kernwatch.cli.options import Db, Format, Reading, Selecting, make_context
from kernwatch.cli.output import (
    Columns,
    Record,
    print_json,
    print_records,
    print_table,
    printable,
    say,
)
from kernwatch.errors import InputError, JobError
from kernwatch.model.alert import TRIAGE_STATES
from kernwatch.model.device import listed_devices
from kernwatch.model.kernel import DEFAULT_VARIANT
from kernwatch.model.labels import format_labels
from kernwatch.model.metric import count_of, format_noise, format_ratio, format_time, three_digits
from kernwatch.settings import checkout_proposal, load_settings
from kernwatch.workflows.context import Context

if TYPE_CHECKING:
    from kernwatch.report.comparison import ComparisonReport
    from kernwatch.workflows.alerts import AlertDetail, Inbox
    from kernwatch.workflows.compare import Compare

REGRESSION_STATUS = 1
SHOWN_ROWS = 20

Commit = Annotated[
    str | None,
    Option(metavar="SHA", help="A commit, tag, branch, run's id or latest~N. [default: latest]"),
]


def _as_they_are(*keys: str) -> Columns:
    return {key: itemgetter(key) for key in keys}


def _variant(row: Record) -> str | None:
    return row["variant"] if row["variant"] != DEFAULT_VARIANT else None


_RUN_COLUMNS: Columns = {
    "run": lambda row: row["run"],
    "date (UTC)": lambda row: row["date"][:16].replace("T", " "),
    **_as_they_are("project", "branch"),
    "commit": lambda row: row["commit"][:12],
    **_as_they_are("device", "kind", "state"),
    ">kernels": lambda row: row["kernels"],
    ">ok": lambda row: row["ok"] if row["kind"] != "built" else None,
    ">failed": lambda row: row["failed"],
    "amended from": lambda row: format_labels(row["amended_from"]),
    "hidden because": lambda row: row.get("hidden_reason"),
}


def runs(
    reading: Reading,
    hidden: Annotated[bool, Option("--hidden", help="List the hidden runs instead.")] = False,
    output_format: Format = "table",
) -> None:
    """List the stored runs, in the order of history."""
    from kernwatch.history.runs import RUN_KEYS, list_runs
    from kernwatch.report.records import to_records
    from kernwatch.workflows.amend import with_amendments
    from kernwatch.workflows.maintain import HIDDEN_KEYS, list_hidden

    context = make_context(reading.db)
    store, scope = context.open_store(for_reading=True), reading.scope(context.settings)
    others = list_hidden(store, scope)
    listed = others[[*RUN_KEYS, *HIDDEN_KEYS]] if hidden else list_runs(store, scope)[[*RUN_KEYS]]
    print_records(to_records(with_amendments(store, listed)), output_format, _RUN_COLUMNS)
    if hidden and others.empty:
        say("No run is hidden.")
    elif len(others) and not hidden:
        say(f"Left out: {count_of(len(others), 'hidden run')}, which --hidden lists.")


def _against_default(row: Record) -> str | None:
    return format_ratio(row["time_us"] / row["default_us"]) if row.get("default_us") else None


def _code(row: Record) -> str:
    stats = row["codegen"] or {}
    names = {"vgprs": "registers", "spills": "spills", "matrix_instructions": "matrix"}
    return ", ".join(
        f"{stats[key]} {name}" for key, name in names.items() if stats.get(key) is not None
    )


def _remark(row: Record) -> object:
    return row["reason"] or row["suspect"] or row["note"]


_RESULT_COLUMNS: Columns = {
    **_as_they_are("problem", "backend"),
    "variant": _variant,
    "status": lambda row: "suspect" if row["suspect"] else row["status"],
    ">time": lambda row: row["time_us"] and format_time(row["time_us"]),
    ">noise": lambda row: None if row["noise"] is None else f"±{row['noise']:.1%}",
    ">TFLOP/s": lambda row: row["tflops"] and three_digits(row["tflops"]),
    "against default": _against_default,
    "code": _code,
}


def results(
    selecting: Selecting,
    reading: Reading,
    commit: Commit = None,
    best: Annotated[bool, Option("--best", help="Only the fastest variant of each sweep.")] = False,
    output_format: Format = "table",
) -> None:
    """Show the results of a commit: one row for each kernel and run."""
    from kernwatch.history.results import commit_results, metric_units
    from kernwatch.report.records import result_records
    from kernwatch.report.style import metric_value

    context = make_context(reading.db)
    store, scope = context.open_store(for_reading=True), reading.scope(context.settings)
    runs, rows = commit_results(
        store, scope, selecting.parse(), commit, settings=context.settings, best=best
    )
    varying = _as_they_are(
        *(name for name in ("project", "device", "run") if rows[name].nunique() > 1)
    )
    units = metric_units(store)

    def metrics(row: Record) -> str:
        values = row["metrics"].items()
        return ", ".join(f"{name} {metric_value(own, units.get(name, ''))}" for name, own in values)

    columns = {**varying, **_RESULT_COLUMNS, "metrics": metrics, "remark": _remark}
    print_records(result_records(rows), output_format, columns)
    if output_format == "table" and not runs.empty:
        devices = ", ".join(runs["device"].unique())
        say(f"{count_of(len(rows), 'result')} of {runs['commit'].iloc[0][:12]} on {devices}.")
        if best and rows.empty:
            say(
                "No problem has times of two variants. Collect with --sweep on a GPU, or --variant."
            )


@dataclass(frozen=True)
class SideOptions:
    base: Annotated[
        str | None,
        Argument(
            metavar="[BASE]", help="A commit, tag, branch, run's id, latest~N, or result file."
        ),
    ] = None
    head: Annotated[
        str | None, Argument(metavar="[HEAD]", help="The same, for the side under test.")
    ] = None
    pr: Annotated[
        int | None,
        Option(metavar="N", min=1, help="The pull request. [default: that of the workflow]"),
    ] = None

    def context(self, db: Path | None) -> Context:
        """The checked-out branch cannot change these settings, which also name the store."""
        from kernwatch.cli.progress import ConsoleProgress

        settings = load_settings(checkout_proposal(self.base or "", self.head or ""))
        return Context(settings, db, ConsoleProgress())

    def request(self, selecting: Selecting, reading: Reading) -> "Compare":
        from kernwatch.history.runs import Scope
        from kernwatch.workflows.compare import Compare

        scope = Scope(reading.project, reading.branch, reading.device)
        return Compare(self.base, self.head, self.pr, scope, selecting.parse())


def _verdict(row: Record) -> str:
    if row.get("recovered"):
        return "recovered"
    if row["verdict"] == "worse":
        return "worse code"
    if row.get("gate") == "unchecked":
        return "unchecked"
    if row["verdict"] == "unclear" and row["explanation"] and not row["clock"]:
        return "new code"
    return str(row["verdict"])


_KERNEL_COLUMNS: Columns = {
    **_as_they_are("problem", "backend"),
    "variant": _variant,
    ">base": lambda row: row["base_us"] and format_time(row["base_us"]),
    ">head": lambda row: row["head_us"] and format_time(row["head_us"]),
    ">change": lambda row: row["ratio"] and format_ratio(row["ratio"]),
    ">noise": lambda row: row["noise"] and format_noise(row["noise"], row["short_history"]),
    "verdict": _verdict,
    "cause": lambda row: row["cause"] if row["verdict"] in ("slower", "faster", "broken") else None,
    "reason": itemgetter("reason"),
    "in the code": itemgetter("explanation"),
}


def compare(
    sides: SideOptions,
    selecting: Selecting,
    reading: Reading,
    fail_on_regression: Annotated[
        bool,
        Option(
            "--fail-on-regression",
            help="Exit with 1 on a regression, and with 3 unless every kernel was checked.",
        ),
    ] = False,
    fail_on_no_baseline: Annotated[
        bool | None,
        Option(
            "--fail-on-no-baseline/--allow-no-baseline",
            help="Exit with 3 if there is nothing to compare. [default: on when gating]",
            show_default=False,
        ),
    ] = None,
    every: Annotated[bool, Option("--all", help="List every kernel in the table.")] = False,
    output_format: Annotated[
        Literal["table", "json", "csv", "markdown"],
        Option("--format", help="How to print it. Markdown fits a pull request's comment."),
    ] = "table",
) -> None:
    """Compare two commits, or two result files with no store.

    With neither side, it compares a pull request's head with its merge base.
    """
    from kernwatch.report.markdown import comparison_markdown
    from kernwatch.report.records import comparison_record
    from kernwatch.workflows.compare import compare

    comparison = compare(sides.request(selecting, reading), sides.context(reading.db))
    if output_format == "markdown":
        print(comparison_markdown(comparison), end="")
    elif output_format == "table":
        _print_summary(comparison, every)
    else:
        record = comparison_record(comparison)
        if output_format == "json":
            print_json(record)
        else:
            print_records(record["rows"], output_format, _KERNEL_COLUMNS)
        for line in (comparison.verdict, *comparison.notes):
            say(line)
    if fail_on_regression:
        _require_checked(comparison)
    needs_baseline = fail_on_regression if fail_on_no_baseline is None else fail_on_no_baseline
    if needs_baseline and not comparison.has_baseline:
        raise JobError(
            f"There is no baseline. Measure the base on the same device as {comparison.head_label},"
            " or give --allow-no-baseline."
        )


def _require_checked(comparison: "ComparisonReport") -> None:
    from kernwatch.analysis.gate import UNCHECKED

    if comparison.has_regression:
        raise Exit(REGRESSION_STATUS)
    if comparison.gate != UNCHECKED:
        return
    reasons = list(comparison.unfinished)
    if count := sum(comparison.unchecked.values()):
        reasons += [f"{count_of(count, 'kernel')} could not be checked.", *comparison.fixes]
    raise JobError(" ".join(reasons) or "The head ran none of the selected kernels.")


def _print_summary(comparison: "ComparisonReport", every: bool) -> None:
    from kernwatch.report.markdown import left_out_sentence
    from kernwatch.report.records import row_records

    rows, several = comparison.rows, comparison.rows["device"].nunique() > 1
    lines = [comparison.verdict, f"{comparison.head_label} against {comparison.base_label}."]
    for finding in comparison.findings:
        where = f" on {finding.device}" if several else ""
        lines += ["", f"{finding.title}{where} (cause: {finding.cause})"]
        lines += [f"  {sentence}" for sentence in finding.evidence]
    print(printable("\n".join(lines)))
    shown = rows if every else rows[rows["verdict"] != "same"].head(SHOWN_ROWS)
    if len(shown):
        print()
        columns = {**(_as_they_are("device") if several else {}), **_KERNEL_COLUMNS}
        print_table(row_records(shown, "gate"), columns)
    hidden = rows.drop(shown.index)["verdict"].value_counts()
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in hidden.items())
    more = (
        counts
        and f"{count_of(len(rows) - len(shown), 'kernel')} not shown ({counts}); --all lists them."
    )
    closing = (more, left_out_sentence(comparison), *comparison.notes, comparison.url)
    print(printable("\n".join(["", *filter(None, closing)])))


def _commits(alert: Record) -> str:
    base, head = alert["base_commit"][:8], alert["commit"][:8]
    return str(head if base == head else f"{base}..{head}")


_ALERT_COLUMNS: Columns = {
    **_as_they_are("id", "kind"),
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
    from kernwatch.workflows import alerts as workflow

    context = make_context(reading.db)
    if alert_id:
        detail = workflow.alert_detail(alert_id, context)
        if output_format == "table":
            _print_alert(detail)
        else:
            print_records([detail.record], output_format, _ALERT_COLUMNS)
        return
    request = workflow.ListAlerts(reading.scope(context.settings), selecting.parse(), every)
    if output_format == "table":
        _print_inbox(workflow.inbox(request, context), "alert" if every else "open alert")
    else:
        print_records(workflow.alerts(request, context), output_format, _ALERT_COLUMNS)


def _print_inbox(inbox: "Inbox", noun: str) -> None:
    rows = [vars(alert) for alert in inbox.alerts]
    varying = (
        name for name in ("project", "branch", "device") if len({row[name] for row in rows}) > 1
    )
    print_records(rows, "table", {**_as_they_are("id", *varying), **_ALERT_COLUMNS})
    if not inbox.run_count:
        say("There are no runs, and so no alerts.")
        return
    text = f"{count_of(len(rows), noun)}; `kernwatch alerts ID` shows one."
    if not rows:
        text = f"No {noun}s." + " One run has nothing to be compared with." * (inbox.run_count == 1)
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
    lines = [alert.title, f"{facts}; {place}", "", *alert.evidence]
    if alert.recovered_count:
        lines.append(f"{alert.recovered_count:,} of {alert.kernel_count:,} kernels have recovered.")
    for decision in detail.decisions:
        remark = " ".join(filter(None, (decision.note, decision.link)))
        lines.append(f"{decision.time[:16]} UTC, {decision.state}" + (remark and f": {remark}"))
    if record["reproduce"]:
        lines += ["", f"To run the first kernel again: {record['reproduce']}"]
    lines += [f"{purpose}: {command}" for purpose, command in detail.follow_ups.items()]
    print(printable("\n".join([*lines, record["url"], ""])))
    print_table(record["kernels"], _KERNEL_COLUMNS)


_DECISION_COLUMNS: Columns = {
    "time (UTC)": lambda row: row["time"][:19].replace("T", " "),
    **_as_they_are("state", "note", "link"),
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


def roofline(
    selecting: Selecting,
    reading: Reading,
    plot: Annotated[Path, Option(metavar="OUT", help="The file to draw: .png, .svg or .html.")],
    files: Annotated[
        list[str] | None,
        Argument(metavar="[FILE]...", help="Result files to draw in place of the store."),
    ] = None,
    commit: Commit = None,
) -> None:
    """Draw a roofline, with each type under its own ceiling."""
    from kernwatch.workflows.roofline import DrawRoofline, draw_roofline

    context = make_context(reading.db)
    scope = reading.scope(context.settings)
    done = draw_roofline(DrawRoofline(plot, files or [], commit, scope, selecting.parse()), context)
    drawn, refused = done.roofline, done.refused_rows
    if drawn.left_out:
        say(f"Left out {count_of(drawn.left_out, 'kernel')} with no usable time or no FLOP count.")
    if drawn.without_peak:
        say(
            f"No ceiling for {', '.join(drawn.without_peak)} on {drawn.device}. Peaks are known "
            f"for --device {', '.join(listed_devices())}."
        )
    say(f"Drew {count_of(len(drawn.points), 'kernel')} into {plot}.")
    if refused:
        raise InputError(f"The chart lacks {count_of(refused, 'refused row')}, named above.")


_CHANGE_COLUMNS: Columns = {
    "series": itemgetter("series"),
    ">position": itemgetter("position"),
    ">change": lambda row: format_ratio(row["ratio"]),
}


def detect(
    file: Annotated[
        Path, Argument(metavar="FILE", help="A CSV of series,position,value[,group,machine].")
    ],
    output_format: Format = "table",
) -> None:
    """Run the alerts' detector on a history of times, with no store."""
    if "numpy" not in sys.modules:
        # The matrices are small, so more threads would only spin.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from kernwatch.analysis.detect.frames import detect_frame
    from kernwatch.formats.history import read_history

    history, min_change = read_history(file), load_settings().alerts.min_change
    try:
        changes = detect_frame(history, min_change)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if output_format == "csv" and changes.empty:
        print(",".join(changes.columns))
    print_records(changes.to_dict("records"), output_format, _CHANGE_COLUMNS)
    say(f"{count_of(len(changes), 'change')} in {history['series'].nunique():,} series.")
