"""`kernwatch import`"""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from kernwatch.cli.options import (
    Db,
    Format,
    Naming,
    open_store,
    refresh_alerts,
    require_lasting_store,
)
from kernwatch.cli.output import Columns, print_records, say
from kernwatch.errors import InputError, KernwatchError
from kernwatch.formats.buckets import public_address
from kernwatch.model.dtypes import parse_dtype
from kernwatch.model.metric import count_of
from kernwatch.model.run import parse_commit, parse_date
from kernwatch.ops import parse_problem
from kernwatch.settings import load_settings

if TYPE_CHECKING:
    from kernwatch.formats.foreign.sheet import Hints
    from kernwatch.store.database import Store
    from kernwatch.workflows.importing import Report

_COUNTS = ("read", "stored", "known", "summaries", "refused", "results", "suspect", "failed")
_COLUMNS: Columns = {
    "file": itemgetter("file"),
    "format": itemgetter("format"),
    ">read": itemgetter("read"),
    ">stored": itemgetter("stored"),
    ">known": lambda row: row["known"] or None,
    ">summaries": lambda row: row["summaries"] or None,
    ">refused": itemgetter("refused"),
    ">suspect": itemgetter("suspect"),
    ">failed": lambda row: row["failed"] or None,
    "run": lambda row: "".join(row["runs"]) if len(row["runs"]) < 2 else f"{len(row['runs'])} runs",
}
_LONGEST_TABLE = 50
_NOT_PRINTED = ("passed_over", "left", "why_not_whole")
_SOME_REFUSED = (
    "The rows named above were refused, and only those. Mend them and import again; no row is "
    "stored twice."
)


@dataclass(frozen=True)
class Describing:
    """What files do not say."""

    device: Annotated[
        str | None, Option(metavar="NAME", help="The device that ran them, such as MI300X.")
    ] = None
    backend: Annotated[
        str | None, Option(metavar="NAME", help="The backend. [default: by the file's name]")
    ] = None
    problem: Annotated[str | None, Option(metavar="ID", help="What iree-benchmark-module ran.")] = (
        None
    )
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
        Literal["tflops", "ms"] | None, Option(help="Triton: the unit of a provider's column.")
    ] = None


def import_(
    sources: Annotated[
        list[str], Argument(metavar="PATH...", help="Files, folders, zip files or bucket URLs.")
    ],
    naming: Naming,
    describing: Describing,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would be stored.")] = False,
    db: Db = None,
    output_format: Format = "table",
) -> None:
    """Store run files and other tools' results. Importing them again changes nothing.

    It reads iree-kernel-benchmark, rocm-gemm-benchmark, dispatch_profiler, Triton's perf_report
    and tune_gemm, iree-benchmark-module, rocblas-bench, hipblaslt-bench, and tables in the columns
    of `kernwatch export`. A folder named DATE.sha_SHA.timestamp_EPOCH gives its commit and date.
    Of what `kernwatch publish` wrote, it fetches only the runs that are new and whole. If it
    refuses a row or a file, it stores the rest and exits with 2.
    """
    from kernwatch.formats.foreign.labels import Defaults
    from kernwatch.model.run import DEFAULT_BRANCH, DEFAULT_PROJECT
    from kernwatch.store.database import Store
    from kernwatch.workflows.importing import Importer, scratch_store

    hints, settings = _hints(naming, describing), load_settings()
    defaults = Defaults(settings.project or DEFAULT_PROJECT, settings.branch or DEFAULT_BRANCH)
    reports: list[Report] = []
    with ExitStack() as cleanup:
        if dry_run:
            store = cleanup.enter_context(scratch_store(Store(settings.store_path(db))))
        else:
            require_lasting_store(db)
            store = open_store(db)
        # Whatever stops the import, the user is told what was stored before it.
        cleanup.callback(_summarise, reports, output_format, dry_run)
        for report in Importer(store, hints, defaults, journal=not dry_run).run(sources):
            reports.append(report)
            if len(reports) % 500 == 0 and not report.left:
                say(f"{len(reports):,} files so far.")
    adopted, damaged = (False, []) if dry_run else _adopt_logbooks(store, sources)
    if adopted or (not dry_run and any(report.results for report in reports)):
        refresh_alerts(store)
    _require_success(reports, sources)
    if damaged:
        raise InputError(
            f"{damaged[0]} is damaged, so the store lacks {count_of(len(damaged), 'decision')}; "
            "all else is stored. Mend or delete such lines, and import again."
        )


def _adopt_logbooks(store: "Store", sources: list[str]) -> tuple[bool, list[str]]:
    """A store's journal folder brings its decisions. Gives whether any did, and damaged lines."""
    from kernwatch.store.events import adopt_decisions

    found, damaged = False, []
    for folder in (Path(source, store.logbook_folder.name) for source in sources):
        if os.path.isdir(folder) and folder.resolve() != store.logbook_folder:  # noqa: PTH112
            gained, lines = adopt_decisions(store, folder)
            damaged += lines
            if gained["triage"] or gained["hiding"]:
                found, notes = True, count_of(gained["triage"], "triage note")
                say(f"Took {notes} and {count_of(gained['hiding'], 'hiding mark')} from {folder}.")
    return found, damaged


def _hints(naming: Naming, describing: Describing) -> "Hints":
    from kernwatch.formats.foreign.sheet import Hints

    values = vars(naming) | vars(describing)
    for name, value in values.items():
        if isinstance(value, str) and not value.strip():
            raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
    for name, parse in (("commit", parse_commit), ("date", parse_date), ("dtype", parse_dtype)):
        values[name] = values[name] and parse(values[name])
    if describing.problem:
        parse_problem(describing.problem)
    return Hints(**values)


def _summarise(reports: list["Report"], output_format: str, dry_run: bool) -> None:
    from kernwatch.workflows.importing import remarks

    for line in remarks(reports):
        say(line)
    files = [report for report in reports if not (report.passed_over or report.left)]
    records = [
        {key: value for key, value in vars(report).items() if key not in _NOT_PRINTED}
        | {"error": report.error and str(report.error)}
        for report in files
    ]
    if output_format == "table":
        records = [record for record in records if not record["error"]]
        if len(records) > _LONGEST_TABLE:
            records = [record for record in records if record["refused"]]
    print_records(records, output_format, _COLUMNS)
    if any(report.read for report in files):
        say(_totals(files, dry_run))
    elif not files and any(report.left for report in reports):
        say("Nothing new to store.")


def _totals(reports: list["Report"], dry_run: bool) -> str:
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
    files = count_of(sum(not report.error for report in reports), "file")
    text = f"{count_of(total['read'], 'row')} read from {files}: {', '.join(parts)}, "
    text += f"{total['refused']:,} refused."
    if total["suspect"]:
        text += f" Suspect, and so left out of means and alerts: {total['suspect']:,}."
    if total["failed"]:
        text += f" Failed or invalid: {total['failed']:,}."
    return text + (" This was a dry run: nothing has changed." if dry_run else "")


def _require_success(reports: list["Report"], sources: list[str]) -> None:
    """Anything refused fails the command, so that cron learns of it."""
    from kernwatch.workflows.importing import which_files

    errors: dict[str, list[str]] = {}
    for report in reports:
        if report.error:
            errors.setdefault(str(report.error), []).append(report.file)
        elif report.refused and not report.stored + report.known:
            errors.setdefault("Every row was refused.", []).append(report.file)
        elif report.refused:
            errors.setdefault(_SOME_REFUSED, []).append(report.file)
    if errors:
        kinds = (type(r.error) for r in reports if r.error and not isinstance(r.error, InputError))
        kind: type[KernwatchError] = next(kinds, InputError)
        raise kind("\n".join(f"{which_files(files, 3)}: {why}" for why, files in errors.items()))
    if not any(report.runs or report.stored or report.known or report.left for report in reports):
        shown = [public_address(source) if "://" in source else source for source in sources]
        raise InputError(f"There are no results in {which_files(shown, 3)}.")
