"""The subjects and authors of commits, measured or not, and each branch's repository."""

from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa

from kernwatch.model.commit import MAX_TEXT, REPEATED, Commit
from kernwatch.store.connecting import Connection

_COLUMNS = "commit, subject, author, pull_request, depth"
_TEXT, _NUMBER = pa.string(), pa.int32()
_SCHEMA = pa.schema(
    {"commit": _TEXT, "subject": _TEXT, "author": _TEXT, "part": _TEXT}
    | {"pull_request": _NUMBER, "depth": _NUMBER}
)


def add_logs(connection: Connection, logs: Iterable[tuple[str | None, Sequence[Commit]]]) -> None:
    """Each with the part that gave it. The first word on a commit stays, but a shallow clone's."""
    given: dict[str, tuple[Commit, str | None]] = {}
    for part, log in logs:
        for one in log:
            if one.commit not in given or (one.depth and not given[one.commit][0].depth):
                given[one.commit] = one, part
    if not given:
        return
    rows = [
        vars(one)
        | {"subject": one.subject[:MAX_TEXT], "author": one.author[:MAX_TEXT], "part": part}
        for one, part in given.values()
    ]
    connection.register("given", pa.Table.from_pylist(rows, _SCHEMA))
    connection.execute(
        """DELETE FROM git_commits WHERE depth IS NULL
               AND commit IN (SELECT commit FROM given WHERE depth IS NOT NULL);
           INSERT INTO git_commits BY NAME FROM given ANTI JOIN git_commits USING (commit)"""
    )


def read_commits(connection: Connection, commits: Collection[str]) -> dict[str, Commit]:
    connection.register("wanted", pa.table({"commit": pa.array([*commits], _TEXT)}))
    query = f"SELECT {_COLUMNS} FROM git_commits SEMI JOIN wanted USING (commit)"
    return {row[0]: Commit(*row) for row in connection.execute(query).fetchall()}


def read_log(connection: Connection, part: str, line: Sequence[str]) -> list[Commit]:
    """For a part's run file. `line` is its commit and that one's ancestors."""
    query = f"SELECT {_COLUMNS} FROM git_commits WHERE part = ?"
    own = {row[0]: Commit(*row) for row in connection.execute(query, [part]).fetchall()}
    own |= read_commits(connection, line[:REPEATED]) if own or len(line) > 1 else {}
    return [*(own.pop(name) for name in line if name in own), *own.values()]


def read_described(connection: Connection) -> set[str]:
    """The commits that no later run need describe."""
    query = "SELECT commit FROM git_commits WHERE depth IS NOT NULL"
    return {commit for (commit,) in connection.execute(query).fetchall()}


def read_repositories(connection: Connection) -> dict[tuple[str, str], str]:
    """By project and branch, as its latest run has it. Another branch may be from a fork."""
    query = """SELECT project, branch, arg_max(repository, (date, run_key)) FROM runs
               ANTI JOIN hidden_runs USING (run)
               WHERE repository IS NOT NULL AND pull_request IS NULL GROUP BY ALL"""
    return {(row[0], row[1]): row[2] for row in connection.execute(query).fetchall()}
