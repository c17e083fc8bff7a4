"""Locking a file, and writing one so that a crash or a power cut leaves it whole."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernwatch.errors import JobError

_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_NO_FOLDER_SYNC = (errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write and close, which takes the place of `path` unless the block raises.

    Its name is fixed, so the next writer overwrites what a killed one left. Writers of one path
    must therefore take turns.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.part")
    try:
        yield unfinished
        put_in_place(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as unfinished:
        unfinished.write_bytes(content)


def put_in_place(unfinished: Path, path: Path) -> None:
    """Renames a finished file. Both its content and its new name are on disk on return."""
    sync(unfinished)
    unfinished.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Flushes a file's content, or a folder's names where its file system and mode allow that."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not (error.errno in _NO_FOLDER_SYNC and path.is_dir()):
            raise


def open_to_lock(path: Path, flags: int = 0) -> int:
    """For writing, as an exclusive lock on NFS needs; else for reading, as a local disk allows."""
    try:
        return os.open(path, os.O_RDWR | flags, 0o666)
    except OSError as error:
        if error.errno not in _NOT_WRITABLE or (flags & os.O_CREAT and not path.exists()):
            raise
    return os.open(path, os.O_RDONLY | (flags & ~os.O_CREAT))


def is_writable(descriptor: int) -> bool:
    return fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def lock(descriptor: int, path: Path, *, shared: bool = False, wait: bool = False) -> bool:
    """False if another holds it. Closing the descriptor frees it."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    try:
        fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno == errno.EBADF:
            raise JobError(
                f"Cannot lock {path}: this user may only read it, and NFS locks only files that "
                "may be written. Let this user write to it."
            ) from error
        if error.errno in _NO_LOCKS:
            raise no_locks(path) from error
        raise
    return True


def no_locks(path: Path) -> JobError:
    return JobError(
        f"Cannot lock {path}: its file system gives no locks. Mount it with locking on, or use a "
        "folder on a local disk."
    )
