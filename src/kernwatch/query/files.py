"""Looking at result files without keeping them: they are read into a store that is thrown away."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.formats.foreign.labels import UNKNOWN_DEVICE, Defaults
from kernwatch.formats.foreign.sheet import Hints, MissingFlagError
from kernwatch.model.hashing import digest
from kernwatch.query.importing import Importer, Report, remarks, scratch_store
from kernwatch.query.runs import Scope, list_runs
from kernwatch.store.database import Store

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

    @property
    def refused_rows(self) -> int:
        return sum(self.refused)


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
