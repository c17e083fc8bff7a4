"""Checking a store's integrity, and backing it up."""

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import duckdb

from kernwatch.errors import InputError, JobError
from kernwatch.files import sync
from kernwatch.model.metric import count_of
from kernwatch.paths import require_writable
from kernwatch.store import journal, logbook, logbook_alerts
from kernwatch.store.connecting import (
    DamagedError,
    connect,
    copy_database,
    dated_name,
    explaining_errors,
    summary_of,
)
from kernwatch.store.database import Connection, Store
from kernwatch.store.journal import JournalScan, StoredPart

_REBUILD = "Run `kernwatch rebuild`."
_RESTORE = "Copy it from a backup, or run `kernwatch rebuild`, which writes it from the store."
_KEYS = (
    *(("runs", "run_key"), ("runs", "run"), ("parts", "part"), ("commits", "project, commit")),
    *(("problems", "problem"), ("kernels", "kernel_key"), ("kernels", "problem, backend, variant")),
    *(("alerts", "id"), ("alert_cover", "line"), ("events", "id"), ("metrics", "metric")),
)
# Each table's columns, and the table and columns that they refer to.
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
class StoreProblem:
    # An `error` means that data is lost or wrong. After a `warning`, nothing stored is lost.
    severity: str
    check: str
    subject: str
    problem: str
    fix: str


@dataclass(frozen=True)
class Checked:
    findings: list[StoreProblem]
    runs: int
    results: int
    run_files: int


def check_store(store: Store) -> Checked:
    """The store is released before the run files are read, which takes far longer."""
    findings: list[StoreProblem] = []
    parts: list[StoredPart] | None = None
    arrived: set[str] = set()
    totals: dict[str, tuple[int, float]] = {}
    try:
        store.require_duckdb_file()
        with store.read() as connection:
            _read_every_value(connection)
            findings += _check_tables(connection)
            if store.exists:
                findings += _check_logbook(connection, store.logbook_folder)
            paths, parts = (
                journal.run_files(store.journal_folder),
                journal.read_stored_parts(connection),
            )
            arrived = set(logbook.read_arrivals(store.logbook_folder).rows)
            totals = journal.read_totals(connection)
    except (DamagedError, duckdb.Error) as error:
        why = error.reason if isinstance(error, DamagedError) else summary_of(error)
        findings.append(_error("readable", str(store.path), f"It cannot be read: {why}."))
        paths, parts = journal.run_files(store.journal_folder), None
    if not store.exists:
        findings.append(_error("readable", str(store.path), "It is missing or empty."))
        parts = None
    found = journal.scan(paths)
    findings += _check_run_files(found, parts, arrived)
    for run, path in journal.mismatched_runs(found, parts or [], totals).items():
        fix = f"If the file is wrong, move it away. Either way, {_REBUILD.lower()}"
        findings.append(_error("run_files", run, f"Its times differ from those in {path}.", fix))
    runs, results = {part.run for part in parts or ()}, sum(part.results for part in parts or ())
    return Checked(findings, len(runs), results, len(paths))


def _read_every_value(connection: Connection) -> None:
    """DuckDB checks a block's checksum as it reads it."""
    for (table,) in connection.execute("SELECT table_name FROM duckdb_tables()").fetchall():
        quoted = table.replace('"', '""')
        connection.execute(f'SELECT bit_xor(hash(COLUMNS(*))) FROM "{quoted}"').fetchall()


def _error(check: str, subject: str, problem: str, fix: str = _REBUILD) -> StoreProblem:
    return StoreProblem("error", check, subject, problem, fix)


def _check_tables(connection: Connection) -> Iterator[StoreProblem]:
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


def _check_logbook(connection: Connection, folder: Path) -> Iterator[StoreProblem]:
    events, arrivals = logbook.read_events(folder), logbook.read_arrivals(folder)
    for path, lines in (events.damaged | arrivals.damaged).items():
        problem = f"It has {count_of(len(lines), 'damaged line')}, from line {lines[0]}."
        yield _error("logbook", str(path), problem, "Fix or delete what is damaged.")
    kept, stored = (
        {e.id: e for e in own} for own in (events.rows, logbook.stored_events(connection))
    )
    for kind, lost in Counter(e.kind for e in events.rows if e.id not in stored).items():
        yield _error("logbook", kind, f"It lacks {count_of(lost, 'row')} of the logbook.")
    parts = {part.part for part in journal.read_stored_parts(connection)}
    for name, behind in (
        (logbook.EVENTS, sum(kept.get(key) != event for key, event in stored.items())),
        (logbook.ARRIVALS, len(parts.difference(arrivals.rows))),
    ):
        if behind:
            problem = f"It lacks {count_of(behind, 'row')} of the store."
            fix = "None is needed: the next command that stores anything copies them."
            yield StoreProblem("warning", "logbook", str(folder / name), problem, fix)
    for path in logbook_alerts.damaged(folder):
        yield _error("logbook", str(path), "It cannot be read.")


def _check_run_files(
    found: JournalScan, parts: list[StoredPart] | None, arrived: set[str]
) -> Iterator[StoreProblem]:
    """`parts` is None if the store cannot be read. `arrived` lists every part ever stored."""
    stored = {part.part: part for part in parts or ()}
    for path, why in found.unreadable.items():
        fix = _RESTORE if journal.part_id_of(path) in stored else "Fix it, or move it away."
        yield _error("run_files", str(path), why, fix)
    unreadable = set(map(journal.part_id_of, found.unreadable))
    for part in stored.values():
        if part.results and not found.covers(part) and part.part not in unreadable:
            problem = "Its run file is missing."
            if held := found.parts.get(part.part):
                problem = (
                    f"{held.path} is cut short, at {held.results:,} of {part.results:,} results."
                )
            yield _error("run_files", part.run, problem, _RESTORE)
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
                yield StoreProblem("warning", "run_files", str(held.path), problem, fix)


# A backup is a store like any other: its file, with its journal folder beside it.


class Backup(NamedTuple):
    path: Path
    journal_folder: Path
    runs: int
    results: int
    run_files: int


def back_up(store: Store, destination: Path, *, as_folder: bool = False) -> Backup:
    """To a new file, or to a dated one in a folder. The file appears last, and whole.

    The copy is read back, every block against its checksum, before it gets its name.
    """
    if not store.exists:
        raise InputError(f"There is no store at {store.path}. Give --db the store to back up.")
    with store.read_unmigrated():
        pass  # Refuses a newer store before anything is made.
    if as_folder or destination.is_dir():
        destination = dated_name(destination / store.path.name, "backup")
    target = Store(destination, may_be_damaged=True)
    _require_free(store, target)
    require_writable(target.path)
    try:
        target.path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".kernwatch-backup-", dir=target.path.parent) as folder:
            copy = Store(Path(folder, "copy.duckdb"))
            parts, files = _copy(store, copy)
            for path in (*Path(folder).rglob("*"), Path(folder)):
                sync(path)
            _publish(store, copy, target)
    except OSError as error:
        raise JobError(
            f"Cannot back up to {target.path}: {error.strerror or error}. No backup was made. "
            "Check the permissions and the free space, or give another place."
        ) from error
    runs, results = {part.run for part in parts}, sum(part.results for part in parts)
    return Backup(target.path, target.journal_folder, len(runs), results, files)


def _require_free(store: Store, target: Store) -> None:
    for path in (target.path, target.journal_folder):
        if path.exists():
            raise InputError(
                f"{path} exists, and a backup overwrites nothing. Give a new name, or a folder."
            )
    if target.path.is_relative_to(store.journal_folder):
        raise InputError(f"{store.journal_folder} is itself backed up. Give a place outside it.")


def _copy(store: Store, copy: Store) -> tuple[list[StoredPart], int]:
    """Writers wait only for the file and the logbook. Run files only grow, so they can follow."""
    failure = None
    copy.journal_folder.mkdir()
    with store.read_unmigrated() as connection:
        parts, files = (
            journal.read_stored_parts(connection),
            journal.run_files(store.journal_folder),
        )
        try:
            if store.logbook_folder.is_dir():
                shutil.copytree(store.logbook_folder, copy.logbook_folder, copy_function=_copy_file)
                copy.logbook_folder.chmod(copy.journal_folder.stat().st_mode)
            copy_database(store.path, copy.path)
        except OSError as error:
            failure = error  # Raised in here, it would be reported as the store's.
    if failure:
        raise failure
    for path in files:
        try:
            _copy_file(journal.current_name(path), copy.journal_folder / path.name)
        except FileNotFoundError:  # Renamed just now.
            _copy_file(journal.current_name(path), copy.journal_folder / path.name)
    with (
        explaining_errors(store.path, "back up"),
        closing(connect(copy.path, read_only=False)) as copied,
    ):
        copied.execute("CHECKPOINT")
        _read_every_value(copied)
        if journal.read_stored_parts(copied) != parts:
            raise JobError("The copy differs from the store, so no backup was made. Try again.")
    return parts, len(files)


def _copy_file(source: str | Path, target: str | Path) -> None:
    Path(target).write_bytes(content := Path(source).read_bytes())
    if Path(target).read_bytes() != content:
        raise OSError(f"the copy of {source} differs from it")


def _publish(store: Store, copy: Store, target: Store) -> None:
    _require_free(store, target)
    # Of two backups to one name, the second fails here: a folder with files is not replaced.
    copy.journal_folder.rename(target.journal_folder)
    copy.path.rename(target.path)
    sync(target.path.parent)
