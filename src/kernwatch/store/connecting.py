"""A DuckDB file: connecting to it, explaining its errors, and copying or replacing it.

DuckDB guards the file with a POSIX lock, which a process loses as soon as it closes any descriptor
of that file. So threads that read share one attachment, and nothing else closes the file under it.
"""

import fcntl
import os
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import duckdb
import pyarrow as pa

from kernwatch.errors import InputError, JobError
from kernwatch.files import no_locks, put_in_place, replacing

Connection = duckdb.DuckDBPyConnection

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "storage_compatibility_version": "v1.4.0",
    "autoinstall_known_extensions": False,
}
# In a notebook or under `python -c`, DuckDB would draw one on stdout.
_QUIET = "SET enable_progress_bar = false"
# How long to wait for a program that holds the file without our lock, such as `duckdb`.
OUTSIDER_SECONDS = 5.0

# These come from a statement or its values. A bad checksum is a bare `duckdb.Error`.
_NOT_THE_FILE = (duckdb.ProgrammingError, duckdb.DataError, duckdb.IntegrityError)
_NO_ROOM = re.compile("No space left|quota exceeded|File too large|Out of Memory")
_FORBIDDEN = re.compile("Permission denied|Read-only file system|Operation not permitted")
_NO_LOCKS = re.compile("No locks available|Function not implemented|not supported")
_REBUILD = "`kernwatch rebuild` makes it again from its run files, and keeps this file."


class DamagedError(JobError):
    """The file's content is at fault, rather than the disk, its permissions or a lock."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass
class _Attachment:
    engine: Connection
    readers: int = 0
    # An error may have left the engine unusable.
    failed: bool = False
    # Descriptors of the file, to close after it is detached.
    files: ExitStack = field(default_factory=ExitStack)


_opening = threading.RLock()
# Both by process, since an engine's threads do not survive a fork. No idle one has a file open.
_idle: dict[int, list[Connection]] = defaultdict(list)
_attachments: dict[tuple[int, ...], _Attachment] = {}


def connect(path: Path, *, read_only: bool) -> Connection:
    """For a file that no other thread uses."""

    def open_file() -> Connection:
        with _opening:
            return duckdb.connect(f"duckdb:{path}", read_only, _CONFIG).execute(_QUIET)

    return _wait_for_file(path, open_file)


@contextmanager
def attached_to_write(path: Path) -> Iterator[Connection]:
    """As `connect`, for a file that exists, on an engine that is kept."""

    def open_file() -> Connection:
        with _opening:
            return _attach(path, read_only=False)

    attachment = _Attachment(_wait_for_file(path, open_file))
    try:
        with closing(attachment.engine.cursor()) as connection:
            # The working directory may have no room. An engine that has spilled keeps its folder.
            with suppress(duckdb.NotImplementedException):
                connection.execute("SET temp_directory = ?", [f"{path}.tmp"])
            yield connection.execute(f"{_QUIET}; USE store")
    except BaseException:
        attachment.failed = True
        raise
    finally:
        # Detaching makes a checkpoint. If that fails, what was committed is still in the log.
        with suppress(duckdb.Error):
            _detach(attachment)


@contextmanager
def attached(path: Path) -> Iterator[Connection]:
    """For reading, also beside other threads."""
    with ExitStack() as held:
        yield _wait_for_file(path, lambda: held.enter_context(_reader(path)))


@contextmanager
def _reader(path: Path) -> Iterator[Connection]:
    """Starting DuckDB costs ten times what opening a file does, so engines are kept."""
    with _opening:
        if (key := _key(path)) not in _attachments:
            _attachments[key] = _Attachment(_attach(path, read_only=True))
        attachment = _attachments[key]
        attachment.readers += 1
    try:
        with closing(attachment.engine.cursor()) as connection:
            yield connection.execute(f"{_QUIET}; USE store")
    except BaseException:
        attachment.failed = True
        raise
    finally:
        with _opening:
            attachment.readers -= 1
            if not attachment.readers:
                _detach(_attachments.pop(key))
                _lock_again(path)


def is_duckdb_file(path: Path) -> bool:
    """One that is open in this process, perhaps by a notebook's own connection, is not touched."""
    with _opening:
        if _descriptors_of(path):
            return True
        with path.open("rb") as file:
            return file.read(12)[8:] == b"DUCK"


def attach(connection: Connection, path: Path, name: str, *, read_only: bool = True) -> Connection:
    quoted, mode = str(path).replace("'", "''"), "READ_ONLY" if read_only else "READ_WRITE"
    return connection.execute(f"ATTACH 'duckdb:{quoted}' AS {name} ({mode})")


def insert(connection: Connection, table: str, rows: pa.Table) -> None:
    """Columns are matched by name."""
    if len(rows):
        connection.register("new_rows", rows)
        connection.execute(f"INSERT INTO {table} BY NAME FROM new_rows")


def _key(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return os.getpid(), status.st_dev, status.st_ino


def _attach(path: Path, *, read_only: bool) -> Connection:
    idle = _idle[os.getpid()]
    engine = idle.pop() if idle else duckdb.connect(config=_CONFIG)
    with ExitStack() as on_failure:
        on_failure.callback(engine.close)
        attach(engine.execute(_QUIET), path, "store", read_only=read_only)
        on_failure.pop_all()
    return engine


def _detach(attachment: _Attachment) -> None:
    with attachment.files, ExitStack() as on_failure:
        on_failure.callback(attachment.engine.close)
        if not attachment.failed:
            attachment.engine.execute("DETACH store")
            on_failure.pop_all()
            _idle[os.getpid()].append(attachment.engine)


def _lock_again(path: Path) -> None:
    """For a notebook's own read-only connection, whose lock went with our descriptor."""
    for descriptor in _descriptors_of(path):
        with suppress(OSError):  # It was closed meanwhile.
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def _descriptors_of(path: Path) -> list[int]:
    found = []
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # Likewise.
            if os.readlink(link) == str(path):  # noqa: PTH115
                found.append(int(link.name))
    return found


def _wait_for_file(path: Path, open_file: Callable[[], Connection]) -> Connection:
    deadline = time.monotonic() + OUTSIDER_SECONDS
    while True:
        try:
            return open_file()
        except duckdb.Error as error:
            text = str(error)
            if "database file with version number" in text:
                raise newer_store(path, "was written by a newer DuckDB") from error
            if "Unique file handle conflict" in text:
                raise JobError(
                    f"{path} is open in another DuckDB connection of this process, such as a "
                    "notebook's own `duckdb.connect`. Close that connection and try again."
                ) from error
            if "Could not set lock" not in text:
                raise
            if _NO_LOCKS.search(text):
                raise no_locks(path) from error
            if time.monotonic() > deadline:
                holder = re.search(r"held in (.*? \(PID \d+\))", text)
                raise JobError(
                    f"{path} is open in {holder[1] if holder else 'another program'}. "
                    "Close it there and try again."
                ) from error
            time.sleep(0.1)


@contextmanager
def explaining_errors(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except _NOT_THE_FILE:
        raise
    except (duckdb.Error, OSError) as error:
        text = summary_of(error)
        what = f"Cannot {action} the store {path}: {text}."
        if _NO_ROOM.search(str(error)):
            raise JobError(f"{what} Make room and try again; what it holds is kept.") from error
        if _FORBIDDEN.search(str(error)) or isinstance(error, OSError):
            fix = "Check the permissions of its folder and its files, or give another --db."
            raise JobError(f"{what} {fix}") from error
        raise DamagedError(f"{what} If it is damaged, {_REBUILD}", text) from error


@contextmanager
def upgrading(path: Path) -> Iterator[None]:
    """The migration's statements are known to work, so a failure means a damaged table or row."""
    try:
        yield
    except (*_NOT_THE_FILE, ValueError, InputError) as error:
        text = summary_of(error)
        raise DamagedError(f"Cannot upgrade the store {path}: {text}. {_REBUILD}", text) from error


def summary_of(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def not_a_store(path: Path, *, damaged: bool) -> InputError | DamagedError:
    if damaged:
        reason = "it is not a DuckDB file"
        return DamagedError(f"The store {path} is damaged: {reason}. {_REBUILD}", reason)
    return InputError(
        f"{path} is not a kernwatch store. Give --db a store or a new file name; to load a file of "
        "results, use `kernwatch import`."
    )


def newer_store(path: Path, why: str) -> InputError:
    return InputError(f"{path} {why}. Upgrade kernwatch; the file was not touched.")


# Copying, removing and replacing a database's files.


def wal_of(database: Path) -> Path:
    """DuckDB's write-ahead log. After a crash it holds transactions that the file lacks."""
    return Path(f"{database}.wal")


def copy_database(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.copyfile(wal_of(source), wal_of(target))
    _copy_file(source, target)


def _copy_file(source: Path, target: Path) -> None:
    """The caller is one of the file's readers, or keeps every reader out."""
    with ExitStack() as at_once:
        attachment = _attachments.get(_key(source))
        file = (attachment.files if attachment else at_once).enter_context(source.open("rb"))
        with target.open("wb") as copy:
            shutil.copyfileobj(file, copy, 1 << 20)


def remove_database(path: Path) -> None:
    path.unlink(missing_ok=True)
    wal_of(path).unlink(missing_ok=True)


def dated_name(store: Path, label: str) -> Path:
    """A free name beside `store`, such as kernwatch.LABEL-20250314T020000.duckdb."""
    stem = f"{store.name.removesuffix('.duckdb')}.{label}-{datetime.now(UTC):%Y%m%dT%H%M%S}"
    names = (store.with_name(f"{stem}{f'-{n}' * (n > 1)}.duckdb") for n in count(1))
    return next(name for name in names if not name.exists())


def replace_database(new: Path, path: Path, label: str) -> Path:
    """Swaps `new` in with one rename. Returns the dated name under which the old file is kept."""
    old = path.stat()
    # Whoever could write the old file must be able to write the new. Only root may set the owner.
    for owner in (-1, old.st_uid):
        with suppress(OSError):
            os.chown(new, owner, old.st_gid)
    new.chmod(old.st_mode)
    kept = dated_name(path, label)
    with suppress(FileNotFoundError):
        shutil.copyfile(wal_of(path), wal_of(kept))
    try:
        os.link(path, kept)
    except OSError:  # Not every file system has links.
        with replacing(kept) as unfinished:
            _copy_file(path, unfinished)
    put_database(new, path)
    return kept


def put_database(new: Path, path: Path) -> None:
    """Another file's log must not be replayed on it."""
    wal_of(path).unlink(missing_ok=True)
    put_in_place(new, path)
