"""Connecting to a DuckDB file, and what to tell the user when that fails."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from kernwatch.errors import InputError, JobError

# How long to wait for a program that holds the file without our lock, such as `duckdb`.
OUTSIDER_SECONDS = 5.0

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "storage_compatibility_version": "v1.4.0",
    "autoinstall_known_extensions": False,
}
# These come from a statement or its values. A bad checksum is a bare `duckdb.Error`.
_NOT_THE_FILE = (duckdb.ProgrammingError, duckdb.DataError, duckdb.IntegrityError)
_NO_ROOM = re.compile("No space left|quota exceeded|File too large|Out of Memory")
_FORBIDDEN = re.compile("Permission denied|Read-only file system|Operation not permitted")
_REBUILD = "`kernwatch rebuild` makes it again from its run files, and keeps this file."


class DamagedError(JobError):
    """The store's own bytes are at fault, and not its surroundings."""


def connect(path: Path, *, read_only: bool) -> duckdb.DuckDBPyConnection:
    deadline = time.monotonic() + OUTSIDER_SECONDS
    while True:
        try:
            connection = duckdb.connect(f"duckdb:{path}", read_only=read_only, config=_CONFIG)
            # In a notebook or under `python -c`, DuckDB would draw one on stdout.
            return connection.execute("SET enable_progress_bar = false")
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
