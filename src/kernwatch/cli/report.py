"""`kernwatch report`"""

from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from kernwatch.cli.options import Names, Reading, Selecting, make_context
from kernwatch.cli.output import as_they_are, print_json, print_table, printable

if TYPE_CHECKING:
    from kernwatch.report.document import Document


def report(
    selecting: Selecting,
    reading: Reading,
    since: Annotated[
        str,
        Option(metavar="WHEN", help="The period's length, such as 36h or 2w, or its first day."),
    ] = "7d",
    until: Annotated[
        str | None, Option(metavar="DATE", help="Its last day, or its end. [default: now]")
    ] = None,
    owner: Annotated[
        Names, Option(metavar="NAME", help="Only the alerts and the kernels of this owner.")
    ] = None,
    output_format: Annotated[
        Literal["table", "markdown", "json", "html"],
        Option("--format", help="How to print it. HTML is one file that works offline."),
    ] = "table",
) -> None:
    """Report on a period: its alerts and decisions, its net change, and its missing nights."""
    from kernwatch.report.document import document_markdown
    from kernwatch.report.links import page_url
    from kernwatch.report.offline import offline_html
    from kernwatch.report.period import period_document, period_record
    from kernwatch.workflows.report import ReportRequest, report

    context = make_context(reading.db)
    settings = context.settings
    scope, selection = reading.scope(settings), selecting.parse(context)
    found = report(ReportRequest(since, until, scope, selection, tuple(owner or ())), context)
    record, document = period_record(found, settings=settings), period_document(found)
    if output_format == "json":
        print_json(record)
    elif output_format == "html":
        print(offline_html(document))
    elif output_format == "markdown":
        print(document_markdown(document, page_url("", {}, settings=settings)), end="")
    else:
        _print_document(document)
        print(f"\n{record['url']}".rstrip())


def _print_document(document: "Document") -> None:
    _print_line(document.title)
    _print_line(document.subject)
    for section in document.sections:
        print()
        _print_line(section.heading)
        for line in section.lines:
            _print_line(" ".join(words.text for words in line))
        names = {name: name.removeprefix("<").lower() for name in section.columns}
        rows = [{names[name]: row[name].text for name in names} for row in section.rows]
        print_table(rows, as_they_are(*names.values()))
        _print_line(section.closing)


def _print_line(text: str) -> None:
    if text:
        print(printable(" ".join(text.split())))
