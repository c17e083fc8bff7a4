"""The results of runs, narrowed by a selection."""

import json
from typing import Any

import pandas as pd

from kernwatch.backends.registry import BUILT_IN
from kernwatch.errors import unknown
from kernwatch.formats.suites import named_problems
from kernwatch.model.kernel import DEFAULT_VARIANT, usual_name
from kernwatch.model.problem import parse_problem
from kernwatch.model.selection import Selection
from kernwatch.query.records import to_records
from kernwatch.query.runs import LATEST, Scope, find_runs, list_runs
from kernwatch.store import queries
from kernwatch.store.database import Store

RESULT_KEYS = (
    *("run", "date", "project", "branch", "commit", "device", "clock", "toolchain", "backend"),
    *("variant", "tags", "status", "reason", "time_us", "tflops", "suspect", "code_hash"),
    *("codegen", "note", "noise", "settled", "samples_us", "device_kernels", "card"),
)


def load_results(
    store: Store, runs: pd.DataFrame, selection: Selection, *, detail: bool = False
) -> pd.DataFrame:
    """One row for each kernel and run."""
    with store.read() as connection:
        require_known_backends(selection, queries.read_names(connection, "backend"))
        results = queries.read_results(connection, runs["run_key"], detail=detail)
    return select_rows(results, selection)


def commit_results(
    store: Store, scope: Scope, selection: Selection, commit: str | None, *, best: bool = False
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs of a commit, by default the latest, and their results in detail."""
    runs = list_runs(store, scope)
    if commit or not runs.empty:
        runs = find_runs(runs, commit or LATEST)
    rows = load_results(store, runs, selection, detail=True)
    return runs, best_variants(rows) if best else rows


def require_known_backends(selection: Selection, stored: list[str]) -> None:
    for backend in selection.backend:
        if backend not in (*BUILT_IN, *stored):
            raise unknown("backend", backend, (*BUILT_IN, *stored))


def require_known_names(store: Store, selection: Selection) -> None:
    """A misspelt name beside a sound one would quietly leave kernels out."""
    asked = {
        "variant": ([usual_name(name) for name in selection.variant], "variant FROM kernels"),
        "problem": (list(selection.problem), "problem FROM kernels"),
        "tag": (list(selection.tag), "unnest(tags) FROM results"),
    }
    with store.read() as connection:
        require_known_backends(selection, queries.read_names(connection, "backend"))
        for kind, (names, source) in asked.items():
            rows = connection.execute(f"SELECT DISTINCT {source}").fetchall() if names else []
            if missing := [name for name in names if (name,) not in rows]:
                raise unknown(kind, missing[0], (name for (name,) in rows))


def select_rows(rows: pd.DataFrame, selection: Selection) -> pd.DataFrame:
    """`rows` has problem, op, dtype, tags, backend and variant."""
    keep = pd.Series(True, index=rows.index)
    for column in ("op", "dtype", "problem", "backend"):
        if wanted := getattr(selection, column):
            keep &= rows[column].isin(wanted)
    if selection.variant:
        keep &= rows["variant"].isin([usual_name(name) for name in selection.variant])
    if (problems := named_problems(selection)) is not None:
        keep &= rows["problem"].isin([problem.id for problem in problems])
    if tags := set(selection.tag):
        keep &= rows["tags"].map(lambda own: not tags.isdisjoint(own)).astype(bool)
    return rows[keep]


def usable(results: pd.DataFrame) -> pd.DataFrame:
    """The rows whose time may enter a ratio, a mean or a chart."""
    return results[(results["status"] == "ok") & results["suspect"].isna()]


def best_variants(results: pd.DataFrame) -> pd.DataFrame:
    """The fastest variant of each sweep in each run, with `default_us` beside it."""
    sweep = ["run_key", "problem", "backend", "clock"]
    timed = usable(results)
    timed = timed[timed.groupby(sweep)["variant"].transform("size") > 1]
    default = timed.loc[timed["variant"] == DEFAULT_VARIANT, [*sweep, "time_us"]]
    best = timed.loc[timed.groupby(sweep)["time_us"].idxmin()]
    return best.merge(default.rename(columns={"time_us": "default_us"}), on=sweep, how="left")


def result_records(results: pd.DataFrame) -> list[dict[str, Any]]:
    """The JSON of `kernwatch results`, from rows loaded with `detail`."""
    of_sweeps = ("default_us",) if "default_us" in results else ()
    records = with_problem_keys(results, (*RESULT_KEYS, *of_sweeps))
    for record in records:
        record["toolchain"] = json.loads(record["toolchain"])
        record["codegen"] = json.loads(record["codegen"] or "null")
        record["samples_us"] = [round(sample, 3) for sample in record["samples_us"]]
    return records


def with_problem_keys(rows: pd.DataFrame, keys: tuple[str, ...]) -> list[dict[str, Any]]:
    """Each row as the keys of its problem, followed by `keys`."""
    return [
        parse_problem(record["problem"]).columns() | record
        for record in to_records(rows[["problem", *keys]])
    ]
