"""Opening the store. Connections are short, so that readers and the writer take turns."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

from kernwatch.errors import InputError, JobError
from kernwatch.files import is_writable, lock, open_to_lock
from kernwatch.formats.runfile import packed_name
from kernwatch.model.metric import count_of
from kernwatch.paths import require_writable
from kernwatch.store import checksums, logbook, upgrade
from kernwatch.store.connecting import (
    DamagedError,
    attach,
    attached,
    attached_to_write,
    connect,
    copy_database,
    explaining_errors,
    is_duckdb_file,
    newer_store,
    not_a_store,
    put_database,
    remove_database,
    replace_database,
    upgrading,
    wal_of,
)

Connection = duckdb.DuckDBPyConnection

LOCK_SECONDS = 120.0
_first_open = threading.Lock()
# The state of each store's files when it was last found to have all of its journal.
_up_to_date: dict[Path, object] = {}
# The revision before this process's writes, and after the last of them; None while it writes.
_own_writes: dict[Path, tuple[tuple[int, ...], tuple[int, ...] | None]] = {}

AFTER_A_LOSS = (
    "Run `kernwatch restore` with a backup that has it, or `kernwatch rebuild --give-up` to go on "
    "without it."
)


class Store:
    """A store's file. One that does not exist yet reads as empty; the first write makes it."""

    _makes_locks = True
    # Of a link to an earlier time: the mark of its state, unless that is the present one, and the
    # time by which a collector is overdue.
    mark = ""
    clock: datetime | None = None

    def __init__(self, path: Path, *, may_be_damaged: bool = False) -> None:
        self.path = path.resolve()
        self._may_upgrade = True
        # The revision at which it was last found to be of the current format.
        self._found_current: tuple[int, ...] | None = None
        if self.path.is_dir():
            raise InputError(
                f"{path} is a folder, not a store. Give a file, such as {path}/x.duckdb."
            )
        if not may_be_damaged:
            self.require_duckdb_file()

    @property
    def exists(self) -> bool:
        return self.path.exists() and self.path.stat().st_size > 0

    @property
    def journal_folder(self) -> Path:
        """The run files of the runs that were collected into this store."""
        return self.path.with_name(f"{self.path.name.removesuffix('.duckdb')}.runs")

    @property
    def logbook_folder(self) -> Path:
        """Its dot keeps `kernwatch import` of the journal folder out of it."""
        return self.journal_folder / ".logbook"

    @property
    def loss_mark(self) -> Path:
        """It exists from when a new file takes a lost one's place, until a rebuild."""
        return self.logbook_folder / "store-was-lost"

    @property
    def revision(self) -> tuple[int, ...]:
        """Changes whenever the store's content does, without opening it: a key for caches."""
        return _revision(self.path)

    def require_duckdb_file(self) -> None:
        with explaining_errors(self.path, "read"):
            is_foreign = self.exists and not is_duckdb_file(self.path)
        if is_foreign:
            raise not_a_store(self.path, damaged=self.journal_folder.is_dir())

    def require_ours(self) -> None:
        """Refuses a newer store, or another program's file. A damaged store passes."""
        with suppress(DamagedError):
            self.require_duckdb_file()
            if self.exists:
                with self.read_unmigrated():
                    pass

    def require_history(self) -> None:
        """Call it before showing or sending alerts, which a store without its past runs lacks."""
        is_gone = not self.exists and self.logbook_folder.is_dir()
        if is_gone or os.path.exists(self.loss_mark):  # noqa: PTH110
            raise JobError(
                f"The file {self.path} was lost, and the runs from before are only in its journal. "
                "`kernwatch rebuild` brings them back."
            )
        self.require_up_to_date()

    def require_up_to_date(self) -> None:
        """Refuses an old file beside a newer journal, such as one copied back from a backup."""
        logs = sorted(self.logbook_folder.glob("*.jsonl"))
        state = self.revision, _stamp(self.journal_folder), *map(_stamp, logs)
        if (
            not self.exists
            or not self.journal_folder.is_dir()
            or _up_to_date.get(self.path) == state
        ):
            return
        with self.read() as connection:
            parts, events, lost = logbook.find_lacking(connection, self.logbook_folder)
            if not (self.logbook_folder / logbook.ARRIVALS).exists():
                parts = _count_unknown_files(connection, self.journal_folder)
        if parts or events:
            lacking = [count_of(parts, "run file")] * bool(parts)
            lacking += [count_of(events, "decision")] * bool(events)
            raise JobError(
                f"{self.path} is older than its journal, and lacks {' and '.join(lacking)} of it. "
                "`kernwatch rebuild` brings it up to date."
            )
        if lost:
            raise JobError(
                f"{self.path} has lost {count_of(len(lost), 'run file')}, such as {lost[-1]}, so "
                f"its answers may be wrong. {AFTER_A_LOSS}"
            )
        _up_to_date[self.path] = state

    def require_writable(self) -> None:
        """Call it before a long job. A busy store passes, since the run can wait in its journal."""
        with suppress(JobError), self.read():
            pass
        require_writable(self.path)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """A connection for one thread. Do not open another inside it: a writer may be between."""
        if not self.exists:
            with closing(duckdb.connect()) as empty:
                yield upgrade.initialise(empty)
            return
        with self.read_unmigrated() as connection:
            if self._is_current(connection):
                yield connection
                return
        self.try_upgrade()
        with self.read_unmigrated() as connection:
            if self._is_current(connection):
                yield connection
                return
            folder = _upgraded_copy(self.path, self.revision)
            with closing(connect(Path(folder.name, "copy"), read_only=True)) as copy:
                yield copy

    @contextmanager
    def read_unmigrated(self) -> Iterator[Connection]:
        """Reads any known format as it is. Nobody writes to the file or its logbook meanwhile."""
        with explaining_errors(self.path, "read"):
            with _first_open:
                # A file that is refused must not even gain lock files.
                if self._makes_locks and not (lock_file := Path(f"{self.path}.lock")).exists():
                    with attached(self.path) as connection:
                        self._require_format(connection)
                    with suppress(OSError):  # The folder may be read-only.
                        lock_file.touch()
            with self._lock(write=False), attached(self.path) as connection:
                if self._found_current != self.revision:
                    self._require_format(connection)
                yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """One transaction: all of it is stored, or none."""
        self.upgrade()  # It also refuses a file that is not ours, before any writer opens it.
        with explaining_errors(self.path, "write"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock(write=True), _own_write(self.path):
                if not self.exists:
                    self._create()
                with attached_to_write(self.path) as connection:
                    self._require_format(connection)
                    connection.begin()
                    with checksums.recording(connection):
                        yield connection
                    with logbook.mirroring(connection, self.logbook_folder):
                        connection.commit()
                self._found_current = self.revision

    @contextmanager
    def exclusive(self) -> Iterator["Store"]:
        """Keeps every other kernwatch process out. Use only the store that it yields meanwhile."""
        with explaining_errors(self.path, "write"), self._lock(write=True):
            yield _LockedStore(self.path)

    def shared(self) -> AbstractContextManager[None]:
        """Keeps writers out, even of a file that cannot be read."""
        return self._lock(write=False)

    def upgrade(self) -> Path | None:
        """Migrates an older store to the current format, and returns the backup that it made."""
        if not self.is_outdated():
            return None
        with self.exclusive() as held:
            return self._migrate() if held.is_outdated() else None

    def try_upgrade(self) -> Path | None:
        """For readers. Where it fails, they read an upgraded copy."""
        if self._may_upgrade:
            try:
                return self.upgrade()
            except JobError:
                self._may_upgrade = False
        return None

    def is_outdated(self) -> bool:
        if not self.exists or self._found_current == self.revision:
            return False
        with self.read_unmigrated() as connection:
            return not self._is_current(connection)

    def _is_current(self, connection: Connection) -> bool:
        if self._found_current != self.revision and upgrade.read_format(connection) != str(
            upgrade.FORMAT
        ):
            return False
        self._found_current = self.revision
        return True

    def _migrate(self) -> Path:
        """The file is replaced in one step, so a crash leaves the old store or the new."""
        # Fails unless the file may be written, and leaves no log for the new file to replay.
        with closing(connect(self.path, read_only=False)) as connection:
            connection.execute("CHECKPOINT")
        with self._unfinished() as unfinished:
            with upgrading(self.path):
                _copy_upgraded(self.path, unfinished)
            with closing(connect(unfinished, read_only=True)) as connection:
                logbook.mirror(connection, self.logbook_folder)
            return replace_database(unfinished, self.path, "before-upgrade")

    def _create(self) -> None:
        if any(self.logbook_folder.glob("*.jsonl")):
            self.loss_mark.touch()
        with self._unfinished() as unfinished:
            _write_empty_store(unfinished)
            put_database(unfinished, self.path)

    @contextmanager
    def _unfinished(self) -> Iterator[Path]:
        # DuckDB names a database by the start of its file's name, which must not be `old`.
        remove_database(path := self.path.with_name(f".new.{self.path.name}"))
        try:
            yield path
        finally:
            remove_database(path)

    def _lock(self, *, write: bool) -> AbstractContextManager[None]:
        return fair_lock(self.path, write=write, seconds=LOCK_SECONDS)

    def _require_format(self, connection: Connection) -> None:
        version = upgrade.read_format(connection)
        if version is None:
            raise not_a_store(self.path, damaged=False)
        if version not in map(str, range(1, upgrade.FORMAT + 1)):
            reads = f"this kernwatch reads format {upgrade.FORMAT}"
            raise newer_store(self.path, f"has format {version[:20]}, and {reads}")


class _LockedStore(Store):
    """A store whose lock the caller holds. Reading it changes nothing."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, may_be_damaged=True)
        self._may_upgrade = False

    def _lock(self, *, write: bool) -> AbstractContextManager[None]:
        return nullcontext()


class UntouchedStore(_LockedStore):
    """A backup that is only read: it is not upgraded, and gains no lock files."""

    _makes_locks = False

    def _lock(self, *, write: bool) -> AbstractContextManager[None]:
        is_in_use = Path(f"{self.path}.lock").exists()
        return Store._lock(self, write=write) if is_in_use else nullcontext()


def _write_empty_store(path: Path) -> None:
    with closing(connect(path, read_only=False)) as connection:
        upgrade.initialise(connection).execute("CHECKPOINT")


def _count_unknown_files(connection: Connection, folder: Path) -> int:
    """For a journal that was copied without its logbook. A first import's files do not count."""
    parts = [part for (part,) in connection.execute("SELECT part FROM parts").fetchall()]
    known = {packed_name(part).removesuffix(".gz") for part in parts}
    files = (path.name.removesuffix(".gz") for path in folder.glob("[!.]*"))
    return len({name for name in files if name.endswith(".jsonl")} - known) if parts else 0


@lru_cache(maxsize=2)
def _upgraded_copy(path: Path, _key: tuple[int, ...]) -> "TemporaryDirectory[str]":
    """The folder goes when it leaves the cache, or the process ends."""
    folder = TemporaryDirectory(prefix="kernwatch-")
    # The store is attached to its readers' engine, and DuckDB allows a process only one.
    copy_database(path, old := Path(folder.name, "old"))
    with upgrading(path):
        _copy_upgraded(old, Path(folder.name, "copy"))
    remove_database(old)
    return folder


def _copy_upgraded(source: Path, target: Path) -> None:
    with closing(connect(target, read_only=False)) as connection:
        upgrade.migrate(attach(connection, source, "old"))
        connection.execute("CHECKPOINT")


def _revision(path: Path) -> tuple[int, ...]:
    return tuple(number for file in (path, wal_of(path)) for number in _stamp(file))


def others_revision(path: Path) -> tuple[int, ...]:
    """As `Store.revision`, but this process's own transactions do not change it."""
    now = _revision(path)
    before, after = _own_writes.get(path, (now, now))
    return before if after in (None, now) else now


@contextmanager
def _own_write(path: Path) -> Iterator[None]:
    _own_writes[path] = (before := others_revision(path)), None
    try:
        yield
    finally:
        _own_writes[path] = before, _revision(path)


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size


@contextmanager
def fair_lock(store: Path, *, write: bool, seconds: float) -> Iterator[None]:
    """Between the processes and threads that use one store.

    DuckDB lets in many readers or one writer, and refuses the rest at once; a writer that only
    retried could starve behind steady readers. Here everyone passes a gate first. A writer keeps
    the gate shut while the readers inside leave.
    """
    deadline = time.monotonic() + seconds
    with ExitStack() as held:
        with _locked(store, "gate", write, deadline):
            held.enter_context(_locked(store, "lock", write, deadline))
        yield


@contextmanager
def _locked(store: Path, suffix: str, write: bool, deadline: float) -> Iterator[None]:
    path = Path(f"{store}.{suffix}")
    try:
        descriptor = open_to_lock(path, os.O_CREAT)
    except OSError:
        if write:
            raise
        yield  # A read-only folder without lock files, where no writer has been.
        return
    try:
        # Readers pass the gate one by one, but for those to whom NFS would refuse that lock.
        shared = not write and (suffix == "lock" or not is_writable(descriptor))
        while not lock(descriptor, path, shared=shared):
            if time.monotonic() > deadline:
                raise JobError(
                    f"Another kernwatch process has kept {store} busy for too long. Try again "
                    "when it is done."
                )
            time.sleep(0.003)
        yield
    finally:
        os.close(descriptor)
