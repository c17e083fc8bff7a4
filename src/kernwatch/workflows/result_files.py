"""Reading and comparing result files in a store that is then thrown away."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kernwatch.errors import InputError, JobError
from kernwatch.formats.foreign.sheet import Hints, MissingFlagError
from kernwatch.history.baselines import match_files
from kernwatch.history.compare import across_flags, compare_matches, load_matches
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.kernel import digest
from kernwatch.model.metric import TIME
from kernwatch.model.selection import Selection
from kernwatch.report.comparison import ComparisonReport, describe_comparison
from kernwatch.settings import Settings
from kernwatch.store.database import Store
from kernwatch.store.workloads import read_workloads
from kernwatch.workflows.import_reports import Report, remarks
from kernwatch.workflows.importing import Importer, scratch_store


@dataclass(frozen=True)
class OpenFiles:
    store: Store
    # For each argument, its rows of `list_runs`.
    runs: list[pd.DataFrame]
    # Lines to print: what was assumed, and which rows were refused.
    notes: list[str]
    # For each argument, how many of its rows were refused.
    refused: list[int]


@contextmanager
def open_files(
    sources: Sequence[str | Path], *, device: str | None = None, backend: str | None = None
) -> Iterator[OpenFiles]:
    """Each source is a file, folder, archive or URL; one with no results is an InputError.

    A file that names no device is on an unknown one, and one that names no commit gets a
    placeholder, which is not for showing.
    """
    hints = Hints(device=device, backend=backend, lenient=True)
    with scratch_store() as store:
        names: list[list[str]] = []
        reports: list[Report] = []
        refused: list[int] = []
        for number, source in enumerate(map(str, sources)):
            earlier = {name for own in names for name in own}
            importer = Importer(
                store, hints, journal=False, closed=earlier, any_commit=digest(number)
            )
            own = list(importer.run([source]))
            _require_results(source, own)
            names.append([name for report in own for name in report.runs])
            reports += own
            refused.append(sum(report.refused for report in own))
        runs = list_runs(store, Scope())
        each = [runs[runs["run"].isin(own)] for own in names]
        yield OpenFiles(store, each, remarks(reports), refused)


def _require_results(source: str, reports: list[Report]) -> None:
    for report in reports:
        if isinstance(report.error, MissingFlagError):
            raise InputError(f"{report.file} needs `kernwatch import`. {report.error}")
        if report.error:
            kind = InputError if isinstance(report.error, InputError) else JobError
            raise kind(f"{report.file}: {report.error}")
    if not any(report.runs for report in reports):
        refusals = (f" {why[0].upper()}{why[1:]}" for report in reports for why in report.refusals)
        raise InputError(f"{source} holds no result that can be read.{next(refusals, '')}")


def compare_files(
    base: str,
    head: str,
    selection: Selection,
    device: str | None,
    settings: Settings,
    metric: str = TIME.name,
) -> ComparisonReport:
    """Each side is whatever `kernwatch import` reads. Its `base` and `head` are these names."""
    # A file's name may name no backend, or two different ones.
    backend = selection.backend[0] if len(selection.backend) == 1 else None
    with open_files([base, head], device=device, backend=backend) as files:
        old, new = files.runs
        for name, runs in ((base, old), (head, new)):
            if (count := runs["commit"].nunique()) > 1:
                raise InputError(
                    f"{name} holds {count} commits. Store it with `kernwatch import`, and then "
                    "compare two of them."
                )
        if old["run"].isin(new["run"]).any():
            raise InputError(f"{base} and {head} hold the same run. Give two different ones.")
        matched = match_files(old, new, (base, head))
        with files.store.read() as connection:
            paired = [across_flags(data) for data in load_matches(connection, matched, selection)]
            workloads = read_workloads(connection)
    loaded, variants = [data for data, _ in paired], {pair for _, own in paired for pair in own}
    flags = [f"{head}'s {new} is held against {base}'s {old}." for old, new in sorted(variants)]
    comparison = compare_matches(
        matched,
        loaded,
        selection,
        settings.alerts,
        head_refused_rows=files.refused[1] > 0,
        metric=metric,
    )
    remarks = [*flags, *files.notes, *settings.notes]
    return describe_comparison(comparison, settings, workloads, remarks)
