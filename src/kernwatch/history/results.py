"""Stored results: as rows, as grids, and the names that they hold."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.analysis.grid import Grid, GridCells, grid_of_nights, grid_of_sides
from kernwatch.backends.registry import BUILT_IN
from kernwatch.errors import InputError, NotFoundError, unknown
from kernwatch.formats.kernel_files import file_ops
from kernwatch.formats.suites import named_ids
from kernwatch.history.references import load_references
from kernwatch.history.runs import LATEST, Scope, in_scope
from kernwatch.model.kernel import DEFAULT_VARIANT, KernelKey, usual_name
from kernwatch.model.problem import ProblemRecord
from kernwatch.model.run import Revision
from kernwatch.model.selection import Selection
from kernwatch.ops import op_names, parse_problem
from kernwatch.ops.files import is_of_file
from kernwatch.settings import Settings
from kernwatch.store import queries
from kernwatch.store.database import Connection, Store
from kernwatch.store.history import read_cells
from kernwatch.store.queries import read_stored_names


def load_results(
    store: Store, runs: pd.DataFrame, selection: Selection, *, detail: bool = False
) -> pd.DataFrame:
    """One row for each kernel and run. `detail` adds samples, logs, metrics and `record`."""
    with store.read() as connection:
        require_known_names(connection, selection)
        results = select_rows(
            queries.read_results(connection, runs["run_key"], detail=detail), selection
        )
        return with_records(connection, results) if detail else results


def commit_results(
    store: Store,
    scope: Scope,
    selection: Selection,
    commit: str | None,
    *,
    settings: Settings,
    best: bool = False,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs of a commit, by default the latest, and their results in detail."""
    references = load_references(store, settings)
    runs = in_scope(references.history.runs, scope)
    if commit or not runs.empty:
        runs = references.find(scope, commit or LATEST)
    rows = load_results(store, runs, selection, detail=True)
    return runs, best_variants(rows) if best else rows


def with_records(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """Adds `record`, the `ProblemRecord` of each row's problem."""
    records = queries.read_problem_records(connection, rows["problem"].unique().tolist())
    return rows.assign(record=rows["problem"].map(records))


def load_cells(
    connection: Connection,
    runs: pd.DataFrame,
    problem: str | Collection[str] | None = None,
    *,
    scatter: bool = False,
) -> GridCells:
    cells = read_cells(connection, runs["run_key"], problem, scatter=scatter)
    return replace(cells, kernels=with_records(connection, cells.kernels))


def load_grid(
    store: Store, runs: pd.DataFrame, problem: str | Collection[str] | None = None
) -> Grid:
    """Some runs of a line, with a point for each night."""
    with store.read() as connection:
        cells = load_cells(connection, runs, problem)
    return grid_of_nights(cells, runs)


def load_sides(connection: Connection, *sides: pd.DataFrame, problem: str | None = None) -> Grid:
    """A point for each side. They may be empty, but share no run."""
    runs = pd.concat(sides)
    cells = load_cells(connection, runs, problem)
    points = np.repeat(np.arange(len(sides)), [len(side) for side in sides])
    return grid_of_sides(cells, runs, points, len(sides))


def require_known_names(connection: Connection, selection: Selection) -> None:
    """An op, problem or backend must be stored or installed: a typo would look like no data."""
    for kind, installed in (("op", op_names), ("backend", lambda: BUILT_IN)):
        if names := getattr(selection, kind):
            _require_among(kind, names, {*read_stored_names(connection, kind), *installed()})
    for path in (path for path in selection.kernels if not path.expanduser().exists()):
        if not file_ops([path]) <= read_stored_names(connection, "op"):
            raise InputError(f"There is no kernel file {path}, and no stored op of its name.")
    if selection.problem:
        stored = queries.read_problem_records(connection, selection.problem)
        for problem in (problem for problem in selection.problem if problem not in stored):
            try:
                parse_problem(problem)
            except InputError:
                # Without an op's code, only its stored ids can show what was meant.
                if read_stored_names(connection, "op") - set(op_names()):
                    _require_among("problem", [problem], read_stored_names(connection, "problem"))
                raise


def require_stored_names(connection: Connection, selection: Selection) -> None:
    """For a verdict: a misspelt name beside a correct one would quietly leave kernels out."""
    require_known_names(connection, selection)
    variants = [usual_name(name) for name in selection.variant]
    asked = {"variant": variants, "problem": selection.problem, "tag": selection.tag}
    for kind, names in asked.items():
        if names:
            _require_among(kind, names, read_stored_names(connection, kind))
    for path in selection.kernels:
        if file_ops([path]).isdisjoint(read_stored_names(connection, "op")):
            raise InputError(f"No result is of {path}. Collect it with --kernels first.")


def _require_among(kind: str, names: Iterable[str], known: set[str]) -> None:
    if missing := [name for name in names if name not in known]:
        error = NotFoundError if kind == "variant" else InputError
        raise unknown(kind, missing[0], known, error=error)


def select_rows(rows: pd.DataFrame, selection: Selection) -> pd.DataFrame:
    """`rows` has problem, op, dtype, tags, backend and variant."""
    keep = pd.Series(True, index=rows.index)
    for column in ("op", "dtype", "problem", "backend"):
        if wanted := getattr(selection, column):
            keep &= rows[column].isin(wanted)
    if selection.variant:
        keep &= rows["variant"].isin([usual_name(name) for name in selection.variant])
    if selection.names_lists or selection.kernels:
        keep &= rows["problem"].isin([*named_ids(selection), *_of_files(rows, selection)])
    if tags := set(selection.tag):
        keep &= rows["tags"].map(lambda own: not tags.isdisjoint(own)).astype(bool)
    return rows[keep]


def _of_files(rows: pd.DataFrame, selection: Selection) -> list[str]:
    """The problems of its kernel files, by their stems alone: no file is run."""
    own = rows.loc[rows["op"].isin(file_ops(selection.kernels)), ["problem", "op"]]
    return [problem for problem, op in own.drop_duplicates().to_numpy() if is_of_file(problem, op)]


def usable(results: pd.DataFrame) -> pd.DataFrame:
    """The rows whose time may enter a ratio, a mean or a chart."""
    return results[(results["status"] == "ok") & results["suspect"].isna()]


def best_variants(results: pd.DataFrame) -> pd.DataFrame:
    """The fastest variant of each problem at each commit, with `default_us` beside it.

    The variants may be of several runs. Of repeats, the middle one counts.
    """
    sweep = ["project", "commit", "device", "problem", "backend", "clock"]
    timed = usable(results)
    times = timed.groupby([*sweep, "variant"])["time_us"]
    timed = timed[times.rank(method="first") == times.transform("size") // 2 + 1]
    timed = timed[timed.groupby(sweep)["variant"].transform("size") > 1]
    default = timed.loc[timed["variant"] == DEFAULT_VARIANT, [*sweep, "time_us"]]
    best = timed.loc[timed.groupby(sweep)["time_us"].idxmin()]
    return best.merge(default.rename(columns={"time_us": "default_us"}), on=sweep, how="left")


def reason_patterns(reasons: pd.Series) -> pd.Series:
    """Equal for the reasons that differ only in their numbers."""
    return reasons.str.replace(r"-?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?", "#", regex=True)


@dataclass(frozen=True)
class RunDetail:
    # What started each part of the run.
    origins: list[str]
    cards: list[dict[str, Any]]
    # By backend.
    versions: dict[str, dict[str, str]]
    drivers: list[str]
    clocks: list[str]
    # card, phase, time, and a column of times for each of `canary_names`.
    canaries: pd.DataFrame
    canary_names: list[str]
    # problem, op, backend, variant, device, status, failed, log, reason, and its `pattern`.
    troubles: pd.DataFrame


def run_detail(store: Store, run_key: int) -> RunDetail:
    with store.read() as connection:
        parts = queries.read_parts(connection, run_key)
        setups = queries.read_toolchains(connection, run_key)
        checkpoints = queries.read_checkpoints(connection, [run_key])
        troubles = queries.read_troubles(connection, [run_key])
    versions: dict[str, dict[str, str]] = {}
    for backend, toolchain in zip(setups["backend"], setups["toolchain"], strict=True):
        versions.setdefault(backend, {}).update(json.loads(toolchain))
    times = pd.DataFrame([json.loads(text) for text in checkpoints["canaries_us"]])
    return RunDetail(
        origins=_distinct(parts["origin"]),
        cards=[card for cards in parts["cards"] for card in json.loads(cards)],
        versions=versions,
        drivers=_distinct(setups["driver"]),
        clocks=_distinct(setups["clock"]),
        canaries=checkpoints[["card", "phase", "time"]].join(times.add_suffix("_us")),
        canary_names=list(times.columns),
        troubles=troubles.assign(pattern=reason_patterns(troubles["reason"])),
    )


def _distinct(texts: pd.Series) -> list[str]:
    return [text for text in texts.dropna().unique() if text]


def problem_runs(store: Store, problem: str) -> pd.DataFrame:
    """run_key, backend and variant of each of a problem's results."""
    with store.read() as connection:
        return queries.read_problem_runs(connection, problem)


def problem_results(store: Store, runs: pd.DataFrame, problem: str) -> pd.DataFrame:
    """With samples and logs; the fastest first."""
    with store.read() as connection:
        return queries.read_problem_results(connection, runs["run_key"], problem)


def code_history(store: Store, problem: str, backend: str, variant: str) -> pd.DataFrame:
    """A row for each time that a kernel's code changed, on any device; the newest first.

    The statistics of `codegen` are columns.
    """
    with store.read() as connection:
        builds = queries.read_builds(connection, problem, backend, variant)
    before = builds.groupby(["project", "branch", "device"])["code_hash"].shift()
    changes = builds[builds["code_hash"] != before].iloc[::-1].reset_index(drop=True)
    stats = pd.DataFrame([json.loads(text) for text in changes["codegen"].fillna("{}")])
    return changes.join(stats.drop(columns=changes.columns, errors="ignore"))


def sweep_winners(store: Store, runs: pd.DataFrame, selection: Selection) -> pd.DataFrame:
    """The best variant of each sweep, with its `ratio` to the default; the largest gain first."""
    best = best_variants(load_results(store, runs, selection))
    best = best.sort_values("date").drop_duplicates(["problem", "backend", "clock"], keep="last")
    return best.assign(ratio=best["time_us"] / best["default_us"]).sort_values("ratio")


def stored_problems(store: Store) -> pd.DataFrame:
    """problem, op, family, dtype, flops, tags, backends and variants; the largest first."""
    with store.read() as connection:
        return queries.read_problems(connection)


def file_kernels(
    store: Store, revision: Revision, device: str, op: str
) -> list[tuple[ProblemRecord, KernelKey]]:
    """Those that a kernel file had when it last loaded."""
    with store.read() as connection:
        keys = queries.read_file_kernels(connection, op, revision, device)
        records = queries.read_problem_records(connection, (key.problem for key in keys))
    return [(records[key.problem], key) for key in keys]


def metric_units(store: Store) -> dict[str, str]:
    with store.read() as connection:
        return {name: metric.unit for name, metric in queries.known_metrics(connection).items()}


def metric_history(store: Store, runs: pd.DataFrame, kernel: KernelKey) -> pd.DataFrame:
    """A row for each night of one line's `runs`: commit, date, run, and `metric:NAME`."""
    grid = load_grid(store, runs, kernel.problem)
    own = (grid.backends == kernel.backend) & (grid.kernels["variant"] == kernel.variant)
    values = np.fmax.reduce(grid.values[own.to_numpy()], axis=0, initial=np.nan)
    table = pd.DataFrame(values, columns=[f"metric:{metric.name}" for metric in grid.metrics])
    return grid.points[["commit", "date", "run"]].join(table)


def filter_names(problems: pd.DataFrame) -> dict[str, list[str]]:
    columns = {"op": "op", "dtype": "dtype", "backend": "backends", "tag": "tags"}
    return {
        name: sorted(problems[own].explode().dropna().unique()) for name, own in columns.items()
    }
