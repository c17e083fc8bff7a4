"""A fair lock between the processes and threads that use one store.

DuckDB lets in many readers or one writer, and refuses the rest at once; a writer that only
retried could starve behind steady readers. Here everyone passes a gate first. A writer keeps the
gate shut while the readers inside leave.
"""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kernwatch import files
from kernwatch.errors import JobError


@contextmanager
def fair_lock(store: Path, *, write: bool, seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    with ExitStack() as held:
        with _locked(store, "gate", write, deadline):
            held.enter_context(_locked(store, "lock", write, deadline))
        yield


def has_lock_files(store: Path) -> bool:
    return Path(f"{store}.lock").exists()


def make_lock_files(store: Path) -> None:
    """Where the folder allows it."""
    with suppress(OSError):
        Path(f"{store}.lock").touch()


@contextmanager
def _locked(store: Path, suffix: str, write: bool, deadline: float) -> Iterator[None]:
    path = Path(f"{store}.{suffix}")
    try:
        descriptor = files.open_to_lock(path, os.O_CREAT)
    except OSError:
        if write:
            raise
        yield  # A read-only folder without lock files, where no writer has been.
        return
    try:
        # Readers pass the gate one by one, but for those to whom NFS would refuse that lock.
        shared = not write and (suffix == "lock" or not files.is_writable(descriptor))
        while not files.lock(descriptor, path, shared=shared):
            if time.monotonic() > deadline:
                raise JobError(
                    f"Another kernwatch process has kept {store} busy for too long. Try again "
                    "when it is done."
                )
            time.sleep(0.003)
        yield
    finally:
        os.close(descriptor)
