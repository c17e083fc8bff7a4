"""Making a store again from its run files, and run files again from the store."""

import json
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from itertools import count, islice
from pathlib import Path
from typing import Any

import duckdb

from kernwatch.errors import InputError
from kernwatch.formats.records import from_record
from kernwatch.formats.runfile import packed_name, read_run_file, write_packed
from kernwatch.model.device import Card, Peak
from kernwatch.model.kernel import KernelKey, digest
from kernwatch.model.metric import count_of
from kernwatch.model.run import Checkpoint, Measurement, Run, RunData, iso
from kernwatch.paths import require_writable
from kernwatch.store import journal, logbook, logbook_alerts
from kernwatch.store.commits import GitParents
from kernwatch.store.connecting import DamagedError, connect, put_database, replace_database
from kernwatch.store.database import Connection, Store
from kernwatch.store.ingest import add_runs, ingest
from kernwatch.store.joining import Joiner
from kernwatch.store.journal import StoredPart
from kernwatch.store.labels import read_stated
from kernwatch.store.queries import INTO, read_metrics, read_problem_records

_Row = dict[str, Any]
_RESULT_FIELDS = [item.name for item in fields(Measurement)]


def other_parts(connection: Connection, name: str, available: list[RunData]) -> Iterator[RunData]:
    """A run's parts besides the `available` ones. Rows name no part, so they are split by count."""
    for run in _rows(connection, "FROM runs WHERE run = ?", name, ("selection", "attributes"))[:1]:
        key = run["run_key"]
        parts = _rows(connection, "FROM parts WHERE run_key = ? ORDER BY rowid", key)
        held = {result.key for data in available for result in data.measurements}
        times = {(point.card, point.time) for data in available for point in data.checkpoints}
        results = (one for kernel, one in _results(connection, key).items() if kernel not in held)
        points = (one for one in _checkpoints(connection, key) if (one.card, one.time) not in times)
        peaks, git = _peaks(connection, key), GitParents(connection)
        stated = {row.part: row for row in read_stated(connection, key)}
        tags = run["attributes"].pop("git_tags", {})
        # An import adds parts to a run under such ids, and each counts as a shard.
        added = {part["part"] for part in parts if part["part"].startswith(f"{name}.")}
        for part in (p for p in parts if all(data.run.id != p["part"] for data in available)):
            joins = part["part"] in added
            own = list(islice(results, part["results"]))
            used = {metric for result in own for metric in result.metrics}
            header = Run(
                **{item: run[item] for item in ("kind", "target", "method")},
                **stated[part["part"]].header(git, run["pull_request"], tags),
                **{item: part[item] for item in ("started", "host", "planned", "shard", "origin")},
                id=part["part"],
                group=INTO + name if joins else run["run_group"],
                shards=1 if joins else max(part["shard"], run["shards"] - len(added)),
                cards=[from_record(Card, card) for card in json.loads(part["cards"])],
                peaks=peaks,
                metrics=[m for m in read_metrics(connection).values() if m.name in used],
                selection=run["selection"],
                attributes=run["attributes"],
            )
            checkpoints = list(islice(points, part["checkpoints"]))
            problems = read_problem_records(connection, (result.problem for result in own))
            yield RunData(header, own, checkpoints, part["finished"], part["complete"], problems)


def _results(connection: Connection, key: int) -> dict[KernelKey, Measurement]:
    query = f"""SELECT {", ".join(_RESULT_FIELDS)} FROM results JOIN kernels USING (kernel_key)
                WHERE run_key = ? ORDER BY results.rowid"""
    rows = _rows(connection, query, key, json_columns=("toolchain", "codegen"))
    return {result.key: result for result in (Measurement(**row) for row in rows)}


def _checkpoints(connection: Connection, key: int) -> list[Checkpoint]:
    query = "SELECT * EXCLUDE (run_key) FROM checkpoints WHERE run_key = ? ORDER BY rowid"
    rows = _rows(connection, query, key, json_columns=("canaries_us", "telemetry"))
    return [Checkpoint(**row) for row in rows]


def _peaks(connection: Connection, key: int) -> list[Peak]:
    query = "SELECT DISTINCT * EXCLUDE (run_key) FROM peaks WHERE run_key = ? ORDER BY ALL"
    return [Peak(**row, source="measured") for row in _rows(connection, query, key)]


def _rows(
    connection: Connection, query: str, value: object, json_columns: tuple[str, ...] = ()
) -> list[_Row]:
    def plain(name: str, cell: Any) -> Any:
        if isinstance(cell, datetime):
            return iso(cell.replace(tzinfo=UTC))
        return json.loads(cell) if name in json_columns and cell else cell

    names = [column[0] for column in connection.execute(query, [value]).description]
    return [
        {name: plain(name, cell) for name, cell in zip(names, row, strict=True)}
        for row in connection.fetchall()
    ]


# Runs are stored together up to this many results, which bounds memory.
_BATCH_RESULTS = 100_000


@dataclass
class Rebuilt:
    runs: int = 0
    results: int = 0
    notes: int = 0
    # Where the file that was replaced is kept.
    old_file: Path | None = None
    # The runs whose files had to be written from the old store.
    restored: list[str] = field(default_factory=list)
    # The run files whose times were taken over the old store's.
    mismatched: list[Path] = field(default_factory=list)
    # Whether neither the old store nor a logbook had the notes and hidden runs.
    without_decisions: bool = False
    # A sentence on each thing that could not be brought back.
    losses: list[str] = field(default_factory=list)


def rebuild_store(store: Store) -> Rebuilt:
    """The new file takes the old one's place in one step, at the end."""
    if not journal.run_files(store.journal_folder):
        if not store.exists:
            raise InputError(
                f"There is no store at {store.path}, and no run file in {store.journal_folder}. "
                "Give --db the store to rebuild."
            )
        store.require_duckdb_file()
    with suppress(DamagedError):
        store.require_duckdb_file()
        if store.exists:
            with store.read_unmigrated():
                pass  # Refuses a newer store, or another program's file.
    require_writable(store.path)
    done = Rebuilt()
    folder = store.path.with_name(f".{store.path.name}.rebuilding")
    with store.exclusive() as old:
        readable = old.exists and _save_to_journal(old, done)
        done.without_decisions = not (readable or old.logbook_folder.is_dir())
        shutil.rmtree(folder, ignore_errors=True)
        try:
            new = Store(folder / "new.duckdb")
            _store_runs(old, new, done)
            _restore_logbook(old, new, done, readable)
            with (
                closing(connect(new.path, read_only=False)) as connection,
                logbook.mirroring(connection, old.logbook_folder),
            ):
                # Closing a file would hide a failure to fold its log in.
                connection.execute("CHECKPOINT")
            if old.exists:
                done.old_file = replace_database(new.path, old.path, "before-rebuild")
            else:
                put_database(new.path, old.path)
            old.loss_mark.unlink(missing_ok=True)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    return done


def _save_to_journal(old: Store, done: Rebuilt) -> bool:
    """Copies to the journal whatever only the store has. Returns whether its events were read."""
    for path in logbook_alerts.damaged(old.logbook_folder):
        _set_aside(path)
    readable = False
    with suppress(DamagedError, duckdb.Error):
        old.require_duckdb_file()
        # Two connections, since an error in the events may leave the first one unusable.
        with suppress(DamagedError, duckdb.Error), old.read() as connection:
            logbook.mirror(connection, old.logbook_folder)
            readable = True
        with old.read() as connection:
            _restore_run_files(connection, old.journal_folder, done)
    return readable


def _restore_run_files(connection: Connection, folder: Path, done: Rebuilt) -> None:
    """Writes those that are missing, truncated or damaged, and keeps the bad ones."""
    found, stored = journal.scan(journal.run_files(folder)), journal.read_stored_parts(connection)
    done.mismatched += journal.mismatched_runs(
        found, stored, journal.read_totals(connection)
    ).values()
    runs: dict[str, list[StoredPart]] = {}
    for part in stored:
        runs.setdefault(part.run, []).append(part)
    for run, parts in runs.items():
        intact = {part.part: found.parts[part.part].path for part in parts if found.covers(part)}
        if len(intact) == len(parts):
            continue
        available = [d for name in intact for d in read_run_file(intact[name]) if d.run.id == name]
        for data in other_parts(connection, run, available):
            name = data.run.id
            short = [found.parts[name].path] if name in found.parts else []
            for path in (*short, *found.unreadable):
                if journal.part_id_of(path) in (name, digest(name)):
                    _set_aside(path)
            write_packed(folder / packed_name(name), data)
        done.restored.append(run)


def _set_aside(path: Path) -> None:
    """Keeps a damaged file, under a name that nothing reads."""
    names = (Path(f"{path}{f'.{n}' * (n > 1)}.damaged") for n in count(1))
    path.rename(next(name for name in names if not name.exists()))


def _store_runs(old: Store, new: Store, done: Rebuilt) -> None:
    """In the order in which they first arrived, which gives runs their names."""
    arrived = logbook.read_arrivals(old.logbook_folder).rows
    places = {name: place for place, part in enumerate(arrived) for name in (part, digest(part))}
    paths = journal.run_files(old.journal_folder)
    known = [path for path in paths if journal.part_id_of(path) in places]
    known.sort(key=lambda path: places[journal.part_id_of(path)])
    # The next command stores an open file, if its collector is dead.
    others = [p for p in paths if journal.part_id_of(p) not in places and p.suffix != ".open"]
    for batch in _batches(known, done):
        ingest(new, batch)
    for batch in _batches(others, done):
        with new.write() as connection:
            joiner = Joiner(connection)
            add_runs(connection, [d for d in batch if not (arrived and _stored_since(joiner, d))])
    with new.read() as connection:
        parts = journal.read_stored_parts(connection)
    done.runs, done.results = len({p.run for p in parts}), sum(p.results for p in parts)
    seen = {part.part for part in parts} | set(map(journal.part_id_of, paths))
    done.losses += [
        f"The run file of {part} is missing. Copy it from a backup into {old.journal_folder}."
        for part in arrived
        if part not in seen and digest(part) not in seen
    ]


def _stored_since(joiner: Joiner, data: RunData) -> bool:
    """An import that was killed leaves a file, whose rows a later try may have put in another."""
    if data.run.kind != "imported" or not (data.run.group or "").startswith(INTO):
        return False
    return joiner.place(data, dated=True).part is None


def _batches(paths: list[Path], done: Rebuilt) -> Iterator[list[RunData]]:
    batch: list[RunData] = []
    for path in paths:
        try:
            batch += read_run_file(journal.current_name(path))
        except InputError as error:
            done.losses.append(str(error))
        if sum(len(data.measurements) for data in batch) >= _BATCH_RESULTS:
            yield batch
            batch = []
    if batch:
        yield batch


def _restore_logbook(old: Store, new: Store, done: Rebuilt, readable: bool) -> None:
    events = logbook.read_events(old.logbook_folder)
    with new.write() as connection:
        logbook.add_events(connection, events.rows)
        logbook_alerts.restore(connection, old.logbook_folder)
    done.notes = sum(event.kind == "triage" for event in events.rows)
    done.losses += [
        f"{path} has {count_of(len(lines), 'damaged line')}, from line {lines[0]}. Fix it."
        for path, lines in events.damaged.items()
        if not readable
    ]
