"""Lines: the runs whose times may stand in one series."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from kernwatch.analysis.grid import Grid, make_grid, night_of_runs
from kernwatch.history.runs import main_line, tracked, tracked_if_any
from kernwatch.model.kernel import digest
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Store
from kernwatch.store.history import read_cells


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
    grouped = without_orphans(store, tracked_if_any(runs)).groupby(
        ["project", "branch", "device", "kind", "method"]
    )
    return [
        Line(project, branch, device, kind, int(method), own)
        for (project, branch, device, kind, method), own in grouped
    ]


def main_branches(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs on each project's main branch."""
    return pd.concat([runs[:0], *(main_line(own) for _, own in tracked(runs).groupby("project"))])


def trunk_of(store: Store, runs: pd.DataFrame) -> pd.DataFrame:
    """The history that comparisons take their noise from."""
    return without_orphans(store, main_line(tracked(runs)))


def without_orphans(store: Store, runs: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the commits that a force-push took off their branch."""
    with store.read() as connection:
        parents = {name: read_parents(connection, name) for name in runs["project"].unique()}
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


def load_grid(store: Store, runs: pd.DataFrame, problem: str | None = None) -> Grid:
    """Some runs of a line, with a point for each night."""
    with store.read() as connection:
        cells = read_cells(connection, runs["run_key"], problem)
    points = night_of_runs(cells, runs)
    return make_grid(cells, runs, points, int(points.max(initial=-1)) + 1)


def load_sides(store: Store, *sides: pd.DataFrame) -> Grid:
    """A point for each side. They may be empty, but share no run."""
    runs = pd.concat(sides)
    with store.read() as connection:
        cells = read_cells(connection, runs["run_key"])
    points = np.repeat(np.arange(len(sides)), [len(side) for side in sides])
    return make_grid(cells, runs, points, len(sides))
