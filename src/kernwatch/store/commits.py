"""The commits of the store and their order, worked out from what runs say of them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa

from kernwatch.errors import InputError
from kernwatch.model.run import ORDER_SOURCES, Revision, iso, same_commit
from kernwatch.store.connecting import Connection, insert

# No stored SHA has fewer digits.
_FEWEST = 4


def timestamp(iso_text: str) -> datetime:
    """The store keeps UTC without a zone."""
    return datetime.fromisoformat(iso_text).replace(tzinfo=None)


def from_timestamp(moment: datetime) -> str:
    return iso(moment.replace(tzinfo=UTC))


def ambiguous(prefix: str, commits: list[str]) -> InputError:
    return InputError(
        f"{prefix} fits several commits: {', '.join(sorted(commits))}. Give more digits."
    )


def full_forms(commits: Iterable[str]) -> dict[str, str]:
    """A short SHA and its full form are one commit, unless it fitted several when it came."""
    forms: dict[str, list[list[str]]] = {}
    full = {}
    for commit in dict.fromkeys(commits):
        similar = forms.setdefault(commit[:_FEWEST], [])
        match [own for own in similar if same_commit(own[-1], commit)]:
            case []:
                similar.append([commit])
            case [own]:
                own.append(commit)
                own.sort(key=len)
            case _:
                full[commit] = commit
    return full | {name: own[-1] for similar in forms.values() for own in similar for name in own}


class Dated(NamedTuple):
    date: datetime
    source: str

    def beats(self, earlier: "Dated") -> bool:
        """A more trusted date replaces an earlier run's. "First measured" is the earliest."""
        if self.source == earlier.source:
            return self.source == "measured" and self.date < earlier.date
        return ORDER_SOURCES.index(self.source) < ORDER_SOURCES.index(earlier.source)


class GitParents:
    """Every first parent that any run has given. Readers see only those of the visible runs.

    A run gives up to 2,000 ancestors, nearly all the same as the night before. So a line is kept
    as its start and its length, and whole only if it contradicts an earlier one.
    """

    def __init__(self, connection: Connection, only: Collection[str] | None = None) -> None:
        """`only` has the commits whose parents are needed; by default all are."""
        query = "FROM git_parents"
        if only is not None:
            connection.register("needed", pa.table({"commit": pa.array([*only], pa.string())}))
            query += " SEMI JOIN needed USING (commit)"
        self.known: dict[str, str] = dict(connection.execute(query).fetchall())
        self.stored = len(self.known)

    def start_of(self, line: Sequence[str]) -> list[str]:
        """Learns the line."""
        agrees = [self.known.setdefault(one, parent) == parent for one, parent in pairwise(line)]
        return list(line[:1] if all(agrees) else line)

    def line(self, start: Sequence[str], length: int) -> list[str]:
        line = list(start)
        while line and len(line) < length and line[-1] in self.known:
            line.append(self.known[line[-1]])
        return line


class Ancestry:
    """The union of some lines, in a time that grows with the commits and not with the lines."""

    def __init__(self, git: GitParents) -> None:
        self.parents: dict[str, str] = {}
        self._known = git.known
        # How many ancestors of each commit are in.
        self._reach: dict[str, int] = {}

    def add(self, start: Sequence[str], length: int) -> None:
        for commit, parent in pairwise(start):
            self.parents.setdefault(commit, parent)
        step, left = start[-1], length - len(start)
        while left > self._reach.get(step, 0) and step in self._known:
            self._reach[step] = left
            self.parents.setdefault(step, self._known[step])
            step, left = self._known[step], left - 1


def append_commit(connection: Connection, revision: Revision) -> bool:
    """For a visible run that is the last to arrive. False if it may move or rename a commit.

    A night's commit is nearly always the newest, or has its place already. Then there is no need
    to work the whole order out again.
    """
    project, commit = revision.project, revision.commit
    dated = Dated(timestamp(revision.commit_date), revision.order_source)
    edges = dict(pairwise(revision.base_line)) | dict(pairwise([commit, *revision.ancestors]))
    connection.register("line", pa.table({"name": [commit, *edges]}))
    query = """SELECT commit, true FROM ancestry WHERE project = $1 AND commit IN (FROM line)
               UNION ALL
               SELECT parent, false FROM ancestry WHERE project = $1 AND parent IN (FROM line)"""
    linked = connection.execute(query, [project]).fetchall()
    new = edges.keys() - {name for name, has_parent in linked if has_parent}
    query = """SELECT count(*), max(date), list((commit, date, order_source)) FILTER (
                   commit IN (FROM line) OR starts_with(commit, $2) OR starts_with($2, commit)
               ) FROM commits WHERE project = $1"""
    ((count, newest, rows),) = connection.execute(query, [project, commit]).fetchall()
    stored = {name: Dated(date, source) for name, date, source in rows or ()}
    known = stored.keys() | {name for name, _ in linked}
    if new & known or any(same_commit(name, commit) for name in stored.keys() - {commit}):
        return False
    if commit in stored:
        query = """FROM runs SEMI JOIN stated_labels USING (run_key)
                   ANTI JOIN hidden_runs USING (run) WHERE project = ? AND commit = ?"""
        is_visible = connection.execute(query, [project, commit]).fetchall()
        if dated.beats(stored[commit]) or not is_visible:
            return False
    elif commit in known or (count and newest >= dated.date):
        return False
    else:
        row = [project, commit, *dated, count]
        connection.execute("INSERT INTO commits VALUES (?, ?, ?, ?, ?)", row)
    added = [{"project": project, "commit": name, "parent": edges[name]} for name in sorted(new)]
    insert(connection, "ancestry", pa.Table.from_pylist(added))
    return True


def read_parents(connection: Connection, project: str) -> dict[str, str]:
    """Each known commit's first parent, measured or not."""
    query = "SELECT commit, parent FROM ancestry WHERE project = ?"
    return dict(connection.execute(query, [project]).fetchall())


def in_order(dates: Mapping[str, datetime], parents: Mapping[str, str]) -> list[str]:
    """By date, except that no commit comes before an ancestor. Ties keep their given order."""
    keys: dict[str, tuple[datetime, int]] = {}
    for commit in dates:
        line: dict[str, None] = {}
        step: str | None = commit
        while step is not None and step not in keys and step not in line:
            line[step] = None
            step = parents.get(step)
        date, depth = keys.get(step or "", (datetime.min, 0))
        for descendant in reversed(line):
            date, depth = max(date, dates.get(descendant, date)), depth + 1
            keys[descendant] = date, depth
    return sorted(dates, key=keys.__getitem__)
