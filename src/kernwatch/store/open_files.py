"""Every way in which this process opens a store's file.

DuckDB guards the file with a POSIX lock, which a process loses as soon as it closes any descriptor
of that file. So threads that read share one attachment, and nothing else closes the file under it.
"""

import fcntl
import os
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection

_CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "storage_compatibility_version": "v1.4.0",
    "autoinstall_known_extensions": False,
}
# In a notebook or under `python -c`, DuckDB would draw one on stdout.
_QUIET = "SET enable_progress_bar = false"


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


def open_database(path: Path, *, read_only: bool) -> Connection:
    """For a file that no other thread uses."""
    with _opening:
        return duckdb.connect(f"duckdb:{path}", read_only, _CONFIG).execute(_QUIET)


@contextmanager
def reader(path: Path) -> Iterator[Connection]:
    """Starting DuckDB costs ten times what opening a file does, so engines are kept."""
    with _opening:
        if (key := _key(path)) not in _attachments:
            _attachments[key] = _Attachment(_attach(path))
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


def copy_file(source: Path, target: Path) -> None:
    """The caller is one of the file's readers, or keeps every reader out."""
    with ExitStack() as at_once:
        attachment = _attachments.get(_key(source))
        file = (attachment.files if attachment else at_once).enter_context(source.open("rb"))
        with target.open("wb") as copy:
            shutil.copyfileobj(file, copy, 1 << 20)


def _key(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return os.getpid(), status.st_dev, status.st_ino


def _attach(path: Path) -> Connection:
    idle = _idle[os.getpid()]
    engine = idle.pop() if idle else duckdb.connect(config=_CONFIG)
    quoted = str(path).replace("'", "''")
    with ExitStack() as on_failure:
        on_failure.callback(engine.close)
        engine.execute(f"{_QUIET}; ATTACH 'duckdb:{quoted}' AS store (READ_ONLY)")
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
