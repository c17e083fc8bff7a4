"""Checking a store's integrity."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import duckdb

from kernwatch.errors import InputError
from kernwatch.model.metric import count_of
from kernwatch.store import checksums, event_copies, journal, logbook
from kernwatch.store.connecting import DamagedError, summary_of
from kernwatch.store.copies import Copies, Verdict, how_to_choose
from kernwatch.store.database import AFTER_A_LOSS, Connection, Store
from kernwatch.store.logbook import Extent

_REBUILD = "Run `kernwatch rebuild`."
_FROM_STORE = "Run `kernwatch rebuild`, which writes it again from the store."
_RESTORE = "`kernwatch restore BACKUP` brings it back from a backup."
_KEYS = (
    *(("runs", "run_key"), ("runs", "run"), ("parts", "part"), ("commits", "project, commit")),
    *(("problems", "problem"), ("kernels", "kernel_key"), ("kernels", "problem, backend, variant")),
    *(("events", "id"), ("metrics", "metric")),
)
# Each table's columns, and the table and columns that they refer to.
_REFERENCES = (
    *((table, "run_key", "runs", "run_key") for table in ("results", "parts", "checkpoints")),
    ("peaks", "run_key", "runs", "run_key"),
    ("results", "kernel_key", "kernels", "kernel_key"),
    ("kernels", "problem", "problems", "problem"),
    ("runs", "project, commit", "commits", "project, commit"),
    ("runs", "run_key", "parts", "run_key"),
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


class MissingFile(StoreProblem):
    """The store has a run, and the journal has no file of it."""


@dataclass(frozen=True)
class Checked:
    findings: list[StoreProblem]
    runs: int
    results: int
    run_files: int

    @property
    def errors(self) -> list[StoreProblem]:
        return [finding for finding in self.findings if finding.severity == "error"]


def check_store(store: Store) -> Checked:
    """It records which run files agree with the store, and changes nothing else."""
    findings: list[StoreProblem] = []
    why = find_unreadable(store)
    if why:
        findings.append(_error("readable", str(store.path), why))
    else:
        with store.read() as connection:
            findings += _check_tables(connection)
    findings += _check_logbook(store)
    copies = Copies([store])
    verdicts = list(copies.verdicts())
    findings += _check_run_files(copies, verdicts, readable=not why)
    if not (why or store.is_outdated()):
        logbook.add_agreements(store.logbook_folder, copies.agreements)
    stored = [copy for copy in copies.of(store) if not copy.is_file]
    runs, results = {copy.run for copy in stored}, sum(copy.extent.results for copy in stored)
    return Checked(findings, len(runs), results, len(copies.files[store]))


def find_unstorable(store: Store) -> Iterator[StoreProblem]:
    """Stores what dead collectors left, as any command does, and names what the store refuses."""
    for path, outcome in journal.store_abandoned(store):
        if isinstance(outcome, InputError):
            fix = "Move the file away; `kernwatch import` takes it once that is settled."
            yield _error("run_files", str(path), f"The store refuses it. {outcome}", fix)


def find_unreadable(store: Store) -> str | None:
    """Why its file cannot be read whole, if it cannot."""
    if not store.exists:
        return "It is missing or empty."
    try:
        store.require_duckdb_file()
        with store.read() as connection:
            read_every_value(connection)
    except (DamagedError, duckdb.Error) as error:
        why = error.reason if isinstance(error, DamagedError) else summary_of(error)
        return f"It cannot be read: {why}."
    return None


def read_every_value(connection: Connection) -> None:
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
    for table in checksums.changed_tables(connection):
        yield _error("checksums", table, "The table was changed outside kernwatch.")
    for table in ("results", "checkpoints"):
        for run, stated, found in connection.execute(_COUNTS.format(table=table)).fetchall():
            yield _error("counts", run, f"It has {found:,} {table}, and should have {stated:,}.")
    for run, doubled in connection.execute(_DOUBLED).fetchall():
        fix = f"{_REBUILD} If its run file has them too, `kernwatch hide` the run."
        yield _error("doubled", run, f"It has {count_of(doubled, 'doubled result')}.", fix)


def _check_logbook(store: Store) -> Iterator[StoreProblem]:
    folder, events = store.logbook_folder, event_copies.read_all([store])
    for path, where, _, lost in events.damaged:
        fix = f"No sound copy of it is left here. {_RESTORE} Or delete it." if lost else _REBUILD
        yield _error("logbook", str(path), f"Its {where} is damaged.", fix)
    for conflict in events.conflicts:
        fix = how_to_choose("kernwatch rebuild", [conflict.old_path, conflict.path])
        yield _error("logbook", conflict.event.subject, conflict.describe(), fix)
    if lines := logbook.read_arrivals(folder).damaged:
        yield _error(
            "logbook", str(folder / logbook.ARRIVALS), f"Its line {min(lines)} is damaged."
        )
    if (stored := events.stored.get(store)) is None:
        return
    known = stored | {conflict.old.id for conflict in events.conflicts}
    for kind, number in Counter(e.kind for e in events.sound.values() if e.id not in known).items():
        yield _error("logbook", kind, f"The store lacks {count_of(number, 'row')} of the logbook.")
    with store.read() as connection:
        parts = {part.part for part in journal.read_stored_parts(connection)}
        parts -= {part for part, _ in logbook.read_arrivals(folder).rows}
    unlogged = stored - events.logged[store]
    if store.is_outdated():  # Its anchors are made of format 1's files as it is read.
        unlogged -= {event.id for event in events.sound.values() if event.kind == "anchor"}
    for name, behind in ((logbook.EVENTS, unlogged), (logbook.ARRIVALS, parts)):
        if behind:
            problem = f"It lacks {count_of(len(behind), 'row')} of the store."
            fix = "None is needed: the next command that stores anything copies them."
            yield StoreProblem("warning", "logbook", str(folder / name), problem, fix)


def _check_run_files(
    copies: Copies, verdicts: list[Verdict], *, readable: bool
) -> Iterator[StoreProblem]:
    mendable = {verdict.part for verdict in verdicts if verdict.best}
    for path, why in copies.unreadable.items():
        fix = f"Fix it and run `kernwatch rebuild`. Or: {AFTER_A_LOSS}"
        yield _error(
            "run_files", str(path), why, _FROM_STORE if copies.part_in(path) in mendable else fix
        )
    unreadable = set(map(copies.part_in, copies.unreadable))
    for verdict in verdicts:
        if verdict.disputes or any(copy.verified is False for copy in verdict.copies):
            yield _disputed(verdict)
        elif verdict.part not in unreadable:
            yield from _incomplete(verdict, copies.arrived.get(verdict.part), readable)


def _disputed(verdict: Verdict) -> StoreProblem:
    if verdict.best:
        fix = f"Run `kernwatch rebuild`, which takes the copy in {verdict.best.path}."
    else:
        choice = how_to_choose("kernwatch rebuild", [copy.path for copy in verdict.copies])
        fix = f"{choice} Or {_RESTORE}"
    return _error("run_files", verdict.run, verdict.describe(), fix)


def _incomplete(verdict: Verdict, arrived: Extent | None, readable: bool) -> Iterator[StoreProblem]:
    files = [copy for copy in verdict.copies if copy.is_file]
    file = max(files, key=lambda copy: copy.extent, default=None)
    rows = next((copy for copy in verdict.copies if not copy.is_file), None)
    stored = rows.extent if rows else Extent()
    if arrived is not None and not (verdict.best and verdict.best.extent >= arrived):
        fix = AFTER_A_LOSS
        what = "A part of it" if verdict.best else "It"
        problem = f"{what} was stored once, and is gone from the store and from its run file."
        yield _error("run_files", verdict.part, problem, fix)
    elif file is None:
        if stored.results:
            problem = "Its run file is missing."
            yield MissingFile("error", "run_files", verdict.run, problem, _FROM_STORE)
    elif file.extent < stored:
        problem = (
            f"{file.path} is cut short, at {file.extent.results:,} of {stored.results:,} results."
        )
        yield _error("run_files", verdict.run, problem, _FROM_STORE)
    # A file that is still open is its collector's, or the next command's, to store.
    elif readable and file.extent.results > stored.results and not journal.is_open(file.path):
        problem = (
            f"The store lacks {count_of(file.extent.results - stored.results, 'result')} of it."
        )
        if arrived is not None and (not rows or arrived > stored):
            yield _error("run_files", str(file.path), problem)
        else:
            fix = "An import that was stopped leaves such a file. Import its source again."
            yield StoreProblem("warning", "run_files", str(file.path), problem, fix)
