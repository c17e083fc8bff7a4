"""Finding a pull request's runs, and the results that a commit not yet stored is held against."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from kernwatch.errors import InputError
from kernwatch.model.run import Measurement, Run
from kernwatch.model.selection import Selection
from kernwatch.query.baselines import known_commit
from kernwatch.query.code import to_measurements
from kernwatch.query.lines import ancestors
from kernwatch.query.results import load_results
from kernwatch.query.runs import LATEST, Scope, find_runs, list_runs, tracked
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Store


@dataclass(frozen=True)
class Baseline:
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
    return str(own.sort_values(["started", "run_key"])["commit"].iloc[-1])


def head_facts(store: Store, commit: str) -> tuple[str, int | None]:
    """A measured commit's date, and the number of the pull request that it was measured for."""
    own = find_runs(list_runs(store, Scope()), commit)
    numbers = own["pull_request"].dropna().astype(int).tolist()
    return f"{own['commit_date'].iloc[-1]:%Y-%m-%dT%H:%M:%SZ}", numbers[-1] if numbers else None


def descends_from(store: Store, commit: str, ancestor: str) -> bool:
    """As far as the store knows."""
    projects = list_runs(store, Scope())["project"].unique()
    with store.read() as connection:
        known = [read_parents(connection, project) for project in projects]
    return any(ancestor in ancestors(commit, parents) for parents in known)


def stored_commit(store: Store, project: str, reference: str) -> str:
    """The full SHA of `latest~N`, of a run, or of a commit that the store has heard of."""
    runs = _of_project(store, project)
    if reference.startswith(LATEST) or (runs["run"] == reference).any():
        return str(find_runs(tracked(runs), reference)["commit"].iloc[0])
    with store.read() as connection:
        return known_commit(runs, read_parents(connection, project), reference)


def nearest_baseline(store: Store, head: Run, line: Sequence[str]) -> Baseline | None:
    """`line` is a commit and some of its ancestors; the store may know of more."""
    runs = tracked(_of_project(store, head.revision.project))
    alike = runs[["device", "kind", "method"]] == [head.device, head.kind, head.method]
    runs = runs[alike.all(axis=1) & (runs["commit"] != head.revision.commit)]
    with store.read() as connection:
        parents = read_parents(connection, head.revision.project)
    measured = set(runs["commit"])
    for back, commit in enumerate([*line[:-1], *ancestors(line[-1], parents)]):
        if commit in measured:
            results = load_results(store, runs[runs["commit"] == commit], Selection(), detail=True)
            return Baseline(commit, back, to_measurements(results))
    return None


def _of_project(store: Store, project: str) -> pd.DataFrame:
    runs = list_runs(store, Scope())
    return runs[runs["project"] == project]
