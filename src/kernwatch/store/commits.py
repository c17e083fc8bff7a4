"""The commits of the store and their order, worked out from what runs say of them."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from kernwatch.errors import InputError
from kernwatch.model.run import ORDER_SOURCES
from kernwatch.store.connecting import Connection

# No stored SHA has fewer digits.
_FEWEST = 4


def timestamp(iso_text: str) -> datetime:
    """The store keeps UTC without a zone."""
    return datetime.fromisoformat(iso_text).replace(tzinfo=None)


def ambiguous(prefix: str, commits: list[str]) -> InputError:
    return InputError(
        f"{prefix} fits several commits: {', '.join(sorted(commits))}. Give more digits."
    )


def same_commit(one: str, other: str) -> bool:
    return one.startswith(other) or other.startswith(one)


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

    def __init__(self, connection: Connection) -> None:
        self.known: dict[str, str] = dict(connection.execute("FROM git_parents").fetchall())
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
