"""Collectors that share a store: one job never runs twice at once, and a card times one job."""

import fcntl
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kernwatch.errors import JobError
from kernwatch.model.device import Card
from kernwatch.model.hashing import digest
from kernwatch.model.run import now


@contextmanager
def only_start(store: Path, job: object) -> Iterator[None]:
    def refuse(holder: str) -> None:
        raise JobError(
            f"This collection is already running{holder}, so this start does nothing. Wait for "
            "it, or end it with SIGTERM, which keeps what it has measured. --time-budget keeps "
            "a night from running into the next."
        )

    with _held(store, f"job-{digest(job)[:12]}", refuse):
        yield


@contextmanager
def turn_on(store: Path, cards: Sequence[Card], say: Callable[[str], None]) -> Iterator[None]:
    """Waits for the cards. All take them in one order, so no two wait for each other."""
    with ExitStack() as held:
        # A bisection needs no store, and may be run by someone who cannot write to it.
        cards = cards if os.access(store.parent, os.W_OK) else []
        for uuid, label in sorted({card.uuid: card.label for card in cards}.items()):

            def tell(holder: str, label: str = label) -> None:
                say(f"Waiting for {label}, which another collection is using{holder}.")

            held.enter_context(_held(store, f"card-{digest(uuid)[:12]}", tell))
        yield


@contextmanager
def _held(store: Path, name: str, when_taken: Callable[[str], None]) -> Iterator[None]:
    """The kernel frees the lock of a process that dies, so none is ever stale."""
    path = Path(f"{store}.{name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_CREAT, 0o666), encoding="utf-8") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                when_taken(file.read(200))
                fcntl.flock(file, fcntl.LOCK_EX)
            if not os.fstat(file.fileno()).st_nlink:
                continue  # The last holder removed this file, and others will lock its successor.
            try:
                with suppress(OSError):  # Another user's file, or a full disk.
                    path.write_text(f" (process {os.getpid()}, since {now()[:16]} UTC)")
                yield
            finally:
                with suppress(OSError):
                    path.unlink()
            return
