"""Connecting to a DuckDB file, and what to tell the user when that fails."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import duckdb

from kernwatch.errors import InputError, JobError
from kernwatch.flock import no_locks
from kernwatch.store.open_files import Connection, open_database, reader

# How long to wait for a program that holds the file without our lock, such as `duckdb`.
OUTSIDER_SECONDS = 5.0

# These come from a statement or its values. A bad checksum is a bare `duckdb.Error`.
_NOT_THE_FILE = (duckdb.ProgrammingError, duckdb.DataError, duckdb.IntegrityError)
_NO_ROOM = re.compile("No space left|quota exceeded|File too large|Out of Memory")
_FORBIDDEN = re.compile("Permission denied|Read-only file system|Operation not permitted")
_NO_LOCKS = re.compile("No locks available|Function not implemented|not supported")
_REBUILD = "`kernwatch rebuild` makes it again from its run files, and keeps this file."


class DamagedError(JobError):
    """The store's own bytes are at fault, and not its surroundings."""


def connect(path: Path, *, read_only: bool) -> Connection:
    return _patiently(path, lambda: open_database(path, read_only=read_only))


@contextmanager
def attached(path: Path) -> Iterator[Connection]:
    """For reading, also beside other threads."""
    with ExitStack() as held:
        yield _patiently(path, lambda: held.enter_context(reader(path)))


def _patiently(path: Path, open_file: Callable[[], Connection]) -> Connection:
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
def explained(path: Path, action: str) -> Iterator[None]:
    try:
        yield
    except _NOT_THE_FILE:
        raise
    except (duckdb.Error, OSError) as error:
        text = str(error).partition("\n")[0].rstrip(".")
        what = f"Cannot {action} the store {path}: {text}."
        if _NO_ROOM.search(str(error)):
            raise JobError(f"{what} Make room and try again; what it holds is kept.") from error
        if _FORBIDDEN.search(str(error)) or isinstance(error, OSError):
            fix = "Check the permissions of its folder and its files, or give another --db."
            raise JobError(f"{what} {fix}") from error
        raise DamagedError(f"{what} If it is damaged, {_REBUILD}") from error


def not_a_store(path: Path, *, damaged: bool) -> InputError | DamagedError:
    if damaged:
        return DamagedError(f"The store {path} is damaged: it is no DuckDB file. {_REBUILD}")
    return InputError(
        f"{path} is not a kernwatch store. Give --db a store or a new file name; to load a file of "
        "results, use `kernwatch import`."
    )


def newer_store(path: Path, why: str) -> InputError:
    return InputError(f"{path} {why}. Upgrade kernwatch; the file was not touched.")
