"""Lines: the runs whose times may be in one series."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from kernwatch.analysis.grid import Grid, GridCells, grid_of_nights, grid_of_sides
from kernwatch.history.results import with_records
from kernwatch.history.runs import main_line, tracked, tracked_if_any
from kernwatch.model.kernel import digest
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Connection, Store
from kernwatch.store.history import read_cells
from kernwatch.store.queries import read_runs

# By project, each known commit's first parent.
Parents = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Line:
    """The runs of one branch on one device, of one kind and method, in the order of history."""

    project: str
    branch: str
    device: str
    kind: str
    method: int
    runs: pd.DataFrame = field(repr=False)

    @property
    def key(self) -> str:
        return digest(self.project, self.branch, self.device, self.kind, self.method)[:12]


def list_lines(store: Store, runs: pd.DataFrame) -> list[Line]:
    grouped = load_reachable(store, tracked_if_any(runs)).groupby(
        ["project", "branch", "device", "kind", "method"]
    )
    return [
        Line(project, branch, device, kind, int(method), own)
        for (project, branch, device, kind, method), own in grouped
    ]


def main_branches(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs on each project's main branch."""
    return pd.concat([runs[:0], *(main_line(own) for _, own in tracked(runs).groupby("project"))])


def load_parents(connection: Connection, runs: pd.DataFrame) -> Parents:
    return {name: read_parents(connection, name) for name in runs["project"].unique()}


def load_ancestry(store: Store) -> tuple[pd.DataFrame, Parents]:
    """Every run, and the parents of the commits."""
    with store.read() as connection:
        runs = read_runs(connection)
        return runs, load_parents(connection, runs)


def load_reachable(store: Store, runs: pd.DataFrame) -> pd.DataFrame:
    with store.read() as connection:
        parents = load_parents(connection, runs)
    return without_orphans(runs, parents)


def without_orphans(runs: pd.DataFrame, parents: Parents) -> pd.DataFrame:
    """Leaves out the commits that a force-push took off their branch."""
    keep = pd.Series(True, index=runs.index)
    for (project, _), own in tracked(runs).groupby(["project", "branch"]):
        if parents[project]:
            commits = own.sort_values(["started", "run_key"])["commit"].unique().tolist()
            keep[own.index] = ~own["commit"].isin(_orphans(commits, parents[project]))
    return runs[keep]


def ancestors(commit: str, parents: Mapping[str, str]) -> Iterator[str]:
    """The commit and its first parents, the nearest first."""
    seen: set[str] = set()
    step: str | None = commit
    while step is not None and step not in seen:
        yield step
        seen.add(step)
        step = parents.get(step)


def _orphans(commits: list[str], parents: Mapping[str, str]) -> set[str]:
    """`commits` are in the order in which they were first measured.

    Each becomes the tip, unless it is an ancestor of the tip: that is a backfill. Those that fork
    from the last tip's ancestors are orphans. Of a commit with no known tie, nothing is assumed.
    """
    current: dict[str, None] = {}
    for commit in commits:
        if commit in parents and commit not in current:
            new = []
            for step in ancestors(commit, parents):
                if step in current:
                    while next(reversed(current)) != step:
                        current.popitem()
                    break
                new.append(step)
            else:
                if current:
                    continue
            current |= dict.fromkeys(reversed(new))
    return {
        commit
        for commit in commits
        if commit not in current and any(step in current for step in ancestors(commit, parents))
    }


def load_cells(connection: Connection, runs: pd.DataFrame, problem: str | None = None) -> GridCells:
    cells = read_cells(connection, runs["run_key"], problem)
    return replace(cells, kernels=with_records(connection, cells.kernels))


def load_grid(store: Store, runs: pd.DataFrame, problem: str | None = None) -> Grid:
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
