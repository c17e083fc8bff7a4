"""Reading and comparing result files without keeping them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from kernwatch.analysis.compare import judge_sides
from kernwatch.errors import InputError
from kernwatch.formats.foreign.labels import UNKNOWN_DEVICE, Defaults
from kernwatch.formats.foreign.sheet import Hints, MissingFlagError
from kernwatch.history.baselines import devices_lacking
from kernwatch.history.compare import Comparison, Sides, coverage_of, summarise
from kernwatch.history.lines import load_sides
from kernwatch.history.runs import Scope, list_runs
from kernwatch.model.kernel import digest
from kernwatch.model.selection import Selection
from kernwatch.settings import load_settings, unused_settings
from kernwatch.store.database import Store
from kernwatch.workflows.importing import Importer, Report, remarks, scratch_store

# Looking at result files without keeping them: they are read into a store that is thrown away.


__all__ = ["UNKNOWN_DEVICE", "OpenFiles", "open_files"]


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

    A file that names no device is on UNKNOWN_DEVICE, and one that names no commit gets a
    stand-in, which is not for showing.
    """
    hints = Hints(device=device, backend=backend, lenient=True)
    with scratch_store() as store:
        names: list[list[str]] = []
        reports: list[Report] = []
        refused: list[int] = []
        for number, source in enumerate(map(str, sources)):
            earlier = {name for own in names for name in own}
            importer = Importer(store, hints, Defaults(commit=digest(number)), False, earlier)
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
            raise type(report.error)(f"{report.file}: {report.error}")
    if not any(report.runs for report in reports):
        refusals = (f" {why[0].upper()}{why[1:]}" for report in reports for why in report.refusals)
        raise InputError(f"{source} holds no result that can be read.{next(refusals, '')}")


# Comparing two result files, with no store.


_ALIKE = ["device", "kind", "method"]


def compare_files(base: str, head: str, selection: Selection, device: str | None) -> Comparison:
    """Each side is whatever `kernwatch import` reads. Its `base` and `head` are these names."""
    # A file's name may not tell its backend, or tell two different ones.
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
        parts, pairs, notes = [], [], [*files.notes, *unused_settings()]
        for key, own in new.groupby(_ALIKE):
            alike = old[(old[_ALIKE] == list(key)).all(axis=1)]
            if alike.empty:
                notes.append(f"{base} has no {key[1]} run on {key[0]} by this method.")
            pairs.append((alike, own))
            grid = load_sides(files.store, alike, own)
            parts.append((key[0], judge_sides(grid, None, load_settings().alerts)))
        coverage = replace(coverage_of(files.store, pairs), only_base=devices_lacking(old, new))
        if files.refused[1] and any(judged.rows["gate"].isna().any() for _, judged in parts):
            lost = f"{head} lacks kernels of {base}, and rows of it were refused. Mend those."
            coverage = replace(coverage, unfinished=[*coverage.unfinished, lost])
        sides = Sides("files", base, head, (base, head), None)
        return summarise(files.store, sides, selection, parts, notes, coverage)
