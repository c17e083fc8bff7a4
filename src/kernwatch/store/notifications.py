"""Which alerts each channel has been told of. A channel is a hash, never the webhook itself.

A message that has gone out must be recorded even if the disk is full. So each alert first gets a
receipt, an empty file that is made before the sending and only renamed after it. Receipts count
as sent until the store has taken them over.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from kernwatch.errors import JobError
from kernwatch.model.run import now
from kernwatch.store.commits import timestamp
from kernwatch.store.database import Store
from kernwatch.store.files import sync
from kernwatch.store.lock import fair_lock

_TURN_SECONDS = 300.0
_OPEN, _SENT = ".open", ".sent"


def senders_turn(store: Store) -> AbstractContextManager[None]:
    """Not the store's own lock: a slow webhook must hold up no reader and no collector."""
    return fair_lock(Path(f"{store.path}.notify"), write=True, seconds=_TURN_SECONDS)


@contextmanager
def sending(store: Store, channel: str, alerts: Iterable[str]) -> Iterator[None]:
    """The alerts count as sent unless the block raises. It does not start without the receipts."""
    folder = _receipt_folder(store)
    receipts = [folder / f"{channel}.{alert}{_OPEN}" for alert in alerts]
    try:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for receipt in receipts:
                receipt.touch()
        except OSError as error:
            raise JobError(
                f"Cannot record a message in {folder}: {error.strerror}. So it was not sent; the "
                "next `kernwatch notify` tries again."
            ) from error
        yield
        for receipt in receipts:
            receipt.rename(receipt.with_suffix(_SENT))
        sync(folder)
    finally:
        for receipt in folder.glob(f"{channel}.*{_OPEN}"):
            receipt.unlink()


def store_receipts(store: Store, channel: str) -> None:
    if receipts := _receipts(store, channel):
        if new := receipts.keys() - _stored(store, channel):
            add_sent(store, channel, new)
        for receipt in receipts.values():
            receipt.unlink()


def read_sent(store: Store, channel: str) -> set[str]:
    return set(_receipts(store, channel)) | _stored(store, channel)


def _receipt_folder(store: Store) -> Path:
    return store.journal_folder / ".receipts"


def _receipts(store: Store, channel: str) -> dict[str, Path]:
    files = _receipt_folder(store).glob(f"{channel}.*{_SENT}")
    return {file.stem.removeprefix(f"{channel}."): file for file in files}


def _stored(store: Store, channel: str) -> set[str]:
    with store.read() as connection:
        query = "SELECT alert FROM notifications WHERE channel = ?"
        return {row[0] for row in connection.execute(query, [channel]).fetchall()}


def add_sent(store: Store, channel: str, alerts: Iterable[str]) -> None:
    with store.write() as connection:
        connection.execute(
            "INSERT INTO notifications SELECT ?, unnest(?::TEXT[]), ?",
            [channel, sorted(alerts), timestamp(now())],
        )
