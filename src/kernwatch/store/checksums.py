"""Checksums of the store's rows, which show a change that kernwatch did not make.

DuckDB notices a damaged block, but not an UPDATE. Its `hash` may change with its version, so a
checksum counts only in the version that made it.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import duckdb

from kernwatch.store.connecting import Connection

# A run's checksum covers what its run files say. These tables hold what follows from them.
_TABLES = ("runs", "commits", "ancestry", "git_parents", "git_commits", "problems", "metrics")
_OF_TABLES = " UNION ALL ".join(
    f"SELECT '{name}', coalesce(sum(hash(*COLUMNS(*))), 0) FROM {name}" for name in _TABLES
)
_OF_RUNS = """
    WITH named AS (SELECT kernel_key, hash(problem, backend, variant) AS kernel FROM kernels)
    SELECT run, sum(own) FROM (
        SELECT run_key, hash(*COLUMNS(* EXCLUDE (run_key, kernel_key))) AS own
            FROM results JOIN named USING (kernel_key) WHERE {keys}
        UNION ALL SELECT run_key, hash(run, kind, target, method, pull_request, selection)
            FROM runs WHERE {keys}
        {others}
    ) JOIN runs USING (run_key) GROUP BY run"""
_OF_ROWS = "UNION ALL SELECT run_key, hash(*COLUMNS(* EXCLUDE (run_key))) FROM {} WHERE {}"
# What changes whenever kernwatch changes a run's rows. A device decides which times are suspect.
_STATES = """SELECT run_key, device, sum(hash(parts)) FROM runs JOIN parts USING (run_key)
             GROUP BY ALL"""


def of_runs(connection: Connection, run_keys: Iterable[int] | None = None) -> dict[str, int]:
    """As the rows are now. The same rows give the same checksum in any store."""
    keys = "true"
    if run_keys is not None:
        own = sorted(run_keys)
        keys = f"run_key BETWEEN {own[0]} AND {own[-1]} AND run_key IN {own}"
    tables = ("parts", "stated_labels", "checkpoints", "peaks")
    others = " ".join(_OF_ROWS.format(table, keys) for table in tables)
    return dict(connection.execute(_OF_RUNS.format(keys=keys, others=others)).fetchall())


def recorded(connection: Connection, kind: str) -> dict[str, int]:
    """Of each `run` or `table`, as kernwatch left it."""
    query = "SELECT subject, checksum FROM checksums WHERE kind = ? AND duckdb = ?"
    return dict(connection.execute(query, [kind, duckdb.__version__]).fetchall())


def of_any_version(connection: Connection) -> dict[str, int]:
    """For each run, a number that changes whenever kernwatch changes its rows."""
    query = "SELECT subject, checksum FROM checksums WHERE kind = 'run'"
    return dict(connection.execute(query).fetchall())


def changed_tables(connection: Connection) -> list[str]:
    now = _of_tables(connection)
    return [name for name, was in recorded(connection, "table").items() if now.get(name) != was]


@contextmanager
def recording(connection: Connection) -> Iterator[None]:
    """Around kernwatch's own changes, inside their transaction."""
    states, before = set(connection.execute(_STATES).fetchall()), _of_tables(connection)
    yield
    if keys := {row[0] for row in set(connection.execute(_STATES).fetchall()) - states}:
        _record(connection, "run", of_runs(connection, keys))
    if (after := _of_tables(connection)) != before:
        # Only the difference is added, so that an earlier edit still shows.
        was = before | recorded(connection, "table")
        _record(connection, "table", {t: was[t] + after[t] - before[t] for t in _TABLES})


def _of_tables(connection: Connection) -> dict[str, int]:
    return dict(connection.execute(_OF_TABLES).fetchall())


def _record(connection: Connection, kind: str, checksums: dict[str, int]) -> None:
    query = "DELETE FROM checksums WHERE kind = ? AND subject IN (SELECT unnest(?))"
    connection.execute(query, [kind, [*checksums]])
    connection.execute(
        "INSERT INTO checksums SELECT ?, unnest(?), unnest(?), ?",
        [kind, [*checksums], [*map(str, checksums.values())], duckdb.__version__],
    )
