"""Publishing runs to a folder or a bucket."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from kernwatch.errors import InputError
from kernwatch.formats.csv_writer import write_csv
from kernwatch.formats.export_writer import SCHEMA, write_as_csv
from kernwatch.formats.published import RUN_FILE
from kernwatch.formats.runfile import packed
from kernwatch.history.baselines import usual_sides
from kernwatch.history.compare import Comparison, compare_commits, row_records
from kernwatch.history.export import export_tables
from kernwatch.history.runs import Scope, list_runs
from kernwatch.history.trends import load_roofline
from kernwatch.model.kernel import digest
from kernwatch.model.run import RunData
from kernwatch.model.selection import Selection
from kernwatch.ops import OPS
from kernwatch.report.roofline import lay_out, roofline_png
from kernwatch.report.run_page import Chart, run_page
from kernwatch.report.style import OP_NAMES
from kernwatch.store.database import Store

# The runs that are still to be published, noted beside the store under a hash of the address.


@dataclass(frozen=True)
class Unsent:
    """A file for each run, so that several publishers need no lock."""

    store: Store
    key: str

    @property
    def _folder(self) -> Path:
        return self.store.journal_folder / ".unsent" / self.key

    def add(self, runs: Iterable[str]) -> None:
        for run in runs:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / digest(run)).touch()

    def among(self, runs: Iterable[str]) -> list[str]:
        noted = {note.name for note in self._folder.glob("*")}
        return [run for run in runs if digest(run) in noted] if noted else []

    def remove(self, runs: Iterable[str]) -> None:
        for run in runs:
            (self._folder / digest(run)).unlink(missing_ok=True)


# The files that `publish` sends for one run.


def run_files(store: Store, name: str, parts: list[RunData]) -> dict[str, bytes]:
    """By their plain names. The run file comes first, as it matters most."""
    runs = list_runs(store, Scope())
    own = runs[runs["run"] == name]
    if own.empty:
        raise InputError(f"The run {name} is hidden. `kernwatch unhide` brings it back.")
    results = pa.concat_tables([SCHEMA.empty_table(), *export_tables(store, own, Selection())])
    files = {RUN_FILE: packed(parts)} | _by_op(results)
    comparison = _comparison(store, own.iloc[0])
    if comparison:
        write_csv(row_records(comparison.rows), text := io.StringIO())
        files["compare.csv"] = text.getvalue().encode()
    charts = _rooflines(store, own) if own["ok"].any() else {}
    files |= {f"roofline_{subject}.png": chart.png for subject, chart in charts.items()}
    page = run_page(store, own, results.to_pandas(), comparison, [*dict.fromkeys(charts.values())])
    return files | {"report.html": page.encode()}


def _by_op(results: pa.Table) -> dict[str, bytes]:
    files = {}
    for op in OPS:
        if len(rows := results.filter(pc.field("op") == op)):
            write_as_csv([rows], text := io.StringIO())
            files[f"results_{op}.csv"] = text.getvalue().encode()
    return files


def _comparison(store: Store, run: pd.Series) -> Comparison | None:
    scope = Scope(run["project"], device=run["device"])
    base, head = usual_sides(store, scope, run["run"])
    return compare_commits(store, scope, Selection(), base, head) if base else None


def _rooflines(store: Store, own: pd.DataFrame) -> dict[str, Chart]:
    """Combined, by op and by type. Selections with the same kernels share one drawing."""
    whole = load_roofline(store, own, Selection())
    if whole.points.empty:
        return {}
    run = own.iloc[0]
    source = f"{run['project']} {run['commit'][:8]}"
    if pd.notna(run["pull_request"]):
        source += f", pull request {int(run['pull_request'])}"
    subjects = [("combined", "All kernels", whole.points)]
    subjects += [(op, OP_NAMES[op], whole.points[whole.points["op"] == op]) for op in OPS]
    subjects += [(name, name, whole.points[whole.points["dtype"] == name]) for name in whole.dtypes]
    drawn: dict[tuple[int, ...], Chart] = {}
    charts = {}
    for subject, heading, points in subjects:
        if (kernels := tuple(points.index)) and kernels not in drawn:
            peaks = [peak for peak in whole.peaks if peak.dtype in set(points["dtype"])]
            ops = ", ".join(OP_NAMES[op] for op in OPS if op in set(points["op"]))
            picture = lay_out(replace(whole, points=points, peaks=peaks), f"{ops} · {source}")
            drawn[kernels] = Chart(heading, picture.title, roofline_png(picture))
        if kernels:
            charts[subject] = drawn[kernels]
    return charts
