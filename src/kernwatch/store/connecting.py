"""Connecting to a DuckDB file, and what to tell the user when that fails."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import duckdb

from kernwatch.errors import InputError, JobError

# How long to wait for a program that holds the file without our lock, such as `duckdb`.
OUTSIDER_SECONDS = 5.0

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "storage_compatibility_version": "v1.4.0",
    "autoinstall_known_extensions": False,
}
# In a notebook or under `python -c`, DuckDB would draw one on stdout.
_QUIET = "SET enable_progress_bar = false"
# By process, since an engine's threads do not survive a fork. None has a file open.
_idle: dict[int, list[duckdb.DuckDBPyConnection]] = defaultdict(list)
# These come from a statement or its values. A bad checksum is a bare `duckdb.Error`.
_NOT_THE_FILE = (duckdb.ProgrammingError, duckdb.DataError, duckdb.IntegrityError)
_NO_ROOM = re.compile("No space left|quota exceeded|File too large|Out of Memory")
_FORBIDDEN = re.compile("Permission denied|Read-only file system|Operation not permitted")
_REBUILD = "`kernwatch rebuild` makes it again from its run files, and keeps this file."


class DamagedError(JobError):
    """The store's own bytes are at fault, and not its surroundings."""


def connect(path: Path, *, read_only: bool) -> duckdb.DuckDBPyConnection:
    name = f"duckdb:{path}"
    return _patiently(path, lambda: duckdb.connect(name, read_only, _CONFIG).execute(_QUIET))


@contextmanager
def attached(path: Path) -> Iterator[duckdb.DuckDBPyConnection]:
    """For reading. Starting DuckDB costs ten times what opening a file does, so it is kept."""
    try:
        engine = _idle[os.getpid()].pop()
    except IndexError:
        engine = duckdb.connect(config=_CONFIG)
    quoted = str(path).replace("'", "''")
    attach = f"{_QUIET}; ATTACH 'duckdb:{quoted}' AS store (READ_ONLY); USE store"
    with ExitStack() as on_failure:
        on_failure.callback(engine.close)
        with closing(engine.cursor()) as connection:
            yield _patiently(path, lambda: connection.execute(attach))
        engine.execute("DETACH store")
        on_failure.pop_all()
    _idle[os.getpid()].append(engine)


def _patiently(
    path: Path, open_file: Callable[[], duckdb.DuckDBPyConnection]
) -> duckdb.DuckDBPyConnection:
    deadline = time.monotonic() + OUTSIDER_SECONDS
    while True:
        try:
            return open_file()
        except duckdb.IOException as error:
            if "database file with version number" in str(error):
                raise newer_store(path, "was written by a newer DuckDB") from error
            if "Could not set lock" not in str(error):
                raise
            if time.monotonic() > deadline:
                holder = re.search(r"held in (.*? \(PID \d+\))", str(error))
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
