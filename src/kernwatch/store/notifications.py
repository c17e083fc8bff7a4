"""Which alerts each channel has been told of. A channel is a hash, never the webhook itself."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from kernwatch.model.run import now
from kernwatch.store.commits import timestamp
from kernwatch.store.database import Store
from kernwatch.store.lock import fair_lock

_TURN_SECONDS = 300.0


def senders_turn(store: Store) -> AbstractContextManager[None]:
    """Not the store's own lock: a slow webhook must hold up no reader and no collector."""
    return fair_lock(Path(f"{store.path}.notify"), write=True, seconds=_TURN_SECONDS)


def read_sent(store: Store, channel: str) -> set[str]:
    with store.read() as connection:
        query = "SELECT alert FROM notifications WHERE channel = ?"
        return {row[0] for row in connection.execute(query, [channel]).fetchall()}


def add_sent(store: Store, channel: str, alerts: Iterable[str]) -> None:
    with store.write() as connection:
        connection.execute(
            "INSERT INTO notifications SELECT ?, unnest(?::TEXT[]), ?",
            [channel, sorted(alerts), timestamp(now())],
        )
