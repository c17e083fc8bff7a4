"""Whether a store is whole, and whether its journal could make it again."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import duckdb

from kernwatch.model.units import count_of
from kernwatch.store import logbook, logbook_alerts
from kernwatch.store.connecting import DamagedError
from kernwatch.store.database import Connection, Store
from kernwatch.store.survey import (
    StoredPart,
    Survey,
    other_times,
    part_named_by,
    read_stored_parts,
    read_totals,
    run_files,
    survey,
)

_REBUILD = "Run `kernwatch rebuild`."
_SALVAGE = "Copy it from a backup, or run `kernwatch rebuild`, which writes it from the store."
_KEYS = (
    *(("runs", "run_key"), ("runs", "run"), ("parts", "part"), ("commits", "project, commit")),
    *(("problems", "problem"), ("kernels", "kernel_key"), ("kernels", "problem, backend, variant")),
    *(("alerts", "id"), ("alert_cover", "line")),
)
# Each table's columns, and the table and columns that they lead to.
_REFERENCES = (
    *((table, "run_key", "runs", "run_key") for table in ("results", "parts", "checkpoints")),
    ("peaks", "run_key", "runs", "run_key"),
    ("results", "kernel_key", "kernels", "kernel_key"),
    ("kernels", "problem", "problems", "problem"),
    ("runs", "project, commit", "commits", "project, commit"),
    ("runs", "run_key", "parts", "run_key"),
    ("alert_kernels", "alert", "alerts", "id"),
    ("alerts", "id", "alert_kernels", "alert"),
)
_COUNTS = """
    SELECT run, stated, coalesce(found, 0) FROM runs
    JOIN (SELECT run_key, sum({table}) AS stated FROM parts GROUP BY ALL) USING (run_key)
    LEFT JOIN (SELECT run_key, count(*) AS found FROM {table} GROUP BY ALL) USING (run_key)
    WHERE stated <> coalesce(found, 0) ORDER BY run_key"""
_DOUBLED = """
    SELECT run, doubled FROM run_summary JOIN (
        SELECT run_key, count(*) - list_unique(list(kernel_key)) AS doubled
        FROM results GROUP BY ALL
    ) USING (run_key) WHERE doubled > 0 ORDER BY run_key"""


@dataclass(frozen=True)
class Finding:
    # An `error` is something lost or wrong. A `warning` is of something that was never stored.
    severity: str
    check: str
    subject: str
    problem: str
    fix: str


@dataclass(frozen=True)
class Checked:
    findings: list[Finding]
    runs: int
    results: int
    run_files: int


def check_store(store: Store) -> Checked:
    """The store is let go before the run files are read, which takes far longer."""
    findings: list[Finding] = []
    parts: list[StoredPart] | None = None
    arrived: set[str] = set()
    totals: dict[str, tuple[int, float]] = {}
    try:
        store.require_duckdb_file()
        with store.read() as connection:
            read_every_value(connection)
            findings += _of_tables(connection)
            if store.exists:
                findings += _of_logbook(connection, store.logbook_folder)
            paths, parts = run_files(store.journal_folder), read_stored_parts(connection)
            entries = logbook.read(connection, store.logbook_folder, logbook.ARRIVALS)
            arrived = {row["part"] for row in entries.rows}
            totals = read_totals(connection)
    except (DamagedError, duckdb.Error) as error:
        why = str(error.__cause__ or error).splitlines()[0].partition(". `kernwatch")[0]
        findings.append(_error("readable", str(store.path), f"It cannot be read: {why}."))
        paths, parts = run_files(store.journal_folder), None
    if not store.exists:
        findings.append(_error("readable", str(store.path), "It is missing or empty."))
        parts = None
    found = survey(paths)
    findings += _of_run_files(found, parts, arrived)
    for run, path in other_times(found, parts or [], totals).items():
        fix = f"If the file is wrong, move it away. Either way, {_REBUILD.lower()}"
        findings.append(_error("run_files", run, f"Its times differ from those in {path}.", fix))
    runs, results = {part.run for part in parts or ()}, sum(part.results for part in parts or ())
    return Checked(findings, len(runs), results, len(paths))


def read_every_value(connection: Connection) -> None:
    """DuckDB checks a block's checksum as it reads it."""
    for (table,) in connection.execute("SELECT table_name FROM duckdb_tables()").fetchall():
        quoted = table.replace('"', '""')
        connection.execute(f'SELECT bit_xor(hash(COLUMNS(*))) FROM "{quoted}"').fetchall()


def _error(check: str, subject: str, problem: str, fix: str = _REBUILD) -> Finding:
    return Finding("error", check, subject, problem, fix)


def _of_tables(connection: Connection) -> Iterator[Finding]:
    def number(query: str) -> int:
        return int(connection.execute(query).fetchall()[0][0])

    for table, key in _KEYS:
        if extra := number(f"SELECT count(*) - count(DISTINCT ({key})) FROM {table}"):
            yield _error("doubled", table, f"It has {count_of(extra, 'doubled row')}, by {key}.")
    for table, own, target, key in _REFERENCES:
        same = zip(own.split(", "), key.split(", "), strict=True)
        condition = " AND ".join(f"{table}.{left} = {target}.{right}" for left, right in same)
        if loose := number(f"SELECT count(*) FROM {table} ANTI JOIN {target} ON {condition}"):
            problem = f"It has {count_of(loose, 'row')} with no match in {target}."
            yield _error("references", table, problem)
    for table in ("results", "checkpoints"):
        for run, stated, found in connection.execute(_COUNTS.format(table=table)).fetchall():
            yield _error("counts", run, f"It has {found:,} {table}, and should have {stated:,}.")
    for run, doubled in connection.execute(_DOUBLED).fetchall():
        fix = f"{_REBUILD} If its run file has them too, `kernwatch hide` the run."
        yield _error("doubled", run, f"It has {count_of(doubled, 'doubled result')}.", fix)


def _of_logbook(connection: Connection, folder: Path) -> Iterator[Finding]:
    for name in (*logbook.DECISIONS, logbook.ARRIVALS):
        path, rows, damaged = logbook.read(connection, folder, name)
        kept, stored = set(map(str, rows)), set(map(str, logbook.stored_rows(connection, name)))
        if damaged:
            problem = f"It has {count_of(len(damaged), 'damaged line')}, from line {damaged[0]}."
            yield _error("logbook", str(path), problem, "Mend or delete what is damaged.")
        if (lost := len(kept - stored)) and name != logbook.ARRIVALS:
            yield _error("logbook", name, f"It lacks {count_of(lost, 'row')} of the logbook.")
        if behind := len(stored - kept):
            problem = f"It lacks {count_of(behind, 'row')} of the store."
            fix = "None is needed: the next command that stores anything copies them."
            yield Finding("warning", "logbook", str(path), problem, fix)
    for path in logbook_alerts.damaged(folder):
        yield _error("logbook", str(path), "It cannot be read.")


def _of_run_files(
    found: Survey, parts: list[StoredPart] | None, arrived: set[str]
) -> Iterator[Finding]:
    """`parts` is None where the store cannot tell. `arrived` were stored at some time."""
    stored = {part.part: part for part in parts or ()}
    for path, why in found.unreadable.items():
        fix = _SALVAGE if part_named_by(path) in stored else "Mend it, or move it away."
        yield _error("run_files", str(path), why.partition(" Nothing of the file")[0], fix)
    unreadable = set(map(part_named_by, found.unreadable))
    for part in stored.values():
        if part.results and not found.covers(part) and part.part not in unreadable:
            problem = "Its run file is missing."
            if held := found.parts.get(part.part):
                problem = (
                    f"{held.path} is cut short, at {held.results:,} of {part.results:,} results."
                )
            yield _error("run_files", part.run, problem, _SALVAGE)
    gone = arrived - stored.keys() - found.parts.keys() - unreadable
    for name in sorted(gone) if parts is not None else ():
        fix = (
            "Copy its run file from a backup, and run `kernwatch rebuild`. To give it up, delete "
            "its line from the logbook's arrivals.jsonl."
        )
        yield _error("run_files", name, "It was stored once, and is gone with its run file.", fix)
    for name, held in found.parts.items() if parts is not None else ():
        lacking = held.results - (stored[name].results if name in stored else 0)
        # A file that is still open is its collector's, or the next command's, to store.
        if lacking > 0 and held.path.suffix != ".open":
            problem = f"The store lacks {count_of(lacking, 'result')} of it."
            if name in arrived and name not in stored:
                yield _error("run_files", str(held.path), problem)
            else:
                fix = "An import that was stopped leaves such a file. Import its source again."
                yield Finding("warning", "run_files", str(held.path), problem, fix)
