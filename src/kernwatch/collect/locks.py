"""A card times for one process on the whole machine, and one job never runs twice on a store."""

import errno
import os
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from kernwatch import flock
from kernwatch.errors import JobError
from kernwatch.model.device import Card
from kernwatch.model.hashing import digest
from kernwatch.model.run import now

_VARIABLE = "KERNWATCH_LOCK_DIR"
_SHARED_MEMORY, _RUN_LOCK = Path("/dev/shm"), Path("/run/lock")
_HOLDER_BYTES = 200


@contextmanager
def lock_job(store: Path, job: object) -> Iterator[None]:
    def refuse(holder: str) -> None:
        raise JobError(
            f"This collection is already running{holder}, so this start does nothing. Wait for "
            "it, or end it with SIGTERM, which keeps what it has measured. --time-budget keeps "
            "a night from running into the next."
        )

    path = Path(f"{store}.job-{digest(job)[:12]}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):  # A store's file system may lack the links that `_open` makes.
        path.touch(exist_ok=False)
    with _locked(path, refuse):
        yield


@contextmanager
def lock_cards(cards: Sequence[Card], say: Callable[[str], None]) -> Iterator[None]:
    """Waits for the cards, after `say` has said for whom. A `say` that raises prevents the wait.

    Everyone locks in the same order, so no two wait for each other. Do not nest it.
    """

    def announce(card: Card, holder: str) -> None:
        say(f"Waiting for {card.label}, which another kernwatch command is using{holder}.")

    with ExitStack() as held:
        for name, card in sorted({_file_name(card): card for card in cards}.items()):
            for folder in lock_folders():
                try:
                    held.enter_context(_locked(folder / name, partial(announce, card)))
                except OSError as error:
                    raise JobError(
                        f"Cannot lock {card.label} with {folder / name}: {error.strerror}. "
                        f"Correct that, or set {_VARIABLE} for everyone on this machine to a "
                        "folder that all may write to."
                    ) from error
        yield


def lock_folders() -> list[Path]:
    """/tmp will not do, since a systemd service may have its own.

    Everyone may write to /dev/shm, but logind may remove a user's files from it at logout. It
    leaves /run/lock alone, which some distributions keep for root.
    """
    if named := os.environ.get(_VARIABLE):
        if not Path(named).is_absolute():
            raise JobError(f"{_VARIABLE} is {named!r}. Give the folder's absolute path.")
        return [Path(named)]
    return [_SHARED_MEMORY, _RUN_LOCK] if os.access(_RUN_LOCK, os.W_OK) else [_SHARED_MEMORY]


def _file_name(card: Card) -> str:
    """Never from the index, which depends on the mask, or a host name, which a container changes.

    GPUs that report neither a UUID nor a PCI address share one lock.
    """
    name = "cpu" if card.vendor == "cpu" else f"gpu-{digest(card.uuid or card.pci)[:16]}"
    return f"kernwatch-{name}.lock"


@contextmanager
def _locked(path: Path, when_taken: Callable[[str], None]) -> Iterator[None]:
    """Linux frees the lock of a process that dies, and no child process inherits it."""
    while True:
        descriptor = _open(path)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "Not a regular file", str(path))
            if not flock.lock(descriptor, path):
                holder = os.pread(descriptor, _HOLDER_BYTES, 0).decode(errors="replace").strip()
                when_taken(f" ({holder})" if holder else "")
                flock.lock(descriptor, path, wait=True)
            if not _is_at(descriptor, path):
                continue  # The last holder removed this file, and others will lock its successor.
            try:
                if os.fstat(descriptor).st_nlink == 1:  # A hard link may be to any file.
                    _write_holder(descriptor)
                yield
            finally:
                with suppress(OSError):  # Another user's file stays, and is used again.
                    path.unlink()
            return
        finally:
            os.close(descriptor)


def _open(path: Path) -> int:
    """Without O_CREAT, which fs.protected_regular refuses for another user's file."""
    while True:
        try:
            return flock.open_to_lock(path, os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            # The file gets its name only once every user may open it, whatever our umask is.
            with tempfile.NamedTemporaryFile(dir=path.parent) as new, suppress(FileExistsError):
                os.fchmod(new.fileno(), 0o666)
                os.link(new.name, path)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.lstat())
    except FileNotFoundError:
        return False


def _write_holder(descriptor: int) -> None:
    holder = f"process {os.getpid()}, user id {os.getuid()}, on {os.uname().nodename}"
    text = f"{holder}, since {now()[:16]} UTC".ljust(_HOLDER_BYTES)
    with suppress(OSError):  # A file that we may only read, or a full disk.
        os.pwrite(descriptor, text.encode(), 0)
