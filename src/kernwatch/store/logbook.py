"""A copy, beside the run files, of what they cannot give back: decisions, ids and arrival order.

Each transaction brings it up to date. It only ever gains, so that a new store in the place of a
lost one cannot wipe it. docs/reference/care.md describes its files.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from duckdb import DuckDBPyConnection as Connection

from kernwatch.store import logbook_alerts
from kernwatch.store.files import sync

DECISIONS = ("triage", "confirmations", "hiding", "notifications")
ARRIVALS = "arrivals"
_QUERIES = {table: f"FROM {table} ORDER BY rowid" for table in DECISIONS} | {
    # A run has the name of the part that came first.
    ARRIVALS: """SELECT part FROM parts JOIN runs USING (run_key)
                 ORDER BY run_key, part <> run, parts.rowid"""
}


class Entries(NamedTuple):
    path: Path
    rows: list[dict[str, Any]]
    damaged_lines: list[int]


@contextmanager
def following(connection: Connection, folder: Path) -> Iterator[None]:
    """Around a commit. What needs room on the disk is written before it, and only renamed after."""
    staged: dict[Path, Path] = {}

    def stage(path: Path, content: bytes) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        staged[path] = folder / f"{len(staged)}.new"
        staged[path].unlink(missing_ok=True)
        staged[path].write_bytes(content)
        sync(staged[path])

    try:
        for name in _QUERIES:
            kept = _lines(path := _path(folder, name))
            if len(merged := dict.fromkeys(kept + _stored(connection, name))) > len(set(kept)):
                stage(path, b"\n".join(merged) + b"\n")
        superseded = []
        for path, content, older in logbook_alerts.changed(connection, folder):
            stage(path, content)
            superseded += older
        yield
        for path, unfinished in staged.items():
            unfinished.replace(path)
        if staged:
            sync(folder)
        for path in superseded:
            path.unlink()
    finally:
        for unfinished in staged.values():
            unfinished.unlink(missing_ok=True)


def read(connection: Connection, folder: Path, name: str) -> Entries:
    columns = {row[0] for row in connection.execute(f"DESCRIBE {_QUERIES[name]}").fetchall()}
    entries = Entries(_path(folder, name), [], [])
    for number, line in enumerate(_lines(entries.path), 1):
        if (row := _parse(line, columns)) is not None:
            entries.rows.append(row)
        elif line.strip():
            entries.damaged_lines.append(number)
    return entries


def stored_rows(connection: Connection, name: str) -> list[dict[str, Any]]:
    """The store's rows, in the form that `read` gives."""
    return [json.loads(line) for line in _stored(connection, name)]


def restore(connection: Connection, table: str, rows: list[dict[str, Any]]) -> None:
    if rows:
        connection.register("new_rows", pa.Table.from_pylist(rows))
        connection.execute(f"INSERT INTO {table} BY NAME FROM new_rows")


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.jsonl"


def _stored(connection: Connection, name: str) -> list[bytes]:
    query = f"SELECT to_json(entry)::TEXT FROM ({_QUERIES[name]}) AS entry"
    return [text.encode() for (text,) in connection.execute(query).fetchall()]


def _lines(path: Path) -> list[bytes]:
    with suppress(FileNotFoundError):
        return path.read_bytes().splitlines()
    return []


def _parse(line: bytes, columns: set[str]) -> dict[str, Any] | None:
    with suppress(ValueError, TypeError, RecursionError):
        row = json.loads(line)
        if isinstance(row, dict) and set(row) == columns:
            if "time" in row:
                datetime.fromisoformat(row["time"])
            return row
    return None
