"""All that is not a result: decisions, confirmations, notifications and hidden runs.

A message that has gone out must be recorded even if the disk is full. So each alert first gets a
receipt, an empty file that is made before the sending and only renamed after it. Receipts count
as sent until the store has taken them over.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import astuple
from datetime import UTC
from pathlib import Path

import pandas as pd

from kernwatch.errors import JobError
from kernwatch.model.alert import Confirmation, Triage
from kernwatch.model.run import iso, now
from kernwatch.store import logbook
from kernwatch.store.commits import timestamp
from kernwatch.store.database import Connection, Store
from kernwatch.store.files import sync
from kernwatch.store.lock import fair_lock

# What people decided about alerts. Rows are only ever added.


def read_triage(connection: Connection) -> list[Triage]:
    """The oldest first."""
    rows = connection.execute("FROM triage ORDER BY time, rowid").fetchall()
    return [Triage(alert, iso(time.replace(tzinfo=UTC)), *rest) for alert, time, *rest in rows]


def add_triage(store: Store, decisions: Iterable[Triage]) -> int:
    """Gives how many were new, so that restoring a backup twice changes nothing."""
    with store.write() as connection:
        known = set(read_triage(connection))
        new = [decision for decision in dict.fromkeys(decisions) if decision not in known]
        for item in new:
            row = [item.alert, timestamp(item.time), item.state, item.note, item.link]
            connection.execute("INSERT INTO triage VALUES (?, ?, ?, ?, ?)", row)
    return len(new)


# What `confirm` found. Rows are only ever added, so working the alerts out again loses none.


def read_confirmations(connection: Connection) -> list[Confirmation]:
    """The oldest first."""
    rows = connection.execute("FROM confirmations ORDER BY rowid").fetchall()
    return [Confirmation(*row) for row in rows]


def add_confirmation(store: Store, confirmation: Confirmation) -> None:
    with store.write() as connection:
        row = astuple(confirmation)
        connection.execute(f"INSERT INTO confirmations VALUES ({', '.join('?' * len(row))})", row)


# Which alerts each channel has been told of. A channel is a hash, never the webhook itself.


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


# Hiding runs and bringing them back. Rows are only ever added, and the newest stands.


def read_hidden_runs(connection: Connection) -> pd.DataFrame:
    """As `read_runs`, with `hidden_at` and `hidden_reason`."""
    query = "FROM all_runs WHERE hidden_at IS NOT NULL ORDER BY project, position, date, run_key"
    return connection.execute(query).df()


def read_hidden_names(connection: Connection) -> set[str]:
    return {run for (run,) in connection.execute("SELECT run FROM hidden_runs").fetchall()}


def set_hidden(store: Store, run: str, *, hidden: bool, reason: str = "") -> None:
    with store.write() as connection:
        row = [run, timestamp(now()), hidden, reason]
        connection.execute("INSERT INTO hiding VALUES (?, ?, ?, ?)", row)


# Taking over the decisions in another store's logbook, as when its journal folder is imported.


# A confirmation counts from a run's key, which is its own store's.
_TABLES = ("triage", "hiding", "notifications")


def adopt_decisions(store: Store, folder: Path) -> tuple[dict[str, int], list[str]]:
    """From the logbook in `folder`. Gives how many rows each table gained, and damaged lines."""
    gained, damaged = {}, []
    with store.write() as connection:
        for table in _TABLES:
            known = logbook.stored_rows(connection, table)
            texts = set(map(str, known))
            entries = logbook.read(connection, folder, table)
            damaged += [f"{entries.path}, line {number}" for number in entries.damaged_lines]
            rows = [row for row in entries.rows if str(row) not in texts]
            if table == "hiding":  # A run's last row stands, so an older one must not follow it.
                last = {row["run"]: row["time"] for row in known}
                rows = [row for row in rows if row["time"] >= last.get(row["run"], "")]
            logbook.restore(connection, table, rows)
            gained[table] = len(rows)
    return gained, damaged
