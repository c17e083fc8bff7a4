"""Making a store again from the union of its own runs and events, and those of a backup.

The journal is first made whole, by steps that each only add to it or set a wrong copy aside. Then
a new file is made of it, and takes the old one's place in one step. So it may be killed anywhere.
"""

import shlex
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from kernwatch.errors import InputError, JobError
from kernwatch.files import sync, write_whole
from kernwatch.formats.runfile import packed, packed_name, read_run_file
from kernwatch.model.metric import count_of
from kernwatch.model.run import RunData
from kernwatch.paths import require_writable
from kernwatch.store import event_copies, format1_alerts, journal, logbook, upgrade
from kernwatch.store.check import find_unreadable
from kernwatch.store.connecting import (
    attach,
    connect,
    is_duckdb_file,
    put_database,
    replace_database,
)
from kernwatch.store.copies import UNREADABLE, Copies, Copy, Verdict, how_to_choose
from kernwatch.store.database import Store, UntouchedStore
from kernwatch.store.event_copies import Events
from kernwatch.store.ingest import add_runs, ingest
from kernwatch.store.joining import Joiner
from kernwatch.store.queries import INTO

# Runs are stored together up to this many results, which bounds memory.
_BATCH_RESULTS = 100_000
_MOST_CONFLICTS = 10


@dataclass
class Rebuilt:
    runs: int = 0
    results: int = 0
    notes: int = 0
    # Where the file that was replaced is kept.
    old_file: Path | None = None
    # The runs whose files had to be written, from the old store or from the backup.
    restored: set[str] = field(default_factory=set)
    # Each run with a copy that was wrong, and where the copy that was taken is from.
    corrected: dict[str, Path] = field(default_factory=dict)
    # Whether neither an old store nor a logbook had the notes and hidden runs.
    without_decisions: bool = False
    # Whether the store had runs, and none of them was in the backup.
    joined: bool = False
    # A sentence on each thing that could not be brought back.
    losses: list[str] = field(default_factory=list)


def rebuild_store(
    store: Store, trusted: Collection[Path] = (), *, give_up: bool = False
) -> Rebuilt:
    """With `give_up`, the journal stops listing whatever no copy has."""
    if not journal.run_files(store.journal_folder):
        if not store.exists:
            raise InputError(
                f"There is no store at {store.path}, and no run file in {store.journal_folder}. "
                "Give --db the store to rebuild."
            )
        store.require_duckdb_file()
    store.require_ours()
    require_writable(store.path)
    with store.exclusive() as old:
        return _Union([old], trusted, "kernwatch rebuild").replace("before-rebuild", give_up)


def restore_store(
    store: Store, path: Path, trusted: Collection[Path] = (), *, merge: bool = False
) -> Rebuilt:
    """`merge` takes a backup even if it seems to be another store's."""
    backup, quoted = UntouchedStore(path), shlex.quote(str(path))
    if backup.path == store.path:
        raise InputError(f"{path} is the store itself. Give a backup, or run `kernwatch rebuild`.")
    if not backup.path.exists():
        raise InputError(f"There is no backup {path}. Give its file, or a folder of backups.")
    backup.require_ours()
    if why := find_unreadable(backup):
        raise JobError(
            f"The backup {path} is damaged, so nothing was changed. {why} Give an older one, or "
            f"mend it from its own journal with `kernwatch rebuild --db {quoted}`."
        )
    require_writable(store.path)
    if store.exists and store.path.suffix == ".duckdb" and not is_duckdb_file(store.path):
        store.journal_folder.mkdir(exist_ok=True)  # With a journal, it counts as a damaged store.
    store.require_ours()
    store.path.parent.mkdir(parents=True, exist_ok=True)
    with store.exclusive() as old:
        union = _Union([backup, old], trusted, f"kernwatch restore {quoted}{' --merge' * merge}")
        theirs, ours = union.copies.of(backup), union.copies.of(old)
        arrived = {part for part, _ in logbook.read_arrivals(old.logbook_folder).rows}
        if (
            ours
            and theirs
            and arrived.union(c.part for c in ours).isdisjoint(c.part for c in theirs)
        ):
            union.done.joined = True
            if not (merge or _continues(union.copies, backup, ours)):
                raise InputError(
                    f"{path} seems to be a backup of another store: it has no run in common with "
                    f"{store.path}. Nothing was changed. Give --db the store to restore, or add "
                    "--merge to join the two."
                )
        return union.replace("before-restore")


def _continues(copies: Copies, backup: Store, ours: list[Copy]) -> bool:
    """Whether the runs go on where the backup ends, as when the nights went on after a loss."""
    with backup.read() as connection:
        query = """SELECT project, device, strftime(max(date), '%Y-%m-%dT%H:%M:%S') FROM runs
                   GROUP BY ALL"""
        ends = {row[:2]: row[2] for row in connection.execute(query).fetchall()}
    runs = (copies.read(copy).run for copy in ours if copies.is_readable(copy))
    return all(run.date[:19] > ends.get((run.revision.project, run.device), "9") for run in runs)


class _Union:
    """The last of the stores is the one to replace, whose lock is held."""

    def __init__(self, stores: Sequence[Store], trusted: Collection[Path], command: str) -> None:
        self._stores, self._store, self._command = stores, stores[-1], command
        self._trusted = trusted
        self.copies, self.done = Copies(stores, trusted), Rebuilt()
        # The parts of which less is left than was once stored.
        self._missing: list[str] = []

    def replace(self, label: str, give_up: bool = False) -> Rebuilt:
        store, done = self._store, self.done
        verdicts = list(self.copies.verdicts())
        events = event_copies.read_all(self._stores, self._trusted)
        self._require_no_conflict(verdicts, events)
        done.without_decisions = not (events.stored or store.logbook_folder.is_dir())
        self._save_logbook(events, give_up)
        files = self._save_run_files(verdicts)
        if give_up:
            self._give_up(verdicts, files)
        folder = store.path.with_name(f".{store.path.name}.rebuilding")
        shutil.rmtree(folder, ignore_errors=True)
        try:
            new = Store(folder / "new.duckdb")
            self._fill(new, files, events)
            if store.exists:
                done.old_file = replace_database(new.path, store.path, label)
            else:
                put_database(new.path, store.path)
            store.loss_mark.unlink(missing_ok=True)
            with store.read() as connection:
                logbook.mirror(connection, store.logbook_folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return done

    def _require_no_conflict(self, verdicts: list[Verdict], events: Events) -> None:
        """A changed file with no other copy is only left out, since the store can do without it."""
        conflicts = [
            f"The run {one.run}: {one.describe()} {self._choice([c.path for c in one.copies])}"
            for one in verdicts
            if not one.best and (one.disputes or not all(copy.is_file for copy in one.copies))
        ]
        conflicts += [
            f"A decision: {one.describe()} {self._choice([one.old_path, one.path])}"
            for one in events.conflicts
        ]
        if conflicts:
            start = f"Nothing was changed, because of {count_of(len(conflicts), 'conflict')}."
            raise JobError("\n".join([start, *conflicts[:_MOST_CONFLICTS]]))

    def _choice(self, paths: list[Path]) -> str:
        return how_to_choose(self._command, paths)

    def _save_logbook(self, events: Events, give_up: bool) -> None:
        """First, so that whatever is stopped after it is known to lack those runs."""
        folder = self._store.logbook_folder
        self._save_arrivals()
        logbook.add_agreements(folder, self.copies.agreements)
        lost = [line for line in events.damaged if line.lost]
        self.done.losses += [
            f"{one.path} has a damaged {one.where}. Fix or delete it." for one in lost
        ]
        lost = [] if give_up else lost
        lines = [event.line() for event in events.sound.values()]
        lines += [line.text for line in lost if line.path == folder / logbook.EVENTS]
        mended = {line.path for line in events.damaged if line.path.parent == folder}
        mended -= {line.path for line in lost}
        if folder / logbook.EVENTS in mended:
            shutil.copyfile(folder / logbook.EVENTS, _aside(folder / logbook.EVENTS))
        write_whole(folder / logbook.EVENTS, logbook.text_of(lines))
        for path in mended - {folder / logbook.EVENTS}:
            path.rename(_aside(path))
        for backup in self._stores[:-1]:
            for marker in (p for own in journal.marker_folders(backup) for p in own.rglob("*")):
                if marker.is_file():
                    place = marker.relative_to(backup.journal_folder)
                    write_whole(self._store.journal_folder / place, b"")

    def _save_arrivals(self) -> None:
        arrivals = map(logbook.arrival_line, self.copies.arrivals)
        write_whole(self._store.logbook_folder / logbook.ARRIVALS, logbook.text_of(arrivals))

    def _give_up(self, verdicts: list[Verdict], files: dict[str, Path]) -> None:
        """What is left of a lost run's files is kept, under names that nothing reads."""
        useless = set(self.copies.unreadable)
        for verdict in (one for one in verdicts if one.part in self._missing):
            if verdict.best:
                self.copies.arrived[verdict.part] = verdict.best.extent
            else:
                self.copies.arrived.pop(verdict.part, None)
                useless.update(copy.path for copy in verdict.copies if copy.is_file)
        for path in filter(Path.exists, useless.difference(files.values())):
            path.rename(_aside(path))
        self._save_arrivals()
        self._missing.clear()

    def _save_run_files(self, verdicts: list[Verdict]) -> dict[str, Path]:
        """Returns each part's file in the journal, once that has the best copy of each."""
        store, files = self._store, {}
        # A file with several parts goes as a whole.
        wrong = {
            copy.path
            for verdict in verdicts
            for copy in verdict.copies
            if verdict.best and copy.is_file and copy.store is store and _loses(copy, verdict)
        }
        for verdict in verdicts:
            arrived, best = self.copies.arrived.get(verdict.part), verdict.best
            if best is None or (arrived is not None and best.extent < arrived):
                self._note_loss(verdict)
            if best is None:
                continue
            if any(map(verdict.is_wrong, verdict.copies)):
                self.done.corrected[verdict.run] = best.path
            files[verdict.part] = best.path
            if best.store is not store or not best.is_file or best.path in wrong:
                files[verdict.part] = self._write(best)
                self.done.restored.add(verdict.run)
        for path, why in self.copies.unreadable.items():
            if path.parent == store.journal_folder and self.copies.part_in(path) in files:
                wrong.add(path)
            elif self.copies.part_in(path) not in files:
                self.done.losses.append(why)
        for path in wrong.difference(files.values()):
            path.rename(_aside(path))
        sync(store.journal_folder)
        return files

    def _write(self, best: Copy) -> Path:
        """A sound file is copied as it is."""
        if best.is_file and best.checksum and best.verified is not False:
            name, content = best.path.name, best.path.read_bytes()
        else:
            name, content = packed_name(best.part), packed([self.copies.read(best)])
        if (path := self._store.journal_folder / name).exists():
            shutil.copyfile(path, _aside(path))
        write_whole(path, content)
        return path

    def _note_loss(self, verdict: Verdict) -> None:
        self._missing.append(verdict.part)
        if changed := [copy.path for copy in verdict.copies if copy.verified is False]:
            self.done.losses.append(
                f"The run file of {verdict.part} was changed, and is left out. "
                f"{self._choice(changed)}"
            )
        elif verdict.part not in map(self.copies.part_in, self.copies.unreadable):
            state = "cut short" if verdict.best else "missing"
            self.done.losses.append(f"The run file of {verdict.part} is {state}.")

    def _fill(self, new: Store, files: dict[str, Path], events: Events) -> None:
        """In the order in which the parts first arrived, which gives runs their names."""
        arrived = self.copies.arrived
        with new.write() as connection:  # Which run a shard joins depends on what was hidden.
            logbook.add_events(connection, [e for e in events.sound.values() if e.kind == "hiding"])
        steps = (
            (part, files[part], extent if extent < arrived[part] else None)
            for part, extent in self.copies.arrivals
            if part in files
        )
        for batch in _batches(steps):
            ingest(new, batch)
        with new.write() as connection:
            logbook.add_events(connection, events.sound.values())
            for store in reversed(self._stores):
                format1_alerts.add_from_logbook(connection, store.logbook_folder)
            logbook.set_missing(connection, self._missing)
        # The next command stores an open file, if its collector is dead.
        others = {p: f for p, f in files.items() if p not in arrived and not journal.is_open(f)}
        for batch in _batches((part, path, None) for part, path in others.items()):
            with new.write() as connection:
                joiner = Joiner(connection)
                add_runs(
                    connection, [d for d in batch if not (arrived and _stored_since(joiner, d))]
                )
        with closing(connect(new.path, read_only=False)) as connection:
            for store in (store for store in reversed(self._stores) if store in events.stored):
                with suppress(*UNREADABLE):
                    upgrade.copy_what_users_added(attach(connection, store.path, "old"))
                connection.execute("DETACH DATABASE IF EXISTS old")
            parts = journal.read_stored_parts(connection)
            # Closing a file would hide a failure to fold its log in.
            connection.execute("CHECKPOINT")
        self.done.runs = len({part.run for part in parts})
        self.done.results = sum(part.results for part in parts)
        self.done.notes = sum(event.kind == "triage" for event in events.sound.values())


def _loses(copy: Copy, verdict: Verdict) -> bool:
    """A shorter file stays beside a longer one, as an import leaves it, unless it is replaced."""
    assert verdict.best
    is_replaced = verdict.best.store is not copy.store or not verdict.best.is_file
    return verdict.is_wrong(copy) or is_replaced


def _aside(path: Path) -> Path:
    """A name for a damaged file, which nothing reads."""
    names = (Path(f"{path}{f'.{n}' * (n > 1)}.damaged") for n in count(1))
    return next(name for name in names if not name.exists())


def _stored_since(joiner: Joiner, data: RunData) -> bool:
    """An import that was killed leaves a file, whose rows a later try may have put in another."""
    if data.run.kind != "imported" or not (data.run.group or "").startswith(INTO):
        return False
    return joiner.place(data, dated=True).part is None


def _cut(data: RunData, extent: logbook.Extent) -> RunData:
    results, checkpoints = (
        data.measurements[: extent.results],
        data.checkpoints[: extent.checkpoints],
    )
    return replace(data, measurements=results, checkpoints=checkpoints, complete=False)


def _batches(steps: Iterable[tuple[str, Path, logbook.Extent | None]]) -> Iterator[list[RunData]]:
    """A part that came in several steps does so again, which keeps the order of its run's rows."""
    batch: list[RunData] = []
    for part, path, extent in steps:
        own = (d for d in read_run_file(journal.current_name(path)) if d.run.id == part)
        batch += [data if extent is None else _cut(data, extent) for data in own]
        if sum(len(data.measurements) for data in batch) >= _BATCH_RESULTS:
            yield batch
            batch = []
    if batch:
        yield batch
