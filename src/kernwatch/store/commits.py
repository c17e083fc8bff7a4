"""The commits of the store, and their order."""

from collections.abc import Mapping
from datetime import datetime
from itertools import pairwise

import pyarrow as pa

from kernwatch.errors import InputError
from kernwatch.model.run import ORDER_SOURCES, Revision
from kernwatch.store.database import Connection


def timestamp(iso_text: str) -> datetime:
    """The store keeps UTC without a zone."""
    return datetime.fromisoformat(iso_text).replace(tzinfo=None)


def add_commit(connection: Connection, revision: Revision) -> str:
    """Returns the SHA under which it is stored: a short one and its full form are one commit."""
    project, commit = revision.project, revision.commit
    known = connection.execute(
        """SELECT commit, order_source FROM commits
           WHERE project = $1 AND (starts_with(commit, $2) OR starts_with($2, commit))""",
        [project, commit],
    ).fetchall()
    if len(known) > 1:
        raise ambiguous(commit, [row[0] for row in known])
    date = timestamp(revision.commit_date)
    if not known:
        row = [project, commit, date, revision.order_source]
        connection.execute("INSERT INTO commits VALUES (?, ?, ?, ?, -1)", row)
    else:
        stored, source = known[0]
        commit = max(commit, stored, key=len)
        for table in ("commits", "runs") if commit != stored else ():
            connection.execute(
                f"UPDATE {table} SET commit = ? WHERE project = ? AND commit = ?",
                [commit, project, stored],
            )
        # A more trusted date replaces the stored one. "First measured" is the earliest.
        rank, stored_rank = map(ORDER_SOURCES.index, (revision.order_source, source))
        if rank < stored_rank or source == revision.order_source == "measured":
            connection.execute(
                """UPDATE commits SET order_source = $1,
                       date = CASE WHEN $1 = 'measured' THEN least(date, $2) ELSE $2 END
                   WHERE project = $3 AND commit = $4""",
                [revision.order_source, date, project, commit],
            )
    _add_ancestry(connection, project, [commit, *revision.ancestors])
    _add_ancestry(connection, project, revision.base_line)
    return commit


def ambiguous(prefix: str, commits: list[str]) -> InputError:
    return InputError(
        f"{prefix} fits several commits: {', '.join(sorted(commits))}. Give more digits."
    )


def _add_ancestry(connection: Connection, project: str, line: list[str]) -> None:
    if len(line) < 2:
        return
    children, parents = zip(*pairwise(line), strict=True)
    connection.register("edges", pa.table({"commit": children, "parent": parents}))
    connection.execute(
        """INSERT INTO ancestry SELECT $1, commit, parent FROM edges
           WHERE commit NOT IN (SELECT commit FROM ancestry WHERE project = $1)""",
        [project],
    )


def read_parents(connection: Connection, project: str) -> dict[str, str]:
    """Each known commit's first parent, measured or not."""
    query = "SELECT commit, parent FROM ancestry WHERE project = ?"
    return dict(connection.execute(query, [project]).fetchall())


def renumber(connection: Connection, project: str) -> None:
    query = "SELECT commit, date FROM commits WHERE project = ? ORDER BY rowid"
    dates = dict(connection.execute(query, [project]).fetchall())
    ordered = in_order(dates, read_parents(connection, project))
    connection.execute(
        """UPDATE commits SET position = new.position
           FROM (SELECT unnest($1::TEXT[]) AS commit, unnest(range(len($1))) AS position) AS new
           WHERE project = $2 AND commits.commit = new.commit
               AND commits.position <> new.position""",
        [ordered, project],
    )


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
