"""`flock`, also on NFS, where an exclusive lock needs a file that is open for writing."""

import errno
import fcntl
import os
from pathlib import Path

from kernwatch.errors import JobError

_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


def open_to_lock(path: Path, flags: int = 0) -> int:
    """For writing, or else for reading, which does for any lock on a local disk."""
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
