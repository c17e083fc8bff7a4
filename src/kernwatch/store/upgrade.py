"""The store's format, and the way from an older one to it."""

from collections.abc import Callable
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
from duckdb import DuckDBPyConnection as Connection

from kernwatch.formats import sdpa_rename

# Raise it with any change to schema.sql, and add fixtures: tests/fixtures/make_fixtures.py.
FORMAT = 1
# What takes a store of each format to the next, where adding tables and columns is not enough.
STEPS: dict[int, Callable[[Connection], None]] = {}

_SCHEMA = Path(__file__).with_name("schema.sql")
_TABLES = "SELECT table_name, column_count FROM duckdb_tables()"
_COLUMNS = """SELECT table_name, column_name, data_type FROM duckdb_columns()
              WHERE table_oid IN (SELECT table_oid FROM duckdb_tables())
              ORDER BY table_name, column_index"""
_VIEWS = "SELECT view_name, sql FROM duckdb_views() WHERE NOT internal ORDER BY view_oid"


def initialise(connection: Connection) -> Connection:
    connection.execute(_SCHEMA.read_text(encoding="utf-8"))
    connection.execute("INSERT INTO meta VALUES ('kernwatch_format', ?)", [str(FORMAT)])
    return connection


def read_format(connection: Connection) -> str | None:
    """None for a database that is not a store."""
    try:
        rows = connection.execute(
            "SELECT value FROM meta WHERE key = 'kernwatch_format'"
        ).fetchall()
    except duckdb.ProgrammingError:
        return None
    return str(rows[0][0]) if rows else None


def is_known(version: str) -> bool:
    return version in map(str, range(1, FORMAT + 1))


def is_outdated(connection: Connection) -> bool:
    """The first stores of format 1 lack some of its tables and columns."""
    present = dict(connection.execute(_TABLES).fetchall())
    lacking = any(present.get(table, 0) < columns for table, columns in _wanted()[_TABLES])
    if lacking or read_format(connection) != str(FORMAT):
        return True
    return bool(sdpa_rename.old_problems(connection))


def migrate(connection: Connection) -> None:
    """Give it a copy: this is not one transaction."""
    for version in range(int(read_format(connection) or 1), FORMAT):
        if version in STEPS:
            STEPS[version](connection)
    _add_what_is_missing(connection)
    sdpa_rename.rename_in_store(connection)
    for view, statement in _wanted()[_VIEWS]:
        connection.execute(f"DROP VIEW IF EXISTS {view}; {statement}")
    connection.execute("UPDATE meta SET value = ? WHERE key = 'kernwatch_format'", [str(FORMAT)])


def _add_what_is_missing(connection: Connection) -> None:
    present = set(connection.execute(_COLUMNS).fetchall())
    for table, column, kind in (wanted for wanted in _wanted()[_COLUMNS] if wanted not in present):
        connection.execute(f'CREATE TABLE IF NOT EXISTS {table} ("{column}" {kind})')
        connection.execute(f'ALTER TABLE {table} ADD COLUMN IF NOT EXISTS "{column}" {kind}')


@cache
def _wanted() -> dict[str, list[Any]]:
    """What each query gives on a new store."""
    with closing(duckdb.connect()) as empty:
        initialise(empty)
        return {query: empty.execute(query).fetchall() for query in (_TABLES, _COLUMNS, _VIEWS)}
