"""Which runs a question is about."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import pandas as pd

from kernwatch.errors import NotFoundError, unknown
from kernwatch.model.kernel import digest
from kernwatch.model.run import MAIN_BRANCHES
from kernwatch.store import queries
from kernwatch.store.commits import ambiguous, read_parents
from kernwatch.store.database import Connection, Store

LATEST = "latest"
RUN_KEYS = (
    *("run", "date", "project", "branch", "commit", "commit_date", "order_source", "device"),
    *("kind", "state", "host", "started", "finished", "shards", "planned", "kernels", "ok"),
    *("failed", "pull_request", "merge_base"),
)


@dataclass(frozen=True)
class Scope:
    """The filters that every reading command and page takes."""

    project: str | None = None
    branch: str | None = None
    device: str | None = None

    def with_default_project(self, project: str) -> "Scope":
        return replace(self, project=self.project or project or None)


def list_runs(store: Store, scope: Scope) -> pd.DataFrame:
    """Rows of the `run_summary` view, in the order of history."""
    with store.read() as connection:
        return in_scope(queries.read_runs(connection), scope)


def in_scope(runs: pd.DataFrame, scope: Scope) -> pd.DataFrame:
    """`runs` are all that the store has, so a name that none has is a mistake."""
    chosen = runs
    for column in ("project", "branch", "device"):
        if (wanted := getattr(scope, column)) and not runs.empty:
            names = runs[column].unique().tolist()
            matches = [name for name in names if name.lower() == wanted.lower()]
            if not matches:
                raise unknown(column, wanted, names, error=NotFoundError)
            chosen = chosen[chosen[column].isin([wanted] if wanted in names else matches)]
    return chosen


def tracked(runs: pd.DataFrame) -> pd.DataFrame:
    """The runs that are in a branch's history, which a pull request's are not."""
    return runs[runs["pull_request"].isna()]


def tracked_if_any(runs: pd.DataFrame) -> pd.DataFrame:
    """Runs that were narrowed to those of pull requests stay as they are."""
    return runs if runs["pull_request"].notna().all() else tracked(runs)


def main_line(runs: pd.DataFrame) -> pd.DataFrame:
    """Of several projects the one that ran last, and of several branches the main one."""
    if runs.empty:
        return runs
    runs = tracked_if_any(runs)
    runs = runs[runs["project"] == runs.loc[runs["run_key"].idxmax(), "project"]]
    mains = (name for name in MAIN_BRANCHES if (runs["branch"] == name).any())
    return runs[runs["branch"] == next(mains, runs.loc[runs["run_key"].idxmax(), "branch"])]


def find_runs(runs: pd.DataFrame, reference: str) -> pd.DataFrame:
    """The runs of one commit, by a unique start of its SHA or `latest~N`; or one run, by its id."""
    if runs.empty:
        raise NotFoundError(
            f"Unknown commit {reference!r}: there are no runs here. `kernwatch collect` or "
            "`kernwatch import` adds some."
        )
    if (runs["run"] == reference).any():
        return runs[runs["run"] == reference]
    if back := re.fullmatch(rf"{LATEST}(?:~(\d{{1,9}}))?", reference):
        line = main_line(runs)
        commits, steps = line["commit"].unique(), int(back[1] or 0)
        if steps >= len(commits):
            raise NotFoundError(
                f"There is no {reference}: the branch has only {len(commits)} measured."
            )
        return line[line["commit"] == commits[-1 - steps]]
    wanted, known = reference.strip().lower(), runs["commit"].unique().tolist()
    matches = [c for c in known if wanted and (c.startswith(wanted) or wanted.startswith(c))]
    if len(matches) > 1:
        raise ambiguous(reference, matches)
    if not matches:
        newest = ", ".join(commit[:12] for commit in reversed(known[-3:]))
        raise NotFoundError(
            f"Unknown commit {reference!r}: no run has it. The newest are {newest}; "
            "`kernwatch runs` lists all, and with --hidden those that are hidden."
        )
    return runs[runs["commit"] == matches[0]]


# Branches, and the lines of runs whose times may be in one series.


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
        runs = queries.read_runs(connection)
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
