"""`kernwatch import`, `export`, `publish`, `notify`, `comment` and `dashboard`"""

import os
import socket
import sys
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from kernwatch import paths
from kernwatch.cli.compare import SideOptions
from kernwatch.cli.options import Db, Format, Names, Naming, Reading, Selecting, make_context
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
from kernwatch.errors import InputError, JobError
from kernwatch.model.metric import count_of, format_time, three_digits

if TYPE_CHECKING:
    from kernwatch.workflows.import_reports import Report

_COUNTS = (
    *("read", "stored", "known", "summaries", "omitted", "refused"),
    *("results", "suspect", "failed"),
)
_IMPORT_COLUMNS: Columns = {
    "file": itemgetter("file"),
    "format": itemgetter("format"),
    ">read": itemgetter("read"),
    ">stored": itemgetter("stored"),
    ">known": lambda row: row["known"] or None,
    ">summaries": lambda row: row["summaries"] or None,
    ">omitted": lambda row: row["omitted"] or None,
    ">refused": itemgetter("refused"),
    ">suspect": itemgetter("suspect"),
    ">failed": lambda row: row["failed"] or None,
    "run": lambda row: "".join(row["runs"]) if len(row["runs"]) < 2 else f"{len(row['runs'])} runs",
}
_RESULT_COLUMNS: Columns = {
    **as_they_are("problem", "backend"),
    "variant": variant_cell,
    "status": itemgetter("status"),
    ">time": lambda row: row["time_us"] and format_time(row["time_us"]),
    ">TFLOP/s": lambda row: row["tflops"] and three_digits(row["tflops"]),
    "suspect": itemgetter("suspect"),
}
_LONGEST_TABLE = 50
_MOST_FILES_SHOWN = 20
_EXPORT_COLUMNS: Columns = {
    name: itemgetter(name)
    for name in ("run", "commit", "device", "problem", "backend", "variant", "status", "time_us")
}


@dataclass(frozen=True)
class Describing:
    """What files do not say."""

    device: Annotated[
        str | None, Option(metavar="NAME", help="The device that ran them, such as MI300X.")
    ] = None
    backend: Annotated[
        str | None, Option(metavar="NAME", help="The backend. [default: by the file's name]")
    ] = None
    problem: Annotated[
        str | None,
        Option(metavar="ID", help="What iree-benchmark-module ran: an id, or model-NAME."),
    ] = None
    dtype: Annotated[
        str | None, Option(metavar="TYPE", help="The input type, for a file that names none.")
    ] = None
    head_dim: Annotated[
        int | None, Option(metavar="N", min=1, help="Triton: the head size. [default: by name]")
    ] = None
    causal: Annotated[bool, Option("--causal", help="Triton: it ran with -causal.")] = False
    equal_seqlens: Annotated[
        bool, Option("--equal-seqlens", help="Triton: thd ran with -equal_seqlens.")
    ] = False
    unit: Annotated[
        Literal["tflops", "ns", "us", "ms", "s"] | None,
        Option(help="The unit of a column that names none."),
    ] = None


def import_(
    sources: Annotated[
        list[str], Argument(metavar="PATH...", help="Files, folders, zip files or bucket URLs.")
    ],
    naming: Naming,
    describing: Describing,
    repo: Annotated[
        Path | None,
        Option(metavar="DIR", help="A checkout, for each commit's date, ancestry and branch."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Store nothing, and show the first results.")
    ] = False,
    replace: Annotated[
        bool, Option("--replace", help="Store the files anew, and hide what they gave before.")
    ] = False,
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """Store run files and other tools' results. Importing them again changes nothing.

    It knows each format by its content: the output of benchmark tools for IREE, Triton, PyTorch,
    ROCm and CUDA, which docs/reference/import.md lists, and tables of your own as CSV or Markdown.
    Those have sizes and a time with its unit; or, for a whole model, name and one of time_us,
    time_ms and time_s. Try --dry-run first, to see how a file is understood.

    A folder named DATE.sha_SHA.timestamp_EPOCH gives its commit and date.
    Of what `kernwatch publish` wrote, it fetches only the runs that are new and whole. If it
    refuses a row or a file, it stores the rest and exits with 2.
    """
    from kernwatch.formats.foreign.sheet import Hints
    from kernwatch.workflows.importing import Import, import_files

    request = Import(sources, Hints(**vars(naming), **vars(describing)), dry_run, replace, repo)
    summarise = partial(_print_import, output_format=output_format, dry_run=dry_run)
    import_files(request, make_context(db), summarise).require_success()


def _print_import(reports: list["Report"], output_format: str, dry_run: bool) -> None:
    from kernwatch.workflows.import_reports import remarks

    for line in remarks(reports):
        say(line)
    files = shown = [report for report in reports if not report.skipped]
    if output_format == "table":
        shown = [report for report in files if not report.error]
        if len(shown) > _LONGEST_TABLE:
            shown = [report for report in shown if report.refused]
    print_records([report.record() for report in shown], output_format, _IMPORT_COLUMNS)
    if dry_run and output_format == "table":
        _print_first_results(files)
    if any(report.read for report in files):
        say(_import_totals(files, dry_run))
    elif not files and any(report.is_skipped_upload for report in reports):
        taken = any(report.correction == "new" for report in reports)
        say("No new results to store." if taken else "Nothing new to store.")


def _print_first_results(reports: list["Report"]) -> None:
    """Each night's folder has the same files, so only the first of each name and format."""
    kinds: dict[object, Report] = {}
    for report in (report for report in reports if report.first_results):
        kinds.setdefault((Path(report.file).name, report.format), report)
    for report in list(kinds.values())[:_MOST_FILES_SHOWN]:
        print(printable(f"\nThe first results of {report.file}, as understood:"))
        print_table([result._asdict() for result in report.first_results], _RESULT_COLUMNS)
    print(flush=True)
    if (more := len(kinds) - _MOST_FILES_SHOWN) > 0:
        say(f"--format json has those of {count_of(more, 'more file')}.")


def _import_totals(reports: list["Report"], dry_run: bool) -> str:
    total = {name: sum(getattr(report, name) for report in reports) for name in _COUNTS}
    runs = {run for report in reports if report.results for run in report.runs}
    stored = f"{total['stored']:,} {'would be stored' if dry_run else 'stored'}"
    if total["results"]:
        stored += f" as {count_of(total['results'], 'result')} in {count_of(len(runs), 'run')}"
    parts = [stored]
    if total["known"]:
        parts.append(f"{total['known']:,} already in the store")
    if total["summaries"]:
        parts.append(f"{total['summaries']:,} that only sum up others")
    if total["omitted"]:
        parts.append(f"{total['omitted']:,} omitted")
    files = count_of(sum(not report.error for report in reports), "file")
    text = f"{count_of(total['read'], 'row')} read from {files}: {', '.join(parts)}, "
    text += f"{total['refused']:,} refused."
    if total["suspect"]:
        text += f" Suspect, and so left out of means and alerts: {total['suspect']:,}."
    if total["failed"]:
        text += f" Failed or invalid: {total['failed']:,}."
    return text + (" This was a dry run: nothing has changed." if dry_run else "")


def export(
    selecting: Selecting,
    reading: Reading,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="PATH", help="Where to write. [default: stdout]"),
    ] = None,
    output_format: Annotated[
        Literal["csv", "json", "parquet", "iree-kernel-benchmark", "table"] | None,
        Option("--format", help="[default: by the ending of --output, or csv]"),
    ] = None,
    commit: Annotated[
        str | None, Option(metavar="SHA", help="A commit, a run's id or latest~N. [default: all]")
    ] = None,
    notes: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write the alerts' triage notes, as .csv or .json."),
    ] = None,
) -> None:
    """Write the stored results out. `kernwatch import` reads them back.

    In iree-kernel-benchmark's columns, each run, backend and op is a file, so --output is a folder
    unless the selection leaves only one.
    """
    from kernwatch.workflows.export import Export, export

    context = make_context(reading.db)
    scope, selection = reading.scope(context.settings), selecting.parse(context)
    request = Export(output or sys.stdout, output_format, scope, selection, commit, notes)
    print_records(export(request, context).records, "table", _EXPORT_COLUMNS)


def publish(
    url: Annotated[
        str, Argument(metavar="URL", help="A folder, s3://BUCKET/PATH or gs://BUCKET/PATH.")
    ],
    reading: Reading,
    commit: Annotated[
        str | None, Option(metavar="SHA", help="Every run of this commit, or of latest~N.")
    ] = None,
    run: Annotated[
        Names, Option(metavar="ID", help="These runs. [default: the one that ended last]")
    ] = None,
) -> None:
    """Upload a run with its CSVs, rooflines and HTML report. `kernwatch import URL` fetches it.

    The files go into DATE.sha_SHA.timestamp_EPOCH/. Runs whose upload to this URL failed earlier
    are sent too, and so is each `hide`, `unhide` and `amend` of a run that is there.
    """
    from kernwatch.workflows.publish import Publish, publish

    context = make_context(reading.db)
    ids = [name.strip() for text in run or () for name in text.split(",")]
    publish(Publish(url, reading.scope(context.settings), commit, ids), context)


def notify(
    reading: Reading,
    address: Annotated[str | None, Argument(metavar="[URL]", help="The same as --webhook.")] = None,
    url: Annotated[
        str | None,
        Option("--webhook", metavar="URL", help="The general webhook; also KERNWATCH_WEBHOOK."),
    ] = None,
    style: Annotated[
        Literal["slack", "workflow", "json"] | None,
        Option(help="Slack's blocks, a Slack workflow's text, or JSON. [default: by the address]"),
    ] = None,
    unconfirmed: Annotated[
        bool, Option("--unconfirmed", help="Do not wait until an alert is confirmed.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Print what would be sent.")] = False,
) -> None:
    """Post the new alerts to Slack or another webhook, each once.

    An alert is sent when it is confirmed, and again later if the sending failed. An overdue
    collector is an alert too. Owners with a webhook of their own get their alerts there instead,
    and hear when those recover or close.
    """
    from kernwatch.workflows.notify import Notify, notify

    context = make_context(reading.db)
    webhook = address if url is None else url
    request = Notify(reading.scope(context.settings), webhook, style, unconfirmed, dry_run)
    posts = notify(request, context)
    for post in posts if dry_run else ():
        print_json(post.message)
        say(f"{post.what} would be sent{post.whose}. This was a dry run.")


def comment(
    sides: SideOptions,
    selecting: Selecting,
    reading: Reading,
    repository: Annotated[
        str | None, Option(metavar="OWNER/NAME", help="[default: GITHUB_REPOSITORY]")
    ] = None,
    key: Annotated[
        str, Option(metavar="NAME", help="Each key has a comment of its own.")
    ] = "default",
    dry_run: Annotated[bool, Option("--dry-run", help="Print it, and post nothing.")] = False,
) -> None:
    """Put a comparison on its pull request, as one comment that is updated in place.

    It takes the sides as `compare` does, and its token from GITHUB_TOKEN. Where it may not post,
    as for a fork or in a merge queue, the report goes to the step summary.
    """
    from kernwatch.workflows.comment import Comment, comment

    context = sides.context(reading.db)
    request = Comment(sides.request(selecting, reading, context), repository, key, dry_run)
    print(comment(request, context) or "", end="")


def dashboard(
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=1, max=65535, help="The port.")] = 8501,
    sample: Annotated[bool, Option("--sample", help="Show the shipped sample runs.")] = False,
    db: Db = None,
) -> None:
    """Serve the pages, and their JSON under /api/."""
    from kernwatch.workflows.importing import sample_store

    if sample and db:
        raise InputError("--sample has a store of its own; leave out --db.")
    store = sample_store() if sample else make_context(db).open_store()
    with store.read():
        pass  # A file that is not a store is refused now, and not on the first page.
    try:
        socket.create_server((host, port), family=socket.getaddrinfo(host, port)[0][0]).close()
    except OSError as error:
        raise JobError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from error
    address = f"[{host}]" if ":" in host else host
    say(f"Serving {store.path} at http://{address}:{port} (Ctrl-C stops it).")
    # The other options are in .streamlit/config.toml, which `streamlit run app.py` reads too.
    options = {"server.address": host, "server.port": port, "logger.hideWelcomeMessage": "true"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "kernwatch.web", "run", str(paths.ROOT / "app.py"), *flags]
    os.execve(sys.executable, command, os.environ | {"KERNWATCH_DB": str(store.path)})
