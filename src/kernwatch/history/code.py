"""The stored results on the two sides of a change or of a pull request."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pandas as pd

from kernwatch.errors import InputError
from kernwatch.history.baselines import nearest_branch
from kernwatch.history.branches import Project, ancestors, load_history
from kernwatch.history.references import known_commit
from kernwatch.history.results import load_results, problem_results
from kernwatch.history.runs import (
    ALIKE,
    Scope,
    find_runs,
    is_latest,
    list_runs,
    one_project,
    tracked,
)
from kernwatch.model.alert import Alert
from kernwatch.model.kernel import KernelKey
from kernwatch.model.run import Measurement, Run, StoredResult
from kernwatch.model.selection import Selection
from kernwatch.store.database import Store
from kernwatch.store.queries import read_built_hashes, read_problem_records

_NEAR_RUNS = 16


@dataclass(frozen=True)
class CodeChange:
    """The results on the two sides of a change, from which its binaries can be found."""

    base: StoredResult
    head: StoredResult
    # The path of a user's kernel file. It is only to be shown, since a run file may name any.
    file: str | None = None


def alert_change(store: Store, alert: Alert, row: Any) -> CodeChange:
    """For a row of `alert_kernels`: its nearest results outside the alert's range."""
    project = _project(store, alert.project)
    runs = project.runs
    ends = [runs[runs["run"] == run] for run in (alert.base_run, alert.run)]
    if any(end.empty for end in ends):
        raise InputError(f"A run of the alert {alert.id} is hidden, or is now of another project.")
    first, last = (end.iloc[0] for end in ends)
    kept = runs.index.isin([first.name, last.name, *project.history(alert.branch).index])
    kept &= (runs[ALIKE] == last[ALIKE]).all(axis=1)
    runs, kernel = runs[kept], KernelKey(row.problem, row.backend, row.variant)

    def nearest(outward: pd.DataFrame, *, working: bool) -> pd.DataFrame:
        for part in (outward[:_NEAR_RUNS], outward[_NEAR_RUNS:]):
            results = _results(store, part, kernel)
            works = results["status"].isin(("ok", "built")) & results["suspect"].isna()
            if pd.notna(row.ratio) and pd.notna(row.clock):
                works &= results["clock"] == row.clock
            if len(found := results[works == working]):
                break
        return found

    earlier = (runs.index < last.name) & (runs["position"] <= first["position"])
    before = nearest(runs[earlier].iloc[::-1], working=True)
    after = nearest(runs[runs.index >= last.name], working=row.verdict != "broken")
    if before.empty or after.empty:
        raise InputError(f"The store no longer has both sides of {row.problem} in this alert.")
    return _change(store, before.iloc[-1], after.iloc[0])


def run_change(
    store: Store, base: pd.DataFrame, head: pd.DataFrame, kernel: KernelKey
) -> CodeChange | None:
    """The kernel's newest result among the runs of each side, if both have one."""
    sides = []
    for runs in (base, head):
        results = _results(store, runs, kernel)
        if results.empty:
            return None
        sides.append(results.iloc[-1])
    return _change(store, *sides)


def last_change(store: Store, runs: pd.DataFrame, kernel: KernelKey) -> CodeChange | None:
    """The last time that the kernel's code changed along `runs`, which are of one device."""
    with store.read() as connection:
        built = runs["run_key"].map(read_built_hashes(connection, kernel)).dropna()
    hashes = built.tolist()
    at = next((at for at in range(len(hashes) - 1, 0, -1) if hashes[at] != hashes[at - 1]), None)
    if not at:
        return None
    results = _results(store, runs.loc[built.index[at - 1 : at + 1]], kernel)
    return _change(store, results.iloc[0], results.iloc[1])


def _change(store: Store, base: pd.Series, head: pd.Series) -> CodeChange:
    with store.read() as connection:
        record = read_problem_records(connection, [head["problem"]]).get(head["problem"])
    return CodeChange(stored_result(base), stored_result(head), record.file if record else None)


def _results(store: Store, runs: pd.DataFrame, kernel: KernelKey) -> pd.DataFrame:
    """In the order of history, which is that of the index of `runs`."""
    results = problem_results(store, runs, kernel.problem)
    results = results[
        (results["backend"] == kernel.backend) & (results["variant"] == kernel.variant)
    ]
    places = runs[["run_key", "target", "position"]].assign(order=runs.index)
    return results.merge(places, on="run_key").sort_values("order")


def to_measurements(results: pd.DataFrame) -> list[Measurement]:
    """From rows that were loaded with `detail`. A code hash that proves nothing is dropped."""
    proven = results["code_hash_kind"].notna()
    results = results.assign(code_hash=results["code_hash"].where(proven))
    results = results[[item.name for item in fields(Measurement)]]
    records = results.astype(object).where(results.notna(), None).to_dict("records")
    for record in records:
        record |= {key: json.loads(record[key] or "null") for key in ("toolchain", "codegen")}
        record |= {key: own.tolist() for key, own in record.items() if isinstance(own, np.ndarray)}
    return [Measurement(**record) for record in records]


def stored_result(row: pd.Series) -> StoredResult:
    """From a row of `problem_results`, with its run's `target`."""
    (result,) = to_measurements(row.to_frame().T)
    target = row["target"] if pd.notna(row["target"]) else None
    return StoredResult(result, row["commit"], row["run"], target)


@dataclass(frozen=True)
class Baseline:
    """The results that a commit not yet stored is compared with."""

    commit: str
    # How many commits before the one that was asked for.
    back: int
    # In the order in which they were measured.
    results: list[Measurement]


def latest_head(store: Store, scope: Scope, number: int) -> str:
    """The commit of the pull request that was measured last."""
    runs = list_runs(store, scope)
    own = runs[runs["pull_request"].isin([number])]
    if own.empty:
        raise InputError(
            f"The store has no run of pull request #{number}. `kernwatch collect` in its workflow "
            "makes one."
        )
    one_project(own["project"].unique().tolist())
    return str(own.sort_values(["started", "run_key"])["commit"].iloc[-1])


def head_facts(store: Store, commit: str) -> tuple[str, int | None]:
    """A measured commit's date, and the number of the pull request that it was measured for."""
    own = find_runs(list_runs(store, Scope()), commit)
    numbers = own["pull_request"].dropna().astype(int).tolist()
    return f"{own['commit_date'].iloc[-1]:%Y-%m-%dT%H:%M:%SZ}", numbers[-1] if numbers else None


def descends_from(store: Store, commit: str, ancestor: str) -> bool:
    """As far as the store knows."""
    projects = load_history(store).projects.values()
    return any(ancestor in ancestors(commit, project.parents) for project in projects)


def stored_commit(store: Store, project: str, reference: str) -> str:
    """The full SHA of `latest~N`, of a run, or of a commit that the store knows."""
    own = _project(store, project)
    if is_latest(reference) or (own.runs["run"] == reference).any():
        return str(find_runs(tracked(own.runs), reference)["commit"].iloc[0])
    return known_commit(own, reference)


def nearest_baseline(store: Store, head: Run, line: Sequence[str]) -> Baseline | None:
    """`line` is a commit and some of its ancestors; the store may know of more."""
    project = _project(store, head.revision.project)
    runs, parents = project.runs, project.parents
    branches = {head.revision.branch} if head.revision.pull_request is None else set()
    alike = runs[ALIKE] == [head.device, head.kind, head.method]
    runs = tracked(runs[alike.all(axis=1) & (runs["commit"] != head.revision.commit)])
    measured = set(runs["commit"])
    for back, commit in enumerate([*line[:-1], *ancestors(line[-1], parents)]):
        if commit in measured:
            own = nearest_branch(runs[runs["commit"] == commit], project, branches)
            results = load_results(store, own, Selection(), detail=True)
            return Baseline(commit, back, to_measurements(results))
    return None


def _project(store: Store, name: str) -> Project:
    history = load_history(store)
    return history.projects.get(name) or Project(name, history.runs[:0], {})
