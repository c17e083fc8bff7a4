"""Each branch's history: what it inherits up to its fork, and then its own runs.

A fork is known only from git's ancestry, or from a commit that both branches have.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernwatch.analysis.arrays import Array
from kernwatch.history.runs import ALIKE, Scope, in_scope, tracked
from kernwatch.model.kernel import digest
from kernwatch.model.run import MAIN_BRANCHES
from kernwatch.store.commits import read_parents
from kernwatch.store.database import Connection, Store
from kernwatch.store.queries import read_runs

# Each known commit's first parent.
Parents = Mapping[str, str]


@dataclass(frozen=True)
class Branch:
    """The arrays are places among the project's runs, in the order of history."""

    name: str
    # Without the commits that a force-push took off it.
    own: Array
    inherited: Array
    parent: "Branch | None" = None
    # The position of the last measured commit that it shares with its parent.
    fork: int = -1

    @property
    def rows(self) -> Array:
        return np.sort(np.concatenate([self.inherited, self.own]))

    @property
    def lineage(self) -> list[str]:
        """The branches that it inherits from, the nearest first."""
        return [self.parent.name, *self.parent.lineage] if self.parent else []


class Fork(NamedTuple):
    """The parent, and its last measured commit that the branch has. Both are None if unknown."""

    parent: str | None
    commit: str | None


@dataclass(frozen=True)
class Line:
    """The runs of one branch on one device, of one kind and method, in the order of history.

    Their times may be in one series. The column `inherited` marks those from before the fork.
    """

    project: str
    branch: str
    device: str
    kind: str
    method: int
    runs: pd.DataFrame = field(repr=False)
    fork: int = -1
    lineage: tuple[str, ...] = ()

    @cached_property
    def key(self) -> str:
        return self._key_on(self.branch)

    @property
    def parent_keys(self) -> list[str]:
        """Of the like lines that it would inherit from, the nearest first."""
        return [self._key_on(branch) for branch in self.lineage]

    def _key_on(self, branch: str) -> str:
        return digest(self.project, branch, self.device, self.kind, self.method)[:12]


class Project:
    """The branches of one project. Each is worked out when it is first asked for."""

    def __init__(self, name: str, runs: pd.DataFrame, parents: Parents) -> None:
        self.name, self.runs, self.parents = name, runs, parents
        self._tracked = own = tracked(runs)
        self._commits, self._positions = own["commit"].to_numpy(), own["position"].to_numpy()
        self._alike = own.groupby(ALIKE).ngroup().to_numpy()
        self._arrival = np.argsort(np.lexsort((own["run_key"], own["started"])))
        self._rows: dict[str, Array] = own.groupby("branch").indices
        # A branch inherits only from one before it here.
        self.branch_names = sorted(self._rows, key=self._seniority)
        self._branches: dict[str, Branch] = {}
        self._owners: dict[str, tuple[int, int]] | None = None

    def _seniority(self, name: str) -> tuple[bool, int, int]:
        rows = self._rows[name]
        return name not in MAIN_BRANCHES, self._positions[rows[0]], self._arrival[rows].min()

    @property
    def trunk(self) -> pd.DataFrame:
        """The history of the main branch, or else of the oldest."""
        names = [name for name in MAIN_BRANCHES if name in self._rows] + self.branch_names
        return self.history(names[0]) if names else self._tracked.assign(inherited=False)

    def history(self, name: str) -> pd.DataFrame:
        """On the devices that the branch has run on. Inherited runs take its name.

        A branch that only pull requests have inherits nothing.
        """
        if name not in self._rows:
            return self.runs[self.runs["branch"] == name].assign(inherited=False)
        branch = self._branch(name)
        rows = branch.rows
        rows = rows[np.isin(self._alike[rows], self._alike[branch.own])]
        return self._tracked.iloc[rows].assign(branch=name, inherited=~np.isin(rows, branch.own))

    def may_inherit(self, name: str) -> bool:
        return name in self.branch_names[1:]

    def lines(self, name: str) -> Iterator[Line]:
        branch = self._branch(name) if name in self._rows else None
        origin = (branch.fork, tuple(branch.lineage)) if branch else (-1, ())
        for (device, kind, method), runs in self.history(name).groupby(ALIKE):
            yield Line(self.name, name, device, kind, int(method), runs, *origin)

    def fork(self, name: str) -> Fork | None:
        """None for a branch that has no other to come from."""
        if name in MAIN_BRANCHES or not self.may_inherit(name):
            return None
        branch = self._branch(name)
        if branch.parent is None:
            return Fork(None, None)
        return Fork(branch.parent.name, self._commits[self._positions == branch.fork][0])

    def _branch(self, name: str) -> Branch:
        if name not in self._branches:
            rows = self._rows[name]
            commits = self._commits[rows[np.argsort(self._arrival[rows])]].tolist()
            lost = _orphans(list(dict.fromkeys(commits)), self.parents)
            own = rows[[commit not in lost for commit in self._commits[rows]]]
            self._branches[name] = self._with_inheritance(name, own)
        return self._branches[name]

    def _with_inheritance(self, name: str, own: Array) -> Branch:
        rank, seen = self.branch_names.index(name), set[str]()
        commits = self._commits[own[::-1]] if rank else []
        nearest = (next(self._measured_before(commit, rank, seen), None) for commit in commits)
        if not (forks := list(filter(None, nearest))):
            return Branch(name, own, own[:0])
        fork, owner, commit = max(forks)
        parent = self._branch(self.branch_names[owner])
        rows, stored = parent.rows, self._rows[parent.name]
        # A force-push may have taken the fork, and commits before it, off the parent.
        lost, last = [], -1
        for position, _, _ in self._measured_before(commit, rank, set()):
            if position in self._positions[rows]:
                last = position
                break
            lost.append(position)
        rows = np.union1d(
            rows[self._positions[rows] <= last], stored[np.isin(self._positions[stored], lost)]
        )
        # Where it has measured a commit itself, its own runs count.
        points = self._positions * (self._alike.max() + 1) + self._alike
        return Branch(name, own, rows[~np.isin(points[rows], points[own])], parent, fork)

    def _measured_before(
        self, commit: str, rank: int, seen: set[str]
    ) -> Iterator[tuple[int, int, str]]:
        """The commit and its ancestors, where a senior branch has them: position, branch, SHA."""
        owners = self._owners = self._owners or self._find_owners()
        for step in ancestors(commit, self.parents):
            if step in seen:
                return
            seen.add(step)
            if step in owners and owners[step][1] < rank:
                yield *owners[step], step

    def _find_owners(self) -> dict[str, tuple[int, int]]:
        """Each measured commit's position, and the most senior branch that has it."""
        owners: dict[str, tuple[int, int]] = {}
        of_main: set[str] = set()
        for rank, name in enumerate(self.branch_names):
            rows = self._rows[name]
            for commit, position in zip(self._commits[rows], self._positions[rows], strict=True):
                # What a side branch measured of main's commits, it does not pass on to others.
                if commit not in of_main:
                    owners.setdefault(commit, (int(position), rank))
            if name in MAIN_BRANCHES:
                of_main.update(ancestors(self._commits[rows[-1]], self.parents))
        # Files may give a short SHA, and git gives the full one.
        for length in {len(commit) for commit in owners if len(commit) < 40}:
            full = (commit for commit in self.parents.values() if commit[:length] in owners)
            owners |= {commit: owners[commit[:length]] for commit in full}
        return owners


@dataclass(frozen=True)
class History:
    """Every run that is not hidden, and how the commits descend."""

    runs: pd.DataFrame
    projects: Mapping[str, Project]

    def in_scope(self, scope: Scope) -> pd.DataFrame:
        """With what the branch inherits, if `scope` names one."""
        own = in_scope(self.runs, scope)
        if not scope.branch:
            return own
        places = tracked(own)[["project", "branch"]].drop_duplicates().itertuples(index=False)
        heirs = [(self.projects[project], branch) for project, branch in places]
        lines = [project.history(name) for project, name in heirs if project.may_inherit(name)]
        earlier = (line[line["inherited"] & line["device"].isin(own["device"])] for line in lines)
        return pd.concat([own, *(line[own.columns] for line in earlier)]).sort_index()

    def reachable(self, runs: pd.DataFrame) -> pd.DataFrame:
        """Leaves out the commits that a force-push took off their branch."""
        keep = runs["pull_request"].notna()
        for (project, branch), own in tracked(runs).groupby(["project", "branch"]):
            keep[own.index] = own.index.isin(self.projects[project].history(branch).index)
        return runs[keep]

    def lines(self) -> Iterator[Line]:
        """Each comes after those that it inherits from."""
        for project in self.projects.values():
            for name in project.branch_names:
                yield from project.lines(name)


_last_read: dict[object, History] = {}


def load_history(store: Store) -> History:
    with store.read() as connection:
        return shared_history(store, connection)


def shared_history(store: Store, connection: Connection) -> History:
    """Callers get the same one until the store changes, so do not alter it."""
    key = store.path, store.revision, store.mark
    if (history := _last_read.get(key)) is None:
        _last_read.clear()
        history = _last_read[key] = read_history(connection)
    return history


def read_history(connection: Connection) -> History:
    runs = read_runs(connection)
    grouped = runs.groupby("project")
    return History(
        runs, {name: Project(name, own, read_parents(connection, name)) for name, own in grouped}
    )


def ancestors(commit: str, parents: Parents) -> Iterator[str]:
    """The commit and its first parents, the nearest first."""
    seen: set[str] = set()
    step: str | None = commit
    while step is not None and step not in seen:
        yield step
        seen.add(step)
        step = parents.get(step)


def _orphans(commits: list[str], parents: Parents) -> set[str]:
    """`commits` are in the order in which they were first measured.

    Each becomes the tip, unless it is an ancestor of the tip: that is a backfill. Those that fork
    from the last tip's ancestors are orphans. Of a commit with no known tie, nothing is assumed.
    """
    # Mostly all lie just behind the last, which spares a walk to the root for every branch.
    missing = set(commits)
    for step in ancestors(commits[-1], parents):
        missing.discard(step)
        if not missing:
            return set()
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
