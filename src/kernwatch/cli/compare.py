"""`kernwatch compare`, and printing and gating a comparison."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from kernwatch.cli.options import Reading, Selecting
from kernwatch.cli.output import (
    Columns,
    as_they_are,
    print_json,
    print_records,
    print_table,
    printable,
    say,
    variant_cell,
)
from kernwatch.errors import JobError
from kernwatch.model.metric import TIME, count_of
from kernwatch.model.workload import ONLY_TRACKED, WorkloadChange, format_calls
from kernwatch.report import cells
from kernwatch.settings import checkout_proposal, load_settings
from kernwatch.workflows.context import Context

if TYPE_CHECKING:
    from kernwatch.report.comparison import ComparisonReport
    from kernwatch.workflows.compare import Compare

REGRESSION_STATUS = 1
SHOWN_ROWS = 20

MetricName = Annotated[
    str,
    Option(
        metavar="NAME",
        help="In place of the time: compile_s, binary_bytes, idle_us, or a backend's own.",
        show_default=False,
    ),
]
FailOnRegression = Annotated[
    bool,
    Option(
        "--fail-on-regression",
        help="Exit with 1 on a regression, and with 3 unless every kernel was checked.",
    ),
]
Every = Annotated[bool, Option("--all", help="List every kernel in the table.")]
ComparisonFormat = Annotated[
    Literal["table", "json", "csv", "markdown", "html"],
    Option("--format", help="Markdown fits a pull request's comment; HTML is one offline file."),
]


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

    def request(self, selecting: Selecting, reading: Reading, context: Context) -> "Compare":
        from kernwatch.history.runs import Scope
        from kernwatch.workflows.compare import Compare

        scope = Scope(reading.project, reading.branch, reading.device)
        return Compare(self.base, self.head, self.pr, scope, selecting.parse(context))


KERNEL_COLUMNS: Columns = {
    **as_they_are("problem", "backend"),
    "variant": variant_cell,
    ">calls": lambda row: row.get("calls") and format_calls(row["calls"]),
    ">base": lambda row: cells.side_text(row, "base"),
    ">head": lambda row: cells.side_text(row, "head"),
    ">change": cells.change_text,
    ">noise": cells.noise_text,
    ">95% interval": cells.interval_text,
    ">threshold": cells.threshold_text,
    "verdict": cells.verdict_text,
    "cause": lambda row: row["cause"] if row["verdict"] in ("slower", "faster", "broken") else None,
    "reason": itemgetter("reason"),
    "in the code": itemgetter("explanation"),
    "remark": cells.remark_text,
}


def compare(
    sides: SideOptions,
    selecting: Selecting,
    reading: Reading,
    metric: MetricName = TIME.name,
    fail_on_regression: FailOnRegression = False,
    fail_on_no_baseline: Annotated[
        bool | None,
        Option(
            "--fail-on-no-baseline/--allow-no-baseline",
            help="Exit with 3 if there is nothing to compare. [default: on when gating]",
            show_default=False,
        ),
    ] = None,
    every: Every = False,
    output_format: ComparisonFormat = "table",
) -> None:
    """Compare two commits, or two result files with no store.

    With neither side, it compares a pull request's head with its merge base.
    """
    from kernwatch.workflows.compare import compare

    context = sides.context(reading.db)
    request = replace(sides.request(selecting, reading, context), metric=metric)
    comparison = compare(request, context)
    print_comparison(comparison, output_format, every)
    needs_baseline = fail_on_regression if fail_on_no_baseline is None else fail_on_no_baseline
    if fail_on_regression:
        require_checked(comparison)
    if needs_baseline and not comparison.has_baseline:
        raise JobError(
            f"There is no baseline. Measure the base on the same device as {comparison.head_label},"
            " or give --allow-no-baseline."
        )


def print_comparison(comparison: "ComparisonReport", output_format: str, every: bool) -> None:
    from kernwatch.report.markdown import comparison_markdown
    from kernwatch.report.records import comparison_record

    if output_format == "markdown":
        print(comparison_markdown(comparison), end="")
    elif output_format == "html":
        from kernwatch.report.documents import comparison_document
        from kernwatch.report.offline import offline_html

        print(offline_html(comparison_document(comparison)))
        say(comparison.verdict)
    elif output_format == "table":
        _print_summary(comparison, every)
    else:
        record = comparison_record(comparison)
        if output_format == "json":
            print_json(record)
        else:
            print_records(record["rows"], output_format, KERNEL_COLUMNS)
        for line in (comparison.verdict, *comparison.notes):
            say(line)


def require_checked(comparison: "ComparisonReport") -> None:
    from kernwatch.analysis.gate import UNCHECKED

    if comparison.has_regression:
        raise Exit(REGRESSION_STATUS)
    if comparison.gate != UNCHECKED:
        return
    reasons = list(comparison.unfinished)
    if count := sum(comparison.unchecked.values()):
        reasons += [f"{count_of(count, 'kernel')} could not be checked.", *comparison.fixes]
    raise JobError(" ".join(reasons) or "The head ran none of the selected kernels.")


def workload_lines(changes: Sequence[WorkloadChange]) -> list[str]:
    return ["", *cells.workload_sentences(changes), ONLY_TRACKED] if changes else []


def _print_summary(comparison: "ComparisonReport", every: bool) -> None:
    from kernwatch.report.markdown import left_out_sentence
    from kernwatch.report.records import row_records
    from kernwatch.report.release import side_labels

    rows, several = comparison.rows, comparison.rows["device"].nunique() > 1
    base, head = side_labels(comparison)
    lines = [comparison.verdict, f"{head} against {base}."]
    lines += [""] * bool(comparison.standings)
    for own in comparison.standings:
        about = f"{own.heading} {own.lead} {own.alert or ''} {own.details} {own.link or ''}"
        lines.append(" ".join(about.split()))
    lines += workload_lines(comparison.workloads)
    for number, finding in enumerate(comparison.findings):
        where = f" on {finding.device}" if several else ""
        lines += ["", f"{finding.title}{where} ({comparison.cause_words(number)})"]
        lines += [f"  {sentence}" for sentence in finding.evidence]
    lines += ["", "Other metrics:"] * bool(comparison.metric_findings)
    for finding, fails in comparison.metric_findings:
        where = f" on {finding.device}" if several else ""
        lines.append(f"  {finding.title}{where} ({cells.gate_words(fails)})")
        lines += [f"    {sentence}" for sentence in finding.evidence if fails]
    print(printable("\n".join(lines)))
    shown = rows if every else rows[comparison.notable].head(SHOWN_ROWS)
    if len(shown):
        print()
        columns = {**(as_they_are("device") if several else {}), **KERNEL_COLUMNS}
        print_table(row_records(shown, "gate", "alert", "decision", "beyond"), columns)
    hidden = rows.drop(shown.index)["verdict"].value_counts()
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in hidden.items())
    more = (
        counts
        and f"{count_of(len(rows) - len(shown), 'kernel')} not shown ({counts}); --all lists them."
    )
    closing = (more, left_out_sentence(comparison), *comparison.notes, comparison.url)
    print(printable("\n".join(["", *filter(None, closing)])))
